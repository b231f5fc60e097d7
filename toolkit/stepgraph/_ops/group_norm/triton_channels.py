"""A group norm over channels-last images, forward and backward.

    d = x - center      z = d * rstd * weight + shift      g = dy * activation'(z)

    forward:   sums of x and x * x, around the first pixel;  y = activation(z)
    backward:  sums of g and g * d;                          dx = g * scale + d * slope + constant

The center is the group's mean less the channel's offset. Each way makes two passes over the pixels:
the sums for each channel, and then the map. Bytes per element (half precision): 6 forward, and 10
backward. Sums use a fixed order.

A block takes some whole groups of one image. If the image is small, it makes both passes in one
launch. Otherwise several blocks share the pixels, and each adds up all their sums in a second.

Reference: fused_group_norm.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.kernels import blocks_to_fill
from stepgraph._ops.triton_common import activate, present

_TILE, _COLUMNS = 2048, 64  # the elements that a block loads at a time, and their usual width
_FEWEST_TILES, _MOST_PARTS = 4, 128  # of a block; the blocks that may share an image's pixels
_WARPS, _BLOCKS_ON_EACH, _STAGES = 4, 4, 3


def launch(
    x: Tensor,
    dy: Tensor | None,
    result: Tensor,
    statistics: Tensor,
    vectors: Sequence[Tensor | None],
    of_vectors: Sequence[Tensor | None],
    groups: int,
    eps: float,
    activation: str | None,
) -> None:
    """Without `dy` it is the forward, which writes the `statistics`: center, rstd and mean."""
    images, pixels, channels = len(x), x.shape[1:3].numel(), x.shape[3]
    if not images * channels:
        return
    size = channels // groups
    span = _span(size)
    columns, stripes = triton.next_power_of_2(span), triton.cdiv(channels, span)
    rows, room = (
        max(_TILE // columns, 1),
        blocks_to_fill(x.device, _BLOCKS_ON_EACH) // (images * stripes),
    )
    parts = max(1, min(triton.cdiv(pixels, _FEWEST_TILES * rows), room, _MOST_PARTS))
    partials = x.new_empty((images, parts, 2, channels), dtype=torch.float32) if parts > 1 else None
    vectors = [v if v is None or v.stride(-1) == 1 else v.contiguous() for v in vectors]
    steps = [v.stride(0) if v is not None and v.dim() > 1 else 0 for v in vectors]
    tensors = x, dy, result, statistics, partials, *vectors, *map(present, of_vectors)
    for passes in [(True, False), (False, True)] if parts > 1 else [(True, True)]:
        sizes = *steps, pixels, parts, channels, eps, size, span, rows, columns, _STAGES
        _kernel[images * parts * stripes,](*tensors, *sizes, activation, *passes, num_warps=_WARPS)


def _span(size: int) -> int:
    """The channels of a block: whole groups, and if possible a multiple of 8, for wide loads."""
    spans = [size * count for count in range(1, max(2 * _COLUMNS // size, 1) + 1)]
    return min(spans, key=lambda span: (span % 8 != 0, span > _COLUMNS, abs(span - _COLUMNS)))


@triton.jit
def _vector(at, step, image, column, exists, absent):
    if at is None:
        return tl.full(column.shape, absent, tl.float32)
    else:
        return tl.load(at + image * step + column, exists, 0.0).to(tl.float32)


@triton.constexpr_function
def _block(count):
    return triton.next_power_of_2(count)


@triton.jit
def _group_mean(x, exists, SIZE: tl.constexpr, SPAN: tl.constexpr):
    """For each channel of the row x, the mean over its group."""
    group = tl.arange(0, _block(SPAN // SIZE))[:, None]
    belongs = exists & (tl.arange(0, x.shape[1])[None, :] // SIZE == group)
    sums = tl.sum(tl.where(belongs, x, 0.0), 1, keep_dims=True)
    return tl.sum(tl.where(belongs, sums, 0.0), 0, keep_dims=True) / SIZE


@triton.jit(do_not_specialize=["pixels", "parts"])
def _kernel(
    x,
    dy,
    result,
    statistics,
    partials,
    offsets,
    weights,
    shifts,
    of_offset,
    of_weight,
    of_shift,
    offset_step,
    weight_step,
    shift_step,
    pixels,
    parts,
    channels,
    eps,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    KIND: tl.constexpr,
    SUMS: tl.constexpr,
    MAPS: tl.constexpr,
):
    block, stripes = tl.program_id(0), tl.cdiv(channels, SPAN)
    if not SUMS:  # backwards, to find what the sums read last still in the cache
        block = tl.num_programs(0) - 1 - block
    image, part = (block // stripes // parts).to(tl.int64), block // stripes % parts
    lane, row = tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROWS)[:, None]
    column = block % stripes * SPAN + lane
    start, exists = image * pixels * channels + column, (lane < SPAN) & (column < channels)
    statistics += image * 3 * channels + column
    weight = _vector(weights, weight_step, image, column, exists, 1.0)
    shift = _vector(shifts, shift_step, image, column, exists, 0.0)
    if dy is None:  # the first pixel, for now: sums around it keep the variance accurate
        center = tl.load(x + start, exists & (pixels > 0), 0.0).to(tl.float32)
    else:
        center, rstd = tl.load(statistics, exists, 0.0), tl.load(statistics + channels, exists, 0.0)

    sums, products = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    if SUMS:
        for first in tl.range(part * ROWS, pixels, parts * ROWS, num_stages=STAGES):
            at = start + (first + row).to(tl.int64) * channels
            inside = exists & (first + row < pixels)
            d = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - center, 0.0)
            g = d
            if dy is not None:
                g = tl.load(dy + at, inside, 0.0).to(tl.float32)
                g *= activate(d * (rstd * weight) + shift, KIND)[1]
            sums += g
            products += g * d
    else:
        for first in range(0, parts, ROWS):
            of_part = partials + (image * parts + first + row) * 2 * channels + column
            sums += tl.load(of_part, exists & (first + row < parts), 0.0)
            products += tl.load(of_part + channels, exists & (first + row < parts), 0.0)
    total, moment = tl.sum(sums, 0, keep_dims=True), tl.sum(products, 0, keep_dims=True)

    if not MAPS:
        own = partials + (image * parts + part) * 2 * channels + column
        tl.store(own, total, exists)
        tl.store(own + channels, moment, exists)
    else:
        count, writes = tl.maximum(pixels, 1).to(tl.float32), exists & (part == 0)
        if dy is None:
            offset, drift = _vector(offsets, offset_step, image, column, exists, 0.0), total / count
            mean = center + drift
            center = _group_mean(mean + offset, exists, SIZE, SPAN) - offset
            spread = tl.maximum(moment / count - drift * drift, 0.0, tl.PropagateNan.ALL)
            spread += (mean - center) * (mean - center)
            rstd = tl.rsqrt(_group_mean(spread, exists, SIZE, SPAN) + eps)
            tl.store(statistics, center, writes)
            tl.store(statistics + channels, rstd, writes)
            tl.store(statistics + 2 * channels, mean, writes)
        scale = rstd * weight
        if dy is not None:
            slope = -rstd * rstd * _group_mean(scale * moment, exists, SIZE, SPAN) / count
            constant = -_group_mean(scale * total, exists, SIZE, SPAN) / count
            own = image * channels + column
            if of_offset is not None:
                mean = tl.load(statistics + 2 * channels, exists, 0.0)
                of_mean = (mean - center) * slope + constant
                tl.store(of_offset + own, scale * total + count * of_mean, writes)
            if of_weight is not None:
                tl.store(of_weight + own, moment * rstd, writes)
            if of_shift is not None:
                tl.store(of_shift + own, total, writes)
        for first in tl.range(part * ROWS, pixels, parts * ROWS, num_stages=STAGES):
            at = start + (first + row).to(tl.int64) * channels
            inside = exists & (first + row < pixels)
            d = tl.load(x + at, inside, 0.0).to(tl.float32) - center
            value, of_z = activate(d * scale + shift, KIND)
            if dy is not None:
                g = tl.load(dy + at, inside, 0.0).to(tl.float32) * of_z
                value = g * scale + d * slope + constant
            tl.store(result + at, value, inside)
