"""`dropout_mask` from our own generator: torch's Philox costs several times as much a number."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ops.kernels import (
    address,
    extension,
    stream,
)

from . import draw_seed, dropout_mask

LEVELS = 2**15  # of randomness for each element, as in csrc/common/random.cuh


def _unsupported(p: float) -> str:
    return "" if 0 < round(p * LEVELS) < LEVELS else f"the probability {p} is too close to 0 or 1"


@dropout_mask.implementation(unsupported=_unsupported)
def _by_kernel(context: Context, shape: Sequence[int], p: float) -> tuple[Tensor, Tensor]:
    device, threshold = context.device, round(p * LEVELS)
    bits = _draw(draw_seed(device), (*shape[:-1], shape[-1] // 8), threshold)
    return bits, torch.full((), 1 / (1 - threshold / LEVELS), dtype=torch.float32, device=device)


@torch.library.custom_op("stepgraph::draw_mask", mutates_args=())
def _draw(seed: Tensor, shape: Sequence[int], threshold: int) -> Tensor:
    bits = seed.new_empty(shape, dtype=torch.uint8)
    extension().draw_mask(
        address(seed), threshold, address(bits), bits.numel(), stream(seed.device)
    )
    return bits


_draw.register_fake(lambda seed, shape, _: seed.new_empty(shape, dtype=torch.uint8))
