"""Sample inputs of the ops that pack and unpack tokens."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ops.samples import Sample, randn, samples

from . import every_token, pack_tokens, token_slots, unpack_tokens
from .seen_keys import seen_keys

_TOKENS, _SLOTS = [0, 2, 3, 5], [0, -1, 1, 2, -1, 3]
_PRESENT = [[0, 0, 1, 1, 1], [1, 0, 1, 1, 0]]


def _slots_by_sorting(live: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    tokens = (~live).long().argsort(stable=True)[:capacity].sort().values
    slots = torch.full_like(live, -1, dtype=torch.int64)
    slots[tokens] = torch.arange(len(tokens), device=live.device)
    return F.pad(tokens, (0, capacity - len(tokens)), value=-1), slots


@samples(token_slots, reference=_slots_by_sorting, dtypes=[torch.float32])
def _capacities() -> Iterator[Sample]:
    for capacity in (3, 4, 6, 8):
        yield Sample(torch.tensor([0, 0, 1, 1, 0, 1]).bool(), capacity)


def _picked(x: Tensor) -> Tensor:
    return torch.stack([x[token // 3, :, token % 3] for token in _TOKENS], 1)[None]


@samples(pack_tokens, reference=_picked)
def _heads(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 2, 5, 3, 8), [0, 2], torch.tensor(_TOKENS), torch.tensor(_SLOTS))


def _placed(x: Tensor, zeros: bool) -> Tensor:
    missing = x[0, 0].detach() * (not zeros)
    return torch.stack([x[0, slot] if slot >= 0 else missing for slot in _SLOTS]).view(2, 3, -1)


@samples(unpack_tokens, reference=_placed)
def _rows(dtype: torch.dtype) -> Iterator[Sample]:
    for zeros in (False, True):
        places = torch.tensor(_TOKENS), torch.tensor(_SLOTS)
        yield Sample(randn(dtype, 1, 4, 8), [0, 1], *places, [2, 3], zeros)


@samples(every_token, reference=lambda x: x)
def _any(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 2, 3))


def _by_the_matrix(queries: Tensor, finite_fill: bool) -> Tensor:
    allowed = torch.ones(2, 5, 5, dtype=torch.bool, device=queries.device).tril()
    allowed &= torch.tensor(_PRESENT, device=queries.device).bool()[:, None]
    allowed |= ~allowed.any(2, keepdim=True) & finite_fill
    return (allowed & queries[..., None]).any(1)


@samples(seen_keys, reference=_by_the_matrix, dtypes=[torch.float32])
def _causal_with_padding() -> Iterator[Sample]:
    queries, present = torch.tensor([[[0, 1, 0, 1, 0], [0, 0, 1, 0, 0]], _PRESENT])
    ranges, labels = torch.ones(1, 1, 2, 2, 1, 5, dtype=torch.int64), present.view(1, 1, 2, 1, 5)
    for fill in (False, True):
        yield Sample(queries.bool(), 5, True, None, ranges, labels, fill)
        yield Sample(queries.bool(), 5, True, present.bool().view(2, 1, 1, 5), None, None, fill)
