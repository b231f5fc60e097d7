"""Sample inputs of the rotary embedding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.kernels import TRITON_KERNEL
from stepgraph._ops.samples import Sample, randn, samples

from . import norm_rotary, rotary


def _stock(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    width = cos.shape[2]
    x = packed.unflatten(2, (-1, width))
    swapped = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    turned = x * cos[:, :, None] + swapped * sin[:, :, None]
    return torch.cat([turned[:, :, :heads], x[:, :, heads:]], 2).flatten(2)


@samples(rotary, reference=_stock, served_by=KERNEL)
def _some_heads_or_all(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    length, sizes = 331 if large else 5, [(1, 1, 16), (7, 5, 48), (36, 24, 64)]
    for (heads, rotated, width), batches in itertools.product(sizes, (1, 3)):
        # Unlike a model's, the halves of these differ, so that none can stand in for another.
        cos, sin = torch.randn(2, batches, length, width)
        yield Sample(randn(dtype, 3, length, heads * width), cos, sin, rotated).frozen(cos, sin)


@samples(rotary, reference=_stock)
def _beyond_the_kernel(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 2, 5, 32), *torch.randn(2, 1, 5, 16), 1)  # trained angles
    cos, sin = torch.randn(2, 1, 5, 6)
    yield Sample(randn(dtype, 2, 5, 18), cos, sin, 2).frozen(cos, sin)


def _stock_prepared(
    packed: Tensor,
    weights: Sequence[Tensor | None],
    shifts: Sequence[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    heads: Sequence[int],
    width: int,
    eps: float | None,
    rms: bool,
    across_heads: bool,
    interleaved: bool,
) -> Tensor:
    parts = list(packed.tensor_split([heads[0] * width, sum(heads) * width], 2))
    for index, (x, weight, shift) in enumerate(zip(parts, weights, shifts, strict=False)):
        columns = torch.arange(x.shape[2], device=x.device)
        if eps is not None:
            rows = x.unflatten(2, (-1, x.shape[2] if across_heads else width))
            x = (F.rms_norm if rms else F.layer_norm)(rows, rows.shape[3:], eps=eps).flatten(2)
        x = x if weight is None else x * weight[columns % len(weight)]
        x = x if shift is None else x + shift[columns % len(shift)]
        if cos is not None and sin is not None:
            turned, distance = cos.shape[2], 1 if interleaved else cos.shape[2] // 2
            angle, is_turned = (columns % width).clamp(max=turned - 1), columns % width < turned
            sign = angle // distance % 2 * 2 - 1
            partners = x[..., columns - sign * distance]
            x = torch.where(is_turned, x * cos[..., angle] + sign * partners * sin[..., angle], x)
        parts[index] = x
    return torch.cat(parts, 2)


@samples(norm_rotary, reference=_stock_prepared, served_by=TRITON_KERNEL)
def _norms_and_angles(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    length = 331 if large else 7
    # Heads, their width and its rotated part, the norm, the vectors' sizes, the interleaving.
    for heads, width, turned, norm, vectors, interleaved in [
        ([4, 2], 128, 128, "rms", [128, 128, 0, 0], False),
        ([7, 3], 40, 12, "layer", [280, 40, 40, 120], True),
        ([5, 5], 24, 10, "layer across", [120, 0, 0, 24], False),
        ([3, 1], 256, 0, "rms across", [768, 256, 0, 0], False),
        ([6, 3], 64, 32, "", [0] * 4, True),
    ]:
        packed = randn(dtype, 2, length, (heads[0] + 2 * heads[1]) * width) + 1
        given = [torch.randn(size) if size else None for size in vectors]
        angles = torch.randn(2, 1 + interleaved, length, turned) if turned else None
        cos, sin = (None, None) if angles is None else angles
        options = {"heads": heads, "width": width, "eps": 1e-3 if norm else None}
        options |= {"rms": "rms" in norm, "across_heads": "across" in norm}
        for rows in 2, *[0] * (width == 128):
            operands = packed[:rows], given[:2], given[2:], cos, sin
            yield Sample(*operands, **options, interleaved=interleaved).frozen(cos, sin)
