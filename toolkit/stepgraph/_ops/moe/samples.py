"""Sample inputs of routing, dispatch and combination."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.samples import Sample, randn, samples

from . import expert_parallel, fused_moe, moe_combine, moe_dispatch, moe_route

_TOP_2: dict[str, Any] = {"k": 2, "renormalize": "none", "aux": "all"}


def _layers(
    dtype: torch.dtype, large: bool
) -> Iterator[tuple[Tensor, Tensor, int, dict[str, Any]]]:
    """Logits, tokens, capacity and options: blocks of tokens that are not full, rows that move
    whole or singly, drops, and idle rows."""
    for width in (1, 37, 144, 520, 1032, 4200) if large else (1, 37):
        yield torch.randn(45, 5), randn(dtype, 45, width), 16, _TOP_2
    sizes = [(32, 4, 32, 16, 2), (301, 35, 1043 if large else 8, 14, 3), (1, 9, 144, 4, 2)]
    for tokens, experts, width, capacity, k in sizes + [(17_001, 3, 8, 6000, 1)] * large:
        options = {"k": k, "renormalize": "after" if k > 1 else "none", "aux": "first"}
        yield torch.randn(tokens, experts), randn(dtype, tokens, width), capacity, options


@samples(moe_route, dtypes=[torch.float32])
@samples(fused_moe.fused_moe_route, dtypes=[torch.float32], served_by=KERNEL)
def _routes(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for logits, _, capacity, options in _layers(dtype, large):
        yield Sample(logits, capacity, **options)


@samples(fused_moe.fused_moe_route_dispatch, served_by=KERNEL)
def _routes_with_tokens(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for logits, x, capacity, options in _layers(dtype, large):
        yield Sample(logits, x, capacity, **options)


@samples(moe_dispatch)
@samples(fused_moe.fused_moe_dispatch, served_by=KERNEL)
def _dispatches(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for logits, x, capacity, options in _layers(dtype, large):
        _, rows, load, _ = moe_route(logits, capacity, **options)
        yield Sample(x, rows, load, capacity)


@samples(moe_combine)
@samples(fused_moe.fused_moe_combine, served_by=KERNEL)
def _combinations(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for logits, x, capacity, options in _layers(dtype, large):
        weights, rows, load, _ = moe_route(logits, capacity, **options)
        yield Sample(randn(dtype, len(load), capacity, x.shape[1]), weights, rows, load)


@samples(expert_parallel.send_tokens, reference=lambda buffer: buffer)
@samples(expert_parallel.return_tokens, reference=lambda buffer: buffer)
def _on_one_rank(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 4, 3, 8))
