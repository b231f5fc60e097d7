"""The norm and the rotary embedding of queries and keys, in one pass over the packed matrix.

    n = (x - mean) * rstd * weight + shift
    a' = a * cos_a - b * sin_a          b' = b * cos_b + a * sin_b

where a and b are partners among n's columns. Bytes per element (half precision): the forward reads
and writes the matrix (4); the backward also reads x (6), and finds its statistics again.

A block holds all the heads of one row's queries, and then of its keys, so they share one read of
the angles. A head is a tuple of three parts: the a, the b, and the columns that are not rotated.
In the backward a block works through many rows, and leaves its share of the weights' gradients.

Reference: norm_rotary.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from stepgraph._ops.kernels import blocks_to_fill
from stepgraph._ops.triton_common import present

from .normalized import BLOCKS_ON_EACH


def forward(x: Tensor, y: Tensor, tensors: Sequence[Any], *options: Any) -> None:
    if rows := x.shape[:2].numel():
        _forward[rows,](x, y, *tensors, **_constants(x, tensors, *options))


def backward(
    dy: Any, x: Any, results: Sequence[Tensor], tensors: Sequence[Any], *options: Any
) -> None:
    dx, *partials = results
    operands = dy, x, dx, *map(present, partials), *tensors[:2], *tensors[4:], dy.shape[:2].numel()
    _backward[blocks_to_fill(dy.device, BLOCKS_ON_EACH),](
        *operands, **_constants(dy, tensors, *options)
    )


def _constants(
    x: Tensor,
    tensors: Sequence[Any],
    heads: Sequence[int],
    width: int,
    eps: float | None,
    rms: bool,
    across: bool,
    interleaved: bool,
) -> dict[str, Any]:
    cos = tensors[4]
    half = width // 2 if cos is None else cos.shape[2] // 2
    # Whether each weight and shift has its own columns for each head.
    own = sum((v is not None and len(v) > width) << i for i, v in enumerate(tensors[:4]))
    return {
        "angle_rows": 1 if cos is None else max(1, cos.shape[:2].numel()),
        "COLUMNS": x.shape[2],
        "QUERIES": heads[0],
        "KEYS": heads[1],
        "OWN": own,
        "WIDTH": width,
        "HALF": half,
        "PAIRS": interleaved and cos is not None,
        "EPS": eps,
        "RMS": rms,
        "ACROSS": across,
        "num_warps": min(max(next_power_of_2(max(heads) * width) // 1024, 1), 16),
    }


@triton.constexpr_function
def _block(count):
    return next_power_of_2(max(count, 1))


@triton.jit
def _places(HEADS: tl.constexpr, PITCH: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Offsets and mask of the first COUNT columns of each head."""
    head, column = tl.arange(0, _block(HEADS))[:, None], tl.arange(0, BLOCK)[None, :]
    return head * PITCH + column, (head < HEADS) & (column < COUNT)


@triton.jit
def _load(
    at,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    OWN: tl.constexpr = True,
):
    """What the heads share is loaded for each, or it would go through shared memory."""
    PITCH: tl.constexpr = WIDTH if OWN else 0
    if PAIRS:
        offsets, inside = _places(HEADS, PITCH, 2 * HALF, 2 * _block(HALF))
        both = tl.load(at + offsets, inside, 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(both, [_block(HEADS), _block(HALF), 2]))
    else:
        offsets, inside = _places(HEADS, PITCH, HALF, _block(HALF))
        a = tl.load(at + offsets, inside, 0.0).to(tl.float32)
        b = tl.load(at + HALF + offsets, inside, 0.0).to(tl.float32)
    if WIDTH > 2 * HALF:
        others, within = _places(HEADS, PITCH, WIDTH - 2 * HALF, _block(WIDTH - 2 * HALF))
        rest = tl.load(at + 2 * HALF + others, within, 0.0).to(tl.float32)
    else:
        rest = tl.zeros([_block(HEADS), 1], tl.float32)
    return a, b, rest


@triton.jit
def _store(
    at, x, HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr
):
    if PAIRS:
        offsets, inside = _places(HEADS, WIDTH, 2 * HALF, 2 * _block(HALF))
        tl.store(at + offsets, tl.reshape(tl.join(x[0], x[1]), offsets.shape), inside)
    else:
        offsets, inside = _places(HEADS, WIDTH, HALF, _block(HALF))
        tl.store(at + offsets, x[0], inside)
        tl.store(at + HALF + offsets, x[1], inside)
    if WIDTH > 2 * HALF:
        others, within = _places(HEADS, WIDTH, WIDTH - 2 * HALF, _block(WIDTH - 2 * HALF))
        tl.store(at + 2 * HALF + others, x[2], within)


@triton.jit
def _times(x, y):
    return x[0] * y[0], x[1] * y[1], x[2] * y[2]


@triton.jit
def _plus(x, y):
    return x[0] + y[0], x[1] + y[1], x[2] + y[2]


@triton.jit
def _mean(x, HEADS: tl.constexpr, WIDTH: tl.constexpr, ACROSS: tl.constexpr):
    """For all three parts. What lies outside the heads must be zero."""
    mean = (tl.sum(x[0] + x[1], 1, keep_dims=True) + tl.sum(x[2], 1, keep_dims=True)) / WIDTH
    if ACROSS:
        mean = tl.sum(mean, 0, keep_dims=True) / HEADS
    return mean


@triton.jit
def _normalized(
    x,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    ACROSS: tl.constexpr,
):
    if not RMS:
        mean = _mean(x, HEADS, WIDTH, ACROSS)
        _, inside = _places(HEADS, WIDTH, HALF, _block(HALF))
        _, within = _places(HEADS, WIDTH, WIDTH - 2 * HALF, _block(WIDTH - 2 * HALF))
        x = _plus(x, _times((inside, inside, within), (-mean, -mean, -mean)))
    rstd = tl.rsqrt(_mean(_times(x, x), HEADS, WIDTH, ACROSS) + EPS)
    if not ACROSS:  # with an eps of zero, a head that is not there would give NaN
        rstd = tl.where(tl.arange(0, _block(HEADS))[:, None] < HEADS, rstd, 0.0)
    return _times(x, (rstd, rstd, rstd)), rstd


@triton.jit
def _copy_rest(source, target, START: tl.constexpr, COLUMNS: tl.constexpr):
    if COLUMNS > START:
        column = START + tl.arange(0, _block(COLUMNS - START))
        tl.store(target + column, tl.load(source + column, column < COLUMNS), column < COLUMNS)


@triton.jit
def _forward_heads(
    x,
    y,
    weight,
    shift,
    cos,
    sin,
    angle,
    HEADS: tl.constexpr,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    ACROSS: tl.constexpr,
):
    if EPS is not None:
        x, _ = _normalized(x, HEADS, WIDTH, HALF, EPS, RMS, ACROSS)
    if weight is not None:
        x = _times(x, _load(weight, HEADS, WIDTH, HALF, PAIRS, OWN & 1))
    if shift is not None:
        x = _plus(x, _load(shift, HEADS, WIDTH, HALF, PAIRS, OWN & 4))
    if cos is not None:
        c = _load(cos + angle, HEADS, 2 * HALF, HALF, PAIRS, False)
        s = _load(sin + angle, HEADS, 2 * HALF, HALF, PAIRS, False)
        x = x[0] * c[0] - x[1] * s[0], x[1] * c[1] + x[0] * s[1], x[2]
    _store(y, x, HEADS, WIDTH, HALF, PAIRS)


@triton.jit(do_not_specialize=["angle_rows"])
def _forward(
    x,
    y,
    query_weight,
    key_weight,
    query_shift,
    key_shift,
    cos,
    sin,
    angle_rows,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    ACROSS: tl.constexpr,
):
    row = tl.program_id(0)
    x, y = x + row.to(tl.int64) * COLUMNS, y + row.to(tl.int64) * COLUMNS
    angle = (row % angle_rows).to(tl.int64) * (2 * HALF)
    queries = _load(x, QUERIES, WIDTH, HALF, PAIRS)
    keys = _load(x + QUERIES * WIDTH, KEYS, WIDTH, HALF, PAIRS)
    _copy_rest(x, y, (QUERIES + KEYS) * WIDTH, COLUMNS)
    # fmt: off
    _forward_heads(queries, y, query_weight, query_shift, cos, sin, angle,
                   QUERIES, OWN, WIDTH, HALF, PAIRS, EPS, RMS, ACROSS)
    _forward_heads(keys, y + QUERIES * WIDTH, key_weight, key_shift, cos, sin, angle,
                   KEYS, OWN >> 1, WIDTH, HALF, PAIRS, EPS, RMS, ACROSS)
    # fmt: on


@triton.jit
def _leave(
    partials,
    sums,
    HEADS: tl.constexpr,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
):
    if OWN:
        _store(partials + tl.program_id(0) * (HEADS * WIDTH), sums, HEADS, WIDTH, HALF, PAIRS)
    else:
        a, b = tl.sum(sums[0], 0, keep_dims=True), tl.sum(sums[1], 0, keep_dims=True)
        shared = a, b, tl.sum(sums[2], 0, keep_dims=True)
        _store(partials + tl.program_id(0) * WIDTH, shared, 1, WIDTH, HALF, PAIRS)


@triton.jit
def _backward_heads(
    dy,
    x,
    dx,
    of_weight,
    of_shift,
    weight,
    cos,
    sin,
    rows,
    angle_rows,
    START: tl.constexpr,
    COPIED: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    ACROSS: tl.constexpr,
):
    """For the heads from column START on. The columns from COPIED on are passed through."""
    zeros = tl.zeros([_block(HEADS), _block(HALF)], tl.float32)
    weight_sums = zeros, zeros, tl.zeros([_block(HEADS), _block(WIDTH - 2 * HALF)], tl.float32)
    shift_sums = weight_sums
    row = tl.program_id(0)
    while row < rows:
        at = row.to(tl.int64) * COLUMNS
        g = _load(dy + at + START, HEADS, WIDTH, HALF, PAIRS)
        if x is not None:
            n = _load(x + at + START, HEADS, WIDTH, HALF, PAIRS)
        _copy_rest(dy + at, dx + at, COPIED, COLUMNS)
        if cos is not None:
            angle = (row % angle_rows).to(tl.int64) * (2 * HALF)
            c = _load(cos + angle, HEADS, 2 * HALF, HALF, PAIRS, False)
            s = _load(sin + angle, HEADS, 2 * HALF, HALF, PAIRS, False)
            g = g[0] * c[0] + g[1] * s[1], g[1] * c[1] - g[0] * s[0], g[2]
        if EPS is not None:
            n, rstd = _normalized(n, HEADS, WIDTH, HALF, EPS, RMS, ACROSS)
        if of_shift is not None:
            shift_sums = _plus(shift_sums, g)
        if of_weight is not None:
            weight_sums = _plus(weight_sums, _times(g, n))
        if weight is not None:
            g = _times(g, _load(weight, HEADS, WIDTH, HALF, PAIRS, OWN & 1))
        if EPS is not None:
            slope = -_mean(_times(g, n), HEADS, WIDTH, ACROSS)
            if not RMS:
                offset = -_mean(g, HEADS, WIDTH, ACROSS)
                g = _plus(g, (offset, offset, offset))
            g = _times(_plus(g, _times(n, (slope, slope, slope))), (rstd, rstd, rstd))
        _store(dx + at + START, g, HEADS, WIDTH, HALF, PAIRS)
        row += tl.num_programs(0)
    if of_weight is not None:
        _leave(of_weight, weight_sums, HEADS, OWN & 1, WIDTH, HALF, PAIRS)
    if of_shift is not None:
        _leave(of_shift, shift_sums, HEADS, OWN & 4, WIDTH, HALF, PAIRS)


@triton.jit(do_not_specialize=["rows", "angle_rows"])
def _backward(
    dy,
    x,
    dx,
    of_query_weight,
    of_key_weight,
    of_query_shift,
    of_key_shift,
    query_weight,
    key_weight,
    cos,
    sin,
    rows,
    angle_rows,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OWN: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    RMS: tl.constexpr,
    ACROSS: tl.constexpr,
):
    # fmt: off
    _backward_heads(dy, x, dx, of_query_weight, of_query_shift, query_weight, cos, sin,
                    rows, angle_rows, 0, COLUMNS, COLUMNS,
                    QUERIES, OWN, WIDTH, HALF, PAIRS, EPS, RMS, ACROSS)
    _backward_heads(dy, x, dx, of_key_weight, of_key_shift, key_weight, cos, sin,
                    rows, angle_rows, QUERIES * WIDTH, (QUERIES + KEYS) * WIDTH, COLUMNS,
                    KEYS, OWN >> 1, WIDTH, HALF, PAIRS, EPS, RMS, ACROSS)
    # fmt: on
