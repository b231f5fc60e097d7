"""Sample inputs of attention."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.samples import Sample, randn, samples

from . import fused_attention, packed_attention


@samples(fused_attention)
def _grouped_heads(dtype: torch.dtype) -> Iterator[Sample]:
    for is_causal in False, True:
        yield Sample(
            randn(dtype, 2, 4, 70, 32), *randn(dtype, 2, 2, 2, 70, 32), None, 0.0, is_causal, None
        )


@samples(packed_attention, dtypes=HALF_DTYPES)
def _tiles_that_are_not_full(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    """In the short kernel and the long ones, with and without a mask, and with dropout."""
    sizes = [(5, 8, 2), (100, 64, 2)] + [(330, 40, 1), (330, 128, 2)] * large
    for (length, width, key_heads), p in itertools.product(sizes, (0.0, 0.1)):
        keys = torch.rand(2, 1, 1, length) < 0.8
        for mask in None, keys | (torch.arange(length) == 0):
            x = randn(dtype, 2, length, (2 + 2 * key_heads) * width)
            yield Sample(x, torch.zeros_like(x[0, 0]), 2, key_heads, mask, p, mask is None, None)
