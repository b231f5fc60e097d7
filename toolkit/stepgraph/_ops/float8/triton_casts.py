"""Computes a float8 operand, finds its maximum, and casts it in both layouts, in one pass.

The operand is a matrix in memory. Or the kernel computes it, and it is never written in 16 bits: a
norm's or an activation's result, or that of a gate whose z has the halves g and u:

    hidden = activation(g) * u      dg = dh * activation'(g) * u      du = dh * activation(g)

The scale is needed before the maximum is known. So a first launch guesses it from one row in 32,
with room to spare. The second casts, and notes the largest that overflows. The third ends at once
if none has, and otherwise casts again with the definition's scale.

Bytes per element of a 16-bit matrix: reads 2.06, and writes 1 for the rows and 1 for the columns.

A maximum is the same in any order, so reruns match bit for bit. It is taken over the magnitudes'
bits, among which NaN is the largest.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ir.state.variables import round_up
from stepgraph._ops.kernels import blocks_to_fill, dense
from stepgraph._ops.triton_common import activate, present

from . import GRADIENTS, MULTIPLE, VALUES
from .cuda import Source

# The most by which the scale exceeds the definition's. Gradients have range to spare.
HEADROOM = {VALUES: 2, GRADIENTS: 64}
_STRIDE = 32
# A tile's rows and columns, and its warps; by whether it is transposed, and whether it is gated.
_TILES = {
    (False, False): (32, 512, 8),
    (False, True): (8, 512, 4),
    (True, False): (128, 128, 8),
    (True, True): (64, 128, 8),
}


def launch(source: Source, rows: Tensor, columns: Tensor, scale: Tensor) -> None:
    """One of the layouts may be empty."""
    (x, weight, shift, kind, gate, dh), is_gated = source, source.gate is not None
    count, width = x.shape[0], x.shape[1] // (2 if is_gated else 1)
    inputs = [tensor if tensor is None else dense(tensor) for tensor in (x, weight, shift, dh)]
    largest = x.new_zeros(2, dtype=torch.int32)  # of the sample, and of what overflows

    def run(stride: int, *results: Tensor | None, again: bool = False) -> None:
        down, across, warps = _TILES[results[1] is not None, is_gated]
        tiles = max(triton.cdiv(count, stride * down), 1) * triton.cdiv(width, across)
        _pass[(min(tiles, blocks_to_fill(x.device, 4)) if again else tiles,)](
            *(*inputs, largest, *results, count, round_up(count, MULTIPLE), tiles, int(again)),
            *(width, kind, gate, torch.finfo(rows.dtype).max, HEADROOM[rows.dtype]),
            *(stride, down, across),
            num_warps=warps,
        )

    run(_STRIDE, None, None, None)
    for again in False, True:
        run(1, present(rows), present(columns), scale, again=again)


@triton.jit(do_not_specialize=["tiles"])
def _pass(
    x,
    weight,
    shift,
    dh,
    largest,
    rows,
    columns,
    scale,
    count,
    padded,
    tiles,
    AGAIN: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATE: tl.constexpr,
    TOP: tl.constexpr,
    ROOM: tl.constexpr,
    STRIDE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
):
    TILES: tl.constexpr = (WIDTH + ACROSS - 1) // ACROSS
    if AGAIN:  # a few blocks, which end sooner than one for each tile would
        tiles = tl.where(tl.load(largest + 1) == 0, 0, tiles)
    for turn in range(tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if AGAIN else 1):
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        # The sample avoids the first token, whose outliers should get the definition's scale.
        row = (tile // TILES * DOWN + tl.arange(0, DOWN)).to(tl.int64) * STRIDE + STRIDE // 2
        column = tile % TILES * ACROSS + tl.arange(0, ACROSS)
        first, second = _values(x, weight, shift, dh, row, column, count, WIDTH, KIND, GATE)
        if scale is None:
            tl.atomic_max(largest, _largest(first, second), sem="relaxed")
        else:
            unit = _scale_for(largest + AGAIN, TOP if AGAIN else TOP / ROOM)
            if tile == 0:
                tl.store(scale, unit)
            # Before CUDA 13.3, ptxas corrupts the transposed bytes if one conversion serves both
            # layouts. It cannot tell that these two factors are the same.
            factors = 1 / unit, 1 / _scale_for(largest + AGAIN, TOP if AGAIN else TOP / ROOM)
            place = row, column, count, padded
            if dh is None:
                _put(first, factors, rows, columns, place, WIDTH, 0, 1)
            else:
                _put(first, factors, rows, columns, place, WIDTH, GATE, 2)
                _put(second, factors, rows, columns, place, WIDTH, 1 - GATE, 2)
            bits, limit = _largest(first, second), (unit * TOP).to(tl.int32, bitcast=True)
            tl.atomic_max(largest + 1, bits, bits >= limit, sem="relaxed")


@triton.jit
def _values(
    x,
    weight,
    shift,
    dh,
    row,
    column,
    count,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATE: tl.constexpr,
):
    """A tile of the operand twice; or one of each half, of a gate's gradient."""
    inside = (row < count)[:, None] & (column < WIDTH)[None, :]
    if GATE is None:
        first = tl.load(x + row[:, None] * WIDTH + column[None, :], inside, 0.0)
        if KIND != "" or weight is not None or shift is not None:
            y = first.to(tl.float32)
            if weight is not None:
                y *= tl.load(weight + column, column < WIDTH).to(tl.float32)[None, :]
            if shift is not None:
                y += tl.load(shift + column, column < WIDTH).to(tl.float32)[None, :]
            first = tl.where(inside, activate(y, KIND)[0], 0.0).to(x.dtype.element_ty)
        second = first
    else:
        z = x + row[:, None] * (2 * WIDTH) + column[None, :]
        value, slope = activate(tl.load(z + GATE * WIDTH, inside, 0.0).to(tl.float32), KIND)
        u = tl.load(z + (1 - GATE) * WIDTH, inside, 0.0).to(tl.float32)
        if dh is None:
            first = (value * u).to(x.dtype.element_ty)
            second = first
        else:
            given = tl.load(dh + row[:, None] * WIDTH + column[None, :], inside, 0.0).to(tl.float32)
            first = (given * slope * u).to(x.dtype.element_ty)
            second = (given * value).to(x.dtype.element_ty)
    return first, second


@triton.jit
def _largest(first, second):
    """The fp32 bits of the largest magnitude."""
    BITS: tl.constexpr = first.dtype.primitive_bitwidth
    WORD: tl.constexpr = tl.uint16 if BITS == 16 else tl.uint32
    unsigned = tl.maximum(first.to(WORD, bitcast=True) << 1, second.to(WORD, bitcast=True) << 1)
    largest = (tl.max(unsigned) >> 1).to(WORD).to(first.dtype, bitcast=True)
    return largest.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _scale_for(largest, TOP: tl.constexpr):
    least = tl.load(largest, volatile=True).to(tl.float32, bitcast=True) * (2 / TOP)
    exponent = tl.maximum(least.to(tl.int32, bitcast=True) & 0x7F800000, 0x800000)
    return exponent.to(tl.float32, bitcast=True)


@triton.jit
def _put(
    x, factors, rows, columns, place, WIDTH: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr
):
    row, column, count, padded = place
    has, at = column < WIDTH, PART * WIDTH + column
    if rows is not None:
        inside = (row < count)[:, None] & has[None, :]
        codes = (x.to(tl.float32) * factors[0]).to(rows.dtype.element_ty)
        tl.store(rows + row[:, None] * (PARTS * WIDTH) + at[None, :], codes, inside)
    if columns is not None:
        inside = has[:, None] & (row < padded)[None, :]
        codes = (tl.trans(x).to(tl.float32) * factors[1]).to(columns.dtype.element_ty)
        tl.store(columns + at[:, None].to(tl.int64) * padded + row[None, :], codes, inside)
