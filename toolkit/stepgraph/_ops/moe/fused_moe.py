"""The ops that FuseMoe puts in place of the three steps. They alone have kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ops import moe


@op(check=moe.check_route, discontinuous="value")
def fused_moe_route(logits: Tensor, capacity: int, *, k: int, renormalize: str, aux: str) -> Any:
    """`moe_route`."""
    return moe.moe_route(logits, capacity, k=k, renormalize=renormalize, aux=aux)


def _check_route_dispatch(
    logits: Tensor, x: Tensor, capacity: int, k: int, renormalize: str, aux: str
) -> None:
    moe.check_route(logits, capacity, k, renormalize, aux)
    moe.check_tokens(x, logits.shape[0])


@op(check=_check_route_dispatch, discontinuous="value")
def fused_moe_route_dispatch(
    logits: Tensor, x: Tensor, capacity: int, *, k: int, renormalize: str, aux: str
) -> Any:
    """The results of `moe_route`, and then the buffer that `moe_dispatch` fills with `x`."""
    weights, rows, load, loss = moe.moe_route(
        logits, capacity, k=k, renormalize=renormalize, aux=aux
    )
    return weights, rows, load, loss, moe.moe_dispatch(x, rows, load, capacity)


@op(check=moe.check_dispatch)
def fused_moe_dispatch(x: Tensor, rows: Tensor, load: Tensor, capacity: int) -> Any:
    """`moe_dispatch`."""
    return moe.moe_dispatch(x, rows, load, capacity)


@op(check=moe.check_combine)
def fused_moe_combine(buffer: Tensor, weights: Tensor, rows: Tensor, load: Tensor) -> Any:
    """`moe_combine`."""
    return moe.moe_combine(buffer, weights, rows, load)
