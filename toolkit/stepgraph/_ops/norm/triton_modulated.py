"""A gated residual add and the modulated norm after it, in one kernel each way.

    n = (x + bias) * r                  r is the branch's 1 / RMS, or 1
    total = residual + gate * n
    y = (total - mean) * rstd * weight + shift

Bytes per element (half x, fp32 residual, half y)
    forward:   reads x and residual (6), writes total, y and the normalized total in half (8)
    backward:  reads the last, total's gradient, y's and x (10), writes those of residual and x (6)

Launch: a block for each row. In the backward a block works through many rows of one sample, and
leaves its share of the four vectors' gradients. Sums use a fixed order.

Reference: modulated_norm.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.triton_common import present

_FEWEST_ELEMENTS = 1024  # of a block's tile, which takes several rows if they are narrow


def forward(
    residual: Tensor,
    x: Tensor | None,
    vectors: Sequence[Any],
    results: Sequence[Tensor],
    samples: int,
    *options: Any,
) -> None:
    if rows := residual.shape[:-1].numel():
        operands = residual, x, *vectors, *map(present, results), *_steps(vectors[1:])
        launch, rows = _launch(residual, 512), rows // samples
        _forward[samples * triton.cdiv(rows, launch["ROWS"]),](*operands, rows, *options, **launch)


def backward(
    tensors: Sequence[Any],
    vectors: Sequence[Any],
    results: Sequence[Tensor],
    grid: tuple[int, int],
    *options: Any,
) -> None:
    if grid[0]:
        operands = *tensors, *vectors[:3], *map(present, results), *_steps(vectors[1:3])
        options = tensors[0].shape[:-1].numel() // grid[0], *options
        few_sums = sum(partials.numel() > 0 for partials in results[2:]) <= 2
        # Narrow rows are too short to keep the memory busy, so they are loaded ahead.
        stages, columns = (
            (3, 512) if tensors[0].shape[-1] <= 1024 else (1, 1024 if few_sums else 256)
        )
        _backward[grid](*operands, *options, stages, **_launch(tensors[0], columns))


def _steps(vectors: Sequence[Any]) -> list[int]:
    """From one sample's vector to the next one's."""
    return [v.stride(0) if v is not None and v.dim() > 1 else 0 for v in vectors]


def _launch(x: Tensor, columns_of_warp: int) -> dict[str, int]:
    block = triton.next_power_of_2(x.shape[-1])
    rows = max(_FEWEST_ELEMENTS // block, 1)
    warps = min(max(rows * block // columns_of_warp, 1), 16)
    return {"WIDTH": x.shape[-1], "ROWS": rows, "BLOCK": block, "num_warps": warps}


@triton.jit
def _tile(index, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Its rows and columns. A single row is a scalar, and its values a vector."""
    if ROWS == 1:
        return index, tl.arange(0, BLOCK)
    else:
        # Each row loads the vectors for itself, or they would go through shared memory.
        columns = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], [ROWS, BLOCK])
        return index * ROWS + tl.arange(0, ROWS)[:, None], columns


@triton.jit
def _mean(x, WIDTH: tl.constexpr):
    if len(x.shape) == 1:
        return tl.sum(x) / WIDTH
    else:
        return tl.sum(x, 1, keep_dims=True) / WIDTH


@triton.jit
def _leave(at, sums, WIDTH: tl.constexpr):
    if len(sums.shape) == 2:
        sums = tl.sum(sums, 0)
    column = tl.arange(0, sums.shape[0])
    tl.store(at + column, sums, column < WIDTH)


@triton.jit
def _load(at, inside):
    return tl.load(at, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    residual,
    x,
    bias,
    gate,
    weight,
    shift,
    total,
    y,
    statistics,
    normal,
    gate_step,
    weight_step,
    shift_step,
    rows,
    BRANCH_EPS: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tiles = tl.cdiv(rows, ROWS)
    within, column = _tile(tl.program_id(0) % tiles, ROWS, BLOCK)
    sample, has_row, exists = (
        (tl.program_id(0) // tiles).to(tl.int64),
        within < rows,
        column < WIDTH,
    )
    row = sample * rows + within
    at, inside = row * WIDTH + column, has_row & exists
    value = _load(residual + at, inside)
    if x is not None:
        branch = _load(x + at, inside)
        if bias is not None:
            branch += _load(bias + column, exists)
        if BRANCH_EPS is not None:
            factor = tl.rsqrt(_mean(branch * branch, WIDTH) + BRANCH_EPS)
            tl.store(statistics + 3 * row + 2, factor, has_row)
            branch *= factor
        if gate is not None:
            branch *= _load(gate + sample * gate_step + column, exists)
        # Rounded as it is stored, so that the backward sees what was normalized.
        rounded = (value + branch).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        value = rounded.to(tl.float32)
    if BRANCH_EPS is None or x is None:
        tl.store(statistics + 3 * row + 2, 1.0, has_row)
    mean, rstd = 0.0, 1.0
    if EPS is not None:
        if not RMS:
            mean = _mean(value, WIDTH)
            value = tl.where(inside, value - mean, 0.0)
        rstd = tl.rsqrt(_mean(value * value, WIDTH) + EPS)
        value *= rstd
    tl.store(statistics + 3 * row, mean, has_row)
    tl.store(statistics + 3 * row + 1, rstd, has_row)
    if normal is not None:
        tl.store(normal + at, value, inside)
    if weight is not None:
        value *= _load(weight + sample * weight_step + column, exists)
    if shift is not None:
        value += _load(shift + sample * shift_step + column, exists)
    tl.store(y + at, value, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    dy,
    dtotal,
    total,
    x,
    statistics,
    bias,
    gate,
    weight,
    dresidual,
    dx,
    of_bias,
    of_gate,
    of_weight,
    of_shift,
    gate_step,
    weight_step,
    rows,
    BRANCH_EPS: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    NORMALIZED: tl.constexpr,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    within, column = _tile(0, ROWS, BLOCK)
    sample, exists = tl.program_id(0).to(tl.int64), column < WIDTH
    zeros = tl.zeros(column.shape, tl.float32)
    bias_sums, gate_sums, weight_sums, shift_sums = zeros, zeros, zeros, zeros
    tiles = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        row, has_row = sample * rows + tile * ROWS + within, tile * ROWS + within < rows
        at, inside = row * WIDTH + column, has_row & exists
        g = _load(dy + at, inside)
        if total is not None:
            mean = _load(statistics + 3 * row, has_row)
            rstd = _load(statistics + 3 * row + 1, has_row)
            normal = _load(total + at, inside)
            if not NORMALIZED:
                normal = (normal - mean) * rstd
        if dtotal is not None:
            passed = _load(dtotal + at, inside)
        if x is not None:
            branch, factor = _load(x + at, inside), _load(statistics + 3 * row + 2, has_row)
            if bias is not None:
                branch += _load(bias + column, exists)
            branch *= factor
        shift_sums += g
        if of_weight is not None:
            weight_sums += g * normal
        if weight is not None:
            g *= _load(weight + sample * weight_step + column, exists)
        if EPS is not None:
            slope = _mean(g * normal, WIDTH)
            if not RMS:
                g -= _mean(g, WIDTH)
            g = tl.where(inside, (g - normal * slope) * rstd, 0.0)
        if dtotal is not None:
            g += passed
        if dresidual is not None:
            tl.store(dresidual + at, g, inside)
        if of_gate is not None:
            gate_sums += g * branch
        if gate is not None:
            g *= _load(gate + sample * gate_step + column, exists)
        if BRANCH_EPS is not None and x is not None:
            g = (g - branch * _mean(g * branch, WIDTH)) * factor
        bias_sums += g
        if dx is not None:
            tl.store(dx + at, g, inside)
    own = (sample * tl.num_programs(1) + tl.program_id(1)) * WIDTH
    if of_bias is not None:
        _leave(of_bias + own, bias_sums, WIDTH)
    if of_gate is not None:
        _leave(of_gate + own, gate_sums, WIDTH)
    if of_weight is not None:
        _leave(of_weight + own, weight_sums, WIDTH)
    if of_shift is not None:
        _leave(of_shift + own, shift_sums, WIDTH)
