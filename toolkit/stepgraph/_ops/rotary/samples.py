"""Sample inputs of the rotary embedding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.samples import Sample, randn, samples

from . import rotary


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
