"""The rotary position embedding, on the one matrix that holds query, key and value."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32


def _check(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> None:
    if packed.dim() == cos.dim() == 3 and cos.shape == sin.shape:
        (batches, positions, columns), (given, angles, width) = packed.shape, cos.shape
        whole = width > 0 and width % 2 == columns % width == 0 and 0 < heads <= columns // width
        if whole and given in (1, batches) and angles == positions:
            return
    raise ValueError("its operands do not fit together")


@op(check=_check, sharding="packed: b t _, cos: b t _, sin: b t _ -> b t _")
def rotary(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Each of the first `heads` heads in `[batch, positions, columns]`, with the halves a and b,
    becomes `[a, b] * cos + [-b, a] * sin`. The angles are `[batch or 1, positions, head width]`."""
    width, compute = cos.shape[2], at_least_fp32(packed.dtype)
    cos, sin = cos.to(compute), sin.to(compute)
    turned, rest = packed.split([heads * width, packed.shape[2] - heads * width], 2)
    x = turned.to(compute).unflatten(2, (heads, width))
    low, high = x.split(width // 2, 3)
    y = x * cos.unsqueeze(2) + torch.cat([-high, low], 3) * sin.unsqueeze(2)
    return torch.cat([y.flatten(2).to(packed.dtype), rest], 2)


def _check_prepared(
    packed: Tensor,
    weights: Sequence[Tensor | None],
    shifts: Sequence[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    heads: Sequence[int],
    width: int,
) -> None:
    fits = packed.dim() == 3 and len(weights) == len(shifts) == len(heads) == 2 and width > 0
    fits = fits and min(heads) > 0 and sum(heads) * width <= packed.shape[2]
    for vector, count in zip((*weights, *shifts), (*heads, *heads), strict=False):
        fits = fits and (vector is None or vector.shape in ((width,), (count * width,)))
    if fits and cos is not None and sin is not None:
        fits = cos.dim() == 3 and cos.shape == sin.shape and cos.shape[1] == packed.shape[1]
        fits = fits and cos.shape[0] in (1, packed.shape[0])
        fits = fits and cos.shape[2] % 2 == 0 and 0 < cos.shape[2] <= width
    if not fits or (cos is None) != (sin is None):
        raise ValueError("its operands do not fit together")


@op(check=_check_prepared, sharding="packed: b t _, cos: b t _, sin: b t _ -> b t _")
def norm_rotary(
    packed: Tensor,
    weights: Sequence[Tensor | None],
    shifts: Sequence[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    heads: Sequence[int],
    width: int,
    eps: float | None,
    rms: bool,
    across_heads: bool,
    interleaved: bool,
) -> Tensor:
    """Normalize and then rotate the queries and the keys, which lie first in `packed`.

    `heads`, `weights` and `shifts` have an entry for each of the two. A norm is over one head, or
    `across_heads`; there is none if `eps` is None. A weight serves each head, or all together.

    The angles, if any, are as in `rotary`, but may cover only the first columns of a head. A
    column's partner is its neighbour if `interleaved`, and else lies in the other half of those.
    """
    compute, widths = at_least_fp32(packed.dtype), [count * width for count in heads]
    *parts, rest = packed.split([*widths, packed.shape[2] - sum(widths)], 2)
    for index, (count, weight, shift) in enumerate(zip(heads, weights, shifts, strict=True)):
        x = parts[index].to(compute).unflatten(2, (count, width))
        if eps is not None:
            dims = (2, 3) if across_heads else (3,)
            x = x if rms else x - x.mean(dims, keepdim=True)
            x = x * torch.rsqrt((x * x).mean(dims, keepdim=True) + eps)
        x = x if weight is None else x * weight.reshape(-1, width)
        x = x if shift is None else x + shift.reshape(-1, width)
        if cos is not None and sin is not None:
            turned, plain = x.split([cos.shape[2], width - cos.shape[2]], 3)
            axis, half = -1 if interleaved else -2, cos.shape[2] // 2
            a, b = turned.unflatten(3, (half, 2) if interleaved else (2, half)).unbind(axis)
            partners = torch.stack([-b, a], axis).flatten(3)
            x = torch.cat([turned * cos.unsqueeze(2) + partners * sin.unsqueeze(2), plain], 3)
        parts[index] = x.flatten(2).to(packed.dtype)
    return torch.cat([*parts, rest], 2)
