"""Sample inputs of the casts, and of the guard against overflows."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from stepgraph._ir.builtin import cast, keep_finite
from stepgraph._ops.samples import Sample, randn, samples

from . import saturating_cast


@samples(cast, reference=lambda x: x)
@samples(saturating_cast, reference=lambda x: x)
def _within_range(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(torch.randn(3, 5), dtype)


def _stock(x: Tensor) -> Tensor:
    return torch.where(x == -1e9, -65504 / 2, x)


@samples(saturating_cast, reference=_stock, dtypes=[torch.float16])
def _a_mask(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(torch.tensor([0, -1e9, -torch.inf]), dtype)


def _by_element(new: Tensor, old: Tensor, loss: Tensor) -> Tensor:
    return torch.stack([new[0], old[1], new[2] if loss.isfinite() else old[2]])


@samples(keep_finite, reference=_by_element)
def _an_overflow(dtype: torch.dtype) -> Iterator[Sample]:
    for loss in torch.tensor([0.5, torch.nan]):
        new = torch.tensor([1, torch.nan, torch.inf], dtype=dtype)
        yield Sample(new, randn(dtype, 3), loss).frozen(loss)
