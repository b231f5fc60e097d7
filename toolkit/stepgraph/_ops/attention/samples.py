"""Sample inputs of attention."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.kernels import HOPPER_KERNEL
from stepgraph._ops.samples import Sample, randn, samples

from . import fused_attention, packed_attention


def _window_with_padding(length: int) -> dict[str, Tensor]:
    """The second row starts with padding, so its first queries see no key."""
    at, ones = torch.arange(length).expand(2, 1, -1), torch.ones(2, 1, length, dtype=torch.int64)
    present = (at >= torch.tensor([0, length // 3])[:, None, None]).long()
    ranges = torch.stack([at - length // 2, at, ones, ones]).view(1, 2, 2, 2, 1, length)
    return {"ranges": ranges, "labels": torch.stack([at, present])[None]}


@samples(fused_attention, served_by=HOPPER_KERNEL, dtypes=HALF_DTYPES)
def _grouped_heads(dtype: torch.dtype) -> Iterator[Sample]:
    for is_causal in False, True:
        yield Sample(
            randn(dtype, 2, 4, 70, 32), *randn(dtype, 2, 2, 2, 70, 32), None, 0.0, is_causal, None
        )


@samples(fused_attention, dtypes=[torch.bfloat16])
def _a_width_that_cudnn_has(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 1, 2, 20, 64), *randn(dtype, 2, 1, 1, 20, 64), None, 0.0, True, None)


@samples(fused_attention, served_by=HOPPER_KERNEL, dtypes=[torch.bfloat16])
def _masks_and_changes_at_each_width(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    length = 330 if large else 20
    for width in (40, 128, 200) if large else (8,):
        heads = randn(dtype, 2, 2, length, width), *randn(dtype, 2, 2, 1, length, width)
        bias, sinks = randn(dtype, 2, length, length), torch.randn(2)
        for changes in {}, {"softcap": 2.0, "sinks": sinks}, {"bias": bias, "fill": -3e38}:
            yield Sample(*heads, None, 0.0, False, None, **_window_with_padding(length), **changes)
    if large:  # more tiles on an edge than the map has slots for
        phases = (torch.arange(1100) % 3).view(1, 1, 1, 1, -1)
        mask = {"ranges": torch.stack([phases, phases], 2), "labels": phases}
        yield Sample(*randn(dtype, 3, 1, 1, 1100, 16), None, 0.0, False, None, **mask)


@samples(fused_attention, dtypes=[torch.bfloat16])
def _all_changes(dtype: torch.dtype) -> Iterator[Sample]:
    heads = randn(dtype, 2, 2, 70, 32), *randn(dtype, 2, 2, 1, 70, 32)
    changes = {"bias": torch.randn(70, 70), "softcap": 2.0, "sinks": torch.randn(2), "fill": -3.0}
    yield Sample(*heads, None, 0.0, False, 0.3, **_window_with_padding(70), **changes)


@samples(packed_attention, served_by=HOPPER_KERNEL, dtypes=HALF_DTYPES)
def _tiles_that_are_not_full(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    """In the short kernel and the long ones, with and without a mask, and with dropout."""
    sizes = [(5, 8, 2), (100, 64, 2)]
    sizes += [(170, 64, 2), (330, 40, 1), (330, 128, 2), (130, 256, 1)] * large
    sizes += [(1030, 40, 2), (2050, 72, 1)] * large
    for (length, width, key_heads), p in itertools.product(sizes, (0.0, 0.1)):
        keys = torch.rand(2, 1, 1, length) < 0.8
        for mask in None, keys | (torch.arange(length) == 0):
            x = randn(dtype, 2, length, (2 + 2 * key_heads) * width)
            yield Sample(x, torch.zeros_like(x[0, 0]), 2, key_heads, mask, p, mask is None, None)


@samples(packed_attention, dtypes=[torch.bfloat16])
def _with_and_without_a_structure(dtype: torch.dtype) -> Iterator[Sample]:
    x, mask = randn(dtype, 2, 70, 4 * 32), _window_with_padding(70)
    yield Sample(x, torch.zeros_like(x[0, 0]), 2, 1, None, 0.0, False, None, **mask)
    x = randn(dtype, 1, 20, 4 * 64)
    yield Sample(x, torch.zeros_like(x[0, 0]), 2, 1, None, 0.0, True, None)


@samples(packed_attention, served_by=HOPPER_KERNEL, dtypes=[torch.bfloat16])
def _rows_in_one(dtype: torch.dtype) -> Iterator[Sample]:
    """With padding left out and positions to spare, and with every token in its place."""
    for lengths, spare in ((70, 3, 41), 6), ((70, 70), 0):
        present = torch.arange(70) < torch.tensor(lengths)[:, None]
        slots = (present.flatten().cumsum(0) - 1).view_as(present).where(present, -1)
        row = torch.cat([present.nonzero()[:, 0], torch.full((spare,), -1)]).view(1, 1, 1, 1, -1)
        mask = {"ranges": torch.stack([row.clamp_min(0), row], 2), "labels": row}
        x = randn(dtype, 1, row.numel(), 4 * 32)
        yield Sample(x, None, 2, 1, None, 0.0, True, None, **mask, rows=[slots, slots])
