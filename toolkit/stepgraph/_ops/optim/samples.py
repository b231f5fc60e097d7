"""Sample inputs of the ops on gradients. Those on flat buffers are sampled by whole programs."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from stepgraph._ir.parallel.mesh import DATA
from stepgraph._ops.samples import Sample, randn, samples

from .flat import from_first_rank
from .gradients import zero_if_weightless


@samples(from_first_rank, reference=lambda x: x)
def _on_one_rank(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3), DATA)


@samples(zero_if_weightless, reference=lambda cotangent: cotangent.nan_to_num(0, 0, 0))
def _a_mean_over_nothing_or_something(dtype: torch.dtype) -> Iterator[Sample]:
    for cotangent, weight in (torch.inf, 0), (0.5, 2):
        yield Sample(torch.tensor(cotangent, dtype=dtype), torch.tensor(weight))
