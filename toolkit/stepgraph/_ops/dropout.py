"""Dropout as a mask of one bit an element, drawn apart from the op that applies it.

That op is then deterministic, so it can be recomputed and tested exactly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32

_BITS = 15  # of randomness for each element, so one 64-bit draw serves four


@op(dropout="p")
def dropout_mask(
    context: Context, shape: Sequence[int], p: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Which elements to keep, 8 a byte along the last dimension, and the factor for those kept."""
    device, octets = context.device, (*shape[:-1], shape[-1] // 8)
    threshold = round(p * 2**_BITS)
    if p == 0:
        bits = torch.full(octets, 255, dtype=torch.uint8, device=device)
    elif device.type == "cuda" and dtype != torch.float64 and 0 < threshold < 2**_BITS:
        bits, p = _draw_octets(octets, threshold, device), threshold / 2**_BITS
    else:  # the very mask that aten's dropout would draw
        _, kept = torch.native_dropout(torch.ones(shape, dtype=dtype, device=device), p, True)
        bits = (kept.view(*octets, 8) * _bit_values(device)).sum(-1).to(torch.uint8)
    factor = 1 / (1 - p) if p < 1 else 0.0
    return bits, torch.full((), factor, dtype=at_least_fp32(dtype), device=device)


def _draw_octets(shape: Sequence[int], threshold: int, device: torch.device) -> Tensor:
    """Only a seed comes from torch: its Philox costs several times as much for each number."""
    seed = torch.randint(2**62, (), device=device)
    even = (torch.arange(math.prod(shape), device=device) + seed) * 2
    draws = split_mix(even), split_mix(even + 1)
    numbers = [(draw >> _BITS * k) & (2**_BITS - 1) for draw in draws for k in range(4)]
    first, *rest = ((number >= threshold) * 2**k for k, number in enumerate(numbers))
    return sum(rest, first).to(torch.uint8).view(*shape)


def split_mix(position: Tensor) -> Tensor:
    """SplitMix64 (Steele, Lea and Flood, 2014) at these positions of its stream, as int64."""

    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))

    x = position * (0x9E3779B97F4A7C15 - 2**64)
    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = folded(x, 27) * (0x94D049BB133111EB - 2**64)
    return folded(x, 31)


def unpack_mask(bits: Tensor) -> Tensor:
    """1 for each element that is kept, else 0."""
    return (bits.unsqueeze(-1).to(torch.int64) // _bit_values(bits.device) % 2).flatten(-2)


def _bit_values(device: torch.device) -> Tensor:
    return 2 ** torch.arange(8, device=device)
