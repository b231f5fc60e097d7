"""Sample inputs of the dropout mask."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.samples import Sample, samples

from . import dropout_mask


@samples(dropout_mask, served_by=KERNEL)
def _drawn(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for shape in [1, 8], [3, 1001 if large else 5, 264]:
        yield Sample(shape, 0.25, dtype)


@samples(dropout_mask)
def _certain(dtype: torch.dtype) -> Iterator[Sample]:
    for p in 0.0, 1.0:
        yield Sample([3, 16], p, dtype)
