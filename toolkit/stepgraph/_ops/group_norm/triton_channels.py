"""The four passes of a group norm over channels-last images. Each term is `[batch, channels]`.

    d = x - center      z = d * scale + shift      g = dy * activation'(z)

    forward:   sums of d and d * d, around the first pixel;  y = activation(z)
    backward:  sums of g and g * d;                          dx = g * scale + d * slope + constant

Bytes per element (half precision): 6 forward, and 10 backward. Sums use a fixed order.

Reference: fused_group_norm.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.triton_common import activate

from .cuda import CHANNELS_OF_BLOCK

_PIXELS = 32  # of a tile


def launch(
    x: Tensor,
    dy: Tensor | None,
    terms: Sequence[Tensor],
    activation: str | None,
    partials: Tensor | None,
    result: Tensor | None,
) -> None:
    """It fills either the `partials` or the `result`."""
    pixels, channels = x.shape[1:3].numel(), x.shape[3]
    parts = triton.cdiv(pixels, 2 * _PIXELS) if partials is None else partials.shape[1]
    if blocks := len(x) * parts * triton.cdiv(channels, CHANNELS_OF_BLOCK):
        operands = x, dy, *(*terms, *[None] * 5)[:5], partials, result, pixels, parts
        _pass[blocks,](*operands, channels, activation, _PIXELS, CHANNELS_OF_BLOCK)


@triton.jit(do_not_specialize=["pixels", "parts"])
def _pass(
    x,
    dy,
    center,
    scale,
    shift,
    slope,
    constant,
    partials,
    result,
    pixels,
    parts,
    CHANNELS: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    across: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    block = tl.program_id(0)
    if result is not None:  # backwards, to find what the sums read last still in the cache
        block = tl.num_programs(0) - 1 - block
    image, part = (block // across // parts).to(tl.int64), block // across % parts
    column = block % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, own, exists = (
        image * pixels * CHANNELS + column,
        image * CHANNELS + column,
        column < CHANNELS,
    )
    if center is None:
        origin = tl.load(x + start, exists & (pixels > 0), 0.0).to(tl.float32)
    else:
        origin = tl.load(center + own, exists, 0.0)
        factor, addend = tl.load(scale + own, exists, 0.0), tl.load(shift + own, exists, 0.0)
    if slope is not None:
        of_d, rest = tl.load(slope + own, exists, 0.0), tl.load(constant + own, exists, 0.0)
    sums, products = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    first = part * ROWS
    while first < pixels:
        pixel = first + tl.arange(0, ROWS)[:, None]
        at, inside = start + pixel.to(tl.int64) * CHANNELS, exists & (pixel < pixels)
        d = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - origin, 0.0)
        g = d
        if center is not None:
            value, g = activate(d * factor + addend, KIND)
        if dy is not None:
            g *= tl.load(dy + at, inside, 0.0).to(tl.float32)
        if partials is not None:
            sums += g
            products += g * d
        elif dy is None:
            tl.store(result + at, value, inside)
        else:
            tl.store(result + at, g * factor + d * of_d + rest, inside)
        first += parts * ROWS
    if partials is not None:
        row = partials + (image * parts + part) * 2 * CHANNELS + column
        tl.store(row, tl.sum(sums, 0, keep_dims=True), exists)
        tl.store(row + CHANNELS, tl.sum(products, 0, keep_dims=True), exists)
