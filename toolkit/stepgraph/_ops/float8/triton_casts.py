"""The two passes over a float8 operand: one finds its largest magnitude, and one casts it.

The operand is a matrix in memory. Or both passes compute it, and it is never written in 16 bits: a
norm's or an activation's result, or that of a gate whose z has the halves g and u:

    hidden = activation(g) * u      dg = dh * activation'(g) * u      du = dh * activation(g)

Bytes per element of a 16-bit matrix: the first pass reads 2; the second reads 2, and writes 1 for
the rows and 1 for the columns. The first goes backwards, so each starts on what the L2 cache holds.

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
from stepgraph._ops.kernels import dense
from stepgraph._ops.triton_common import activate, present

from . import MULTIPLE
from .cuda import Source

# A tile's rows and columns, and its warps; by whether it is transposed, and whether it is gated.
_TILES = {
    (False, False): (32, 512, 8),
    (False, True): (8, 512, 4),
    (True, False): (128, 64, 4),
    (True, True): (64, 64, 4),
}


def launch(
    source: Source,
    largest: Tensor,
    rows: Tensor | None = None,
    columns: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    """Without the last three it is the first pass, and `largest` starts as zero."""
    (x, weight, shift, kind, gate, dh), is_gated = source, source.gate is not None
    count, width = x.shape[0], x.shape[1] // (2 if is_gated else 1)
    down, across, warps = _TILES[present(columns) is not None, is_gated]
    _pass[(max(triton.cdiv(count, down), 1) * triton.cdiv(width, across),)](
        *(tensor if tensor is None else dense(tensor) for tensor in (x, weight, shift, dh)),
        *(largest.view(torch.int32), present(rows), present(columns), scale),
        *(count, round_up(count, MULTIPLE), width, kind, gate),
        *(0.0 if rows is None else torch.finfo(rows.dtype).max, down, across),
        num_warps=warps,
    )


@triton.jit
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
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATE: tl.constexpr,
    TOP: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
):
    TILES: tl.constexpr = (WIDTH + ACROSS - 1) // ACROSS
    tile = tl.program_id(0)
    if scale is None:
        tile = tl.num_programs(0) - 1 - tile
    row = (tile // TILES * DOWN + tl.arange(0, DOWN)).to(tl.int64)
    column = tile % TILES * ACROSS + tl.arange(0, ACROSS)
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
    else:
        z = x + row[:, None] * (2 * WIDTH) + column[None, :]
        value, slope = activate(tl.load(z + GATE * WIDTH, inside, 0.0).to(tl.float32), KIND)
        u = tl.load(z + (1 - GATE) * WIDTH, inside, 0.0).to(tl.float32)
        if dh is None:
            first = (value * u).to(x.dtype.element_ty)
        else:
            given = tl.load(dh + row[:, None] * WIDTH + column[None, :], inside, 0.0).to(tl.float32)
            first = (given * slope * u).to(x.dtype.element_ty)
            second = (given * value).to(x.dtype.element_ty)
    if scale is None:
        bits = _magnitude(first)
        if dh is not None:
            bits = tl.maximum(bits, _magnitude(second))
        tl.atomic_max(largest, tl.max(bits), sem="relaxed")
    else:
        unit = _scale_for(largest, TOP)
        if tile == 0:
            tl.store(scale, unit)
        # Before CUDA 13.3, ptxas corrupts the transposed bytes if one conversion serves both
        # layouts. It cannot tell that these two factors are the same.
        factors = 1 / unit, 1 / _scale_for(largest, TOP)
        place = row, column, count, padded
        if dh is None:
            _put(first, factors, rows, columns, place, WIDTH, 0, 1)
        else:
            _put(first, factors, rows, columns, place, WIDTH, GATE, 2)
            _put(second, factors, rows, columns, place, WIDTH, 1 - GATE, 2)


@triton.jit
def _magnitude(x):
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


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
