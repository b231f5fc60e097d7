"""Sample inputs of the ops that cross ranks, as they work on one rank."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ops.samples import Sample, randn, samples

from . import tensor_parallel as borders
from .statistics import sum_over_ranks
from .vocabulary import sharded_cross_entropy, sharded_embedding


@samples(sum_over_ranks, reference=lambda x: x)
@samples(borders.enter_region, reference=lambda x: x)
def _entering(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 8))


@samples(borders.leave_region, reference=lambda term, bias: term + bias)
def _leaving(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 8), randn(dtype, 8))


@samples(borders.take_part, reference=lambda whole: F.pad(whole, (0, 1)))
def _a_padded_part(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 7), 1, 4)


@samples(borders.join_parts, reference=lambda part: part[:, :7])
def _a_padded_whole(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 8), 1, 4, 7)


@samples(borders.sharded_dropout)
def _dropout(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 3, 8), 0.0, 1, 4)


@samples(borders.sharded_attention)
def _attention(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(*randn(dtype, 3, 2, 4, 5, 8), None, 0.0, True, None, False, 1, 2)


@samples(sharded_embedding, reference=lambda weight, indices: F.embedding(indices, weight, 2))
def _a_padded_table(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 8, 4), torch.randint(7, (3, 5)), 2, 7)


def _stock(logits: Tensor, target: Tensor, weight: Tensor | None, label_smoothing: float) -> Tensor:
    return F.cross_entropy(logits[:, :7], target, weight, label_smoothing=label_smoothing)


@samples(sharded_cross_entropy, reference=_stock)
def _padded_classes(dtype: torch.dtype) -> Iterator[Sample]:
    target = torch.tensor([0, 6, -100, 3, 3])
    for weight, smoothing in (None, 0.0), (torch.rand(7) + 0.5, 0.1):
        yield Sample(randn(dtype, 5, 8), target, weight, 1, -100, smoothing, 7).frozen(weight)
