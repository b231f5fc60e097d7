"""Sample inputs of `dequantize_rows`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ir.state.quantization import SCALE_DTYPES, Quantization
from stepgraph._ops.samples import Sample, samples

from . import dequantize_rows


@samples(dequantize_rows, served_by=KERNEL)
def _whole_and_ragged_blocks(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    shapes = [(3, 128), (2, 5, 67), (0, 8), *([(1111, 4160)] if large else [])]
    for bits, scales, (*counts, width) in itertools.product((4, 8), SCALE_DTYPES, shapes):
        rows = Quantization(bits, width, scales).quantize(torch.randn(*counts, width))
        yield Sample(rows, bits, width, scales, dtype)
