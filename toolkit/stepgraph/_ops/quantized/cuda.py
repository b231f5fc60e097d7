"""`dequantize_rows` by the kernel of csrc/quantized."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.state.quantization import NF4_LEVELS, SCALE_DTYPES, Quantization
from stepgraph._ir.state.variables import round_up
from stepgraph._ops.kernels import DTYPE_CODES, address, dense, extension, stream

from . import dequantize_rows


@dequantize_rows.implementation()
def _by_kernel(rows: Tensor, bits: int, width: int, scales: str, dtype: torch.dtype) -> Tensor:
    padded: Tensor = _dequantize(rows, bits, width, scales, dtype)
    return padded if width % 8 == 0 else padded[..., :width].contiguous()


@torch.library.custom_op("stepgraph::dequantize_rows", mutates_args=())
def _dequantize(rows: Tensor, bits: int, width: int, scales: str, dtype: torch.dtype) -> Tensor:
    """With rows that are filled up to a multiple of 8."""
    rows, matrix, stored = (
        dense(rows),
        _room(rows, bits, width, scales, dtype),
        SCALE_DTYPES[scales],
    )
    layout = rows.shape[:-1].numel(), Quantization(bits, width, scales).code_bytes, rows.shape[-1]
    given = extension().QuantizedRows(address(rows), bits, *layout, DTYPE_CODES[stored], NF4_LEVELS)
    extension().dequantize(given, DTYPE_CODES[dtype], address(matrix), stream(rows.device))
    return matrix


@_dequantize.register_fake
def _room(rows: Tensor, bits: int, width: int, scales: str, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], round_up(width, 8)), dtype=dtype)
