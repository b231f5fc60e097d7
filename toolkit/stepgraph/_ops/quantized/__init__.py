"""Reads a weight that is stored in 4 or 8 bits. Any layer, fused or not, takes the result."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.state.quantization import Quantization


def _check(rows: Tensor, bits: int, width: int, scales: str, dtype: torch.dtype) -> None:
    layout = Quantization(bits, width, scales)
    fits = layout.exists and (rows.dtype, *rows.shape[1:][-1:]) == (torch.uint8, layout.row_bytes)
    if not (fits and dtype.is_floating_point):
        raise ValueError("its bytes are not those of such a matrix")


@op(check=_check, transient=True)
def dequantize_rows(rows: Tensor, bits: int, width: int, scales: str, dtype: torch.dtype) -> Tensor:
    """The matrix that the `rows` of bytes stand for under that Quantization, in `dtype`."""
    return Quantization(bits, width, scales).dequantize(rows, dtype)
