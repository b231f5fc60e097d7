"""Dropout as a mask of one bit an element, drawn apart from the op that applies it.

That op is then deterministic, so it can be recomputed and tested exactly.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import Draws, op
from stepgraph._ir.types import at_least_fp32

SEEDS = 2**62


@op(dropout="p", draws=Draws("dropout", shape="shape"))
def dropout_mask(
    context: Context, shape: Sequence[int], p: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Which elements to keep, 8 a byte along the last dimension, and the factor for those kept."""
    device, octets = context.device, (*shape[:-1], shape[-1] // 8)
    if p == 0:
        bits = torch.full(octets, 255, dtype=torch.uint8, device=device)
    else:  # the very mask that aten's dropout would draw
        _, kept = torch.native_dropout(torch.ones(shape, dtype=dtype, device=device), p, True)
        bits = pack_mask(kept)
    factor = 1 / (1 - p) if p < 1 else 0.0
    return bits, torch.full((), factor, dtype=at_least_fp32(dtype), device=device)


def draw_seed(device: torch.device) -> Tensor:
    """For a kernel's own generator. DrawSeedsTogether merges these draws into one launch."""
    return torch.randint(SEEDS, (), device=device)


def pack_mask(kept: Tensor) -> Tensor:
    octets = kept.unflatten(-1, (kept.shape[-1] // 8, 8))
    return (octets * _bit_values(kept.device)).sum(-1).to(torch.uint8)


def unpack_mask(bits: Tensor) -> Tensor:
    """1 for each element that is kept, else 0."""
    return (bits.unsqueeze(-1).to(torch.int64) // _bit_values(bits.device) % 2).flatten(-2)


def _bit_values(device: torch.device) -> Tensor:
    return 2 ** torch.arange(8, device=device)
