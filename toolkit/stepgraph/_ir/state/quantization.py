"""How a frozen matrix, or a stack of them, is stored in 4 or 8 bits.

A row is cut into blocks of 64. Each block keeps its largest magnitude as its scale, and for each
element the nearest of a few levels between -1 and 1. A row's codes and scales lie together in one
row of bytes, so that matrices can be joined and cut by rows as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.types import TensorType, at_least_fp32

BLOCK = 64  # kBlock in csrc/quantized/dequantize.cu
SCALE_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# NormalFloat (QLoRA, arXiv 2305.14314): quantiles of a normal distribution, with an exact zero.
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


@dataclass(frozen=True)
class Quantization:
    """4 bits choose among NF4's levels, the low half of a byte first. 8 are a count of 1/127."""

    bits: int
    width: int
    scales: str  # the matrix's own dtype, which holds them exactly

    @property
    def exists(self) -> bool:
        return self.bits in (4, 8) and self.width > 0 and self.scales in SCALE_DTYPES

    @property
    def code_bytes(self) -> int:
        """Of a row. The codes and the scales each fill whole words of 4 bytes."""
        return -(-self.width // 8) * self.bits

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + -(-self._blocks * SCALE_DTYPES[self.scales].itemsize // 4) * 4

    @property
    def _blocks(self) -> int:
        return -(-self.width // BLOCK)

    def name_for(self, name: str) -> str:
        """Of the variable that holds the bytes of the matrix `name`."""
        return f"{name}@{'nf4' if self.bits == 4 else 'int8'}"

    def type_for(self, matrix: TensorType) -> TensorType:
        return TensorType(torch.uint8, (*matrix.shape[:-1], self.row_bytes))

    def in_runs(self, function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
        """Of so few rows at a time that the function's fp32 temporaries do not matter."""
        runs = matrix.flatten(0, -2).split(max(2**23 // self.width, 1))
        return torch.cat(list(map(function, runs))).unflatten(0, matrix.shape[:-1])

    def quantize(self, matrix: Tensor) -> Tensor:
        """It gives the same bytes on every device, and the same again for what they stand for."""
        return self.in_runs(self._quantize, matrix)

    def _quantize(self, matrix: Tensor) -> Tensor:
        matrix = matrix.to(SCALE_DTYPES[self.scales])
        blocks = F.pad(matrix, (0, -self.width % BLOCK)).unflatten(1, (-1, BLOCK))
        scales = blocks.abs().amax(2)
        shares = blocks.to(torch.float32, copy=True).div_(scales[..., None]).nan_to_num_(0)
        shares = shares.flatten(1)[:, : self.code_bytes * 8 // self.bits].contiguous()
        if self.bits == 8:
            codes = shares.mul_(127).round_().to(torch.int8).view(torch.uint8)
        else:
            levels = shares.new_tensor(NF4_LEVELS)
            codes = torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, out_int32=True).byte()
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        rows = torch.cat([codes, scales.contiguous().view(torch.uint8)], 1)
        return F.pad(rows, (0, self.row_bytes - rows.shape[1]))

    def dequantize(self, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or SCALE_DTYPES[self.scales]
        codes, wide = rows[..., : self.code_bytes], at_least_fp32(dtype)
        if self.bits == 8:
            shares = codes.view(torch.int8).float() * (1 / 127)
        else:
            levels = torch.tensor(NF4_LEVELS, dtype=torch.float32, device=rows.device)
            shares = levels[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        scales = rows[..., self.code_bytes :].contiguous().view(SCALE_DTYPES[self.scales]).to(wide)
        scales = scales[..., None].expand(*scales.shape, BLOCK).flatten(-2)
        return (shares[..., : self.width] * scales[..., : self.width]).to(dtype)
