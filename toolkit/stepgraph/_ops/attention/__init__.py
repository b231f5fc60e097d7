"""Attention, with a mask that may be given by its structure, and with changes to its scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stepgraph._ir.op import Draws, op

from .call import Call
from .plain import attend

_AS_TORCH = Draws("scaled_dot_product_attention")


def _check(**arguments: Any) -> None:
    Call.of(**arguments).check()


@op(dropout="dropout_p", draws=_AS_TORCH, precision="half", check=_check)
def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    ranges: Tensor | None = None,
    labels: Tensor | None = None,
    bias: Tensor | None = None,
    fill: float | None = None,
    fill_replaces: str = "",
    softcap: float | None = None,
    sinks: Tensor | None = None,
    rows: Sequence[Tensor] | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` of `[batch, heads, positions, width]`, and more.

    Several heads of the query may share one of key and value.

    In place of the boolean `mask` there may be `ranges`, `[alternatives, terms, 2, batch, heads,
    queries]`, and `labels`, `[alternatives, terms, batch, heads, keys]`. A query sees a key if, in
    all terms of some alternative, the key's label lies in the query's range, ends included. Batch
    and heads may be 1. Causality, windows, padding and documents are each one term.

        product = scale * q k^T, or softcap * tanh(scale * q k^T / softcap)
        score   = product + bias, and + fill where the key is not seen

    Without a `fill` such a key has no weight, and a query that sees none gives zeros. The fill
    stands in the place of what `fill_replaces` names: "product", "bias" or "both". `sinks` holds
    for each head the score of one more key, whose value is zero. A bias whose batch divides that
    of the heads is repeated along it.

    `rows` only saves work where tiles cannot be skipped. A batch of one, with ranges and with no
    bias or fill, may hold the tokens of several rows that do not see each other. For the queries
    and for the keys, `[rows, length]` then gives each token's position, in order, or -1. A query in
    no row sees nothing, and a key in none is not seen.
    """
    return attend(Call.of(**locals()))


@op(dropout="dropout_p", draws=_AS_TORCH, precision="half", check=_check)
def packed_attention(
    packed: Tensor,
    included_bias: Tensor | None,
    heads: int,
    key_heads: int,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    ranges: Tensor | None = None,
    labels: Tensor | None = None,
    bias: Tensor | None = None,
    fill: float | None = None,
    fill_replaces: str = "",
    softcap: float | None = None,
    sinks: Tensor | None = None,
    rows: Sequence[Tensor] | None = None,
) -> Tensor:
    """fused_attention of `[batch, positions, columns]` that hold query, key and value in a row.

    `included_bias` is not added: `packed` holds it already, detached, and its gradient is summed
    here, where that of `packed` is written.
    """
    return attend(Call.of(**locals()))
