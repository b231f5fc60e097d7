"""Sample inputs of Recompute's ops."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from stepgraph._ops.samples import Sample, randn, samples

from . import after, backward_reached, replay_dropout


@samples(backward_reached)
def _a_cotangent(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 5))


@samples(after, reference=lambda value: value)
def _a_token(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 5), torch.empty(0, dtype=torch.bool))


@samples(replay_dropout, reference=lambda x, mask, p: (x / (1 - p)).where(mask, 0))
def _a_mask(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 5), torch.rand(3, 5) < 0.75, 0.25)
