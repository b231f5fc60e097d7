"""Sample inputs of the casts."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from stepgraph._ir.builtin import cast
from stepgraph._ops.samples import Sample, samples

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
