"""Which keys matter to some of attention's queries."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import TensorType

_INTEGERS = torch.iinfo(torch.int64)


@op(infer=lambda queries, keys, *_, **__: TensorType(torch.bool, (queries.shape[0], keys)))
def seen_keys(
    queries: Tensor,
    keys: int,
    is_causal: bool,
    mask: Tensor | None = None,
    ranges: Tensor | None = None,
    labels: Tensor | None = None,
    finite_fill: bool = False,
) -> Tensor:
    """`[batch, keys]`: at least the keys that the flagged `queries`, `[batch, queries]`, see.

    The mask is as in fused_attention. The queries' ranges are joined into one, so that no matrix is
    built. With a `finite_fill`, a query that may see no key sees them all.
    """
    asking, positions = queries[:, None], torch.arange(keys, device=queries.device)
    own = torch.arange(queries.shape[1], device=queries.device)
    seen = positions <= _last(queries) if is_causal else queries.any(1, True).expand(-1, keys)
    if mask is not None:
        allowed = mask & asking[..., None]
        allowed = allowed & (positions <= own[:, None]) if is_causal else allowed
        seen, sighted = seen & allowed.any(2).any(1), allowed.any(3)
    elif ranges is not None and labels is not None:
        lows, highs = ranges.unbind(2)
        lowest = torch.where(asking, lows, _INTEGERS.max).amin(-1, keepdim=True)
        highest = torch.where(asking, highs, _INTEGERS.min).amax(-1, keepdim=True)
        seen = seen & _within(lowest, labels, highest).any(1)
        if not finite_fill:
            return seen
        # Under the usual masks, a query that sees any key sees one of these two.
        first = torch.where(seen, positions, keys - 1).amin(1, keepdim=True)
        nearest = torch.minimum(own, _last(seen).clamp_min(0))
        labels, sighted = labels.expand(-1, -1, seen.shape[0], -1, -1), ~asking
        for key in (first, nearest):
            index = key[:, None].expand(*labels.shape[:-1], own.shape[0])
            allowed = _within(lows, labels.gather(-1, index), highs)
            sighted = sighted | (allowed & (key <= own)[:, None] if is_causal else allowed)
    else:
        return seen
    return seen | (asking & ~sighted).any(2).any(1, keepdim=True) if finite_fill else seen


def _last(rows: Tensor) -> Tensor:
    positions = torch.arange(rows.shape[1], device=rows.device)
    return torch.where(rows, positions, -1).amax(1, keepdim=True)


def _within(lows: Tensor, labels: Tensor, highs: Tensor) -> Tensor:
    return ((lows <= labels) & (labels <= highs)).all(1).any(0)
