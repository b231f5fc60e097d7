"""Grouped matmuls that gather their rows as they load them, and scatter them as they store.

Rows are numbered in the experts' order, and `order` has each one's choice. An operand's `share`
says where it keeps row r: at r if it is 0, and otherwise at order[r] // share, which is the choice
for 1 and the token for k.

Invariants
  - The grid depends on sizes alone. Blocks find their groups in `ends`, and spare ones return.
  - Every sum has a fixed order, and there are no atomics: reruns match bit for bit.
  - Rows after the last group are neither read nor, unless asked for, written.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.kernels import dense
from stepgraph._ops.triton_common import activate, present


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# For 16 bits and Hopper's shared memory.
TILES = {
    "plain": Tile(128, 256, 64, 8, 3),
    "activate": Tile(128, 256, 64, 8, 4),
    "differentiate": Tile(64, 64, 64, 4, 4),
    "outer": Tile(128, 128, 32, 4, 7),
}
_BAND = tl.constexpr(8)  # tiles above one another that run together, and share weights in the cache


def _tile(kind: str, x: Tensor, rows: int, columns: int) -> Tile:
    tile = TILES[kind]
    roomy = x.is_cuda and torch.cuda.get_device_properties(x.device).major == 9
    if x.element_size() > 2:
        tile = Tile(64, 64, 32, 4, 2)
    elif not roomy:
        tile = Tile(min(tile.rows, 128), min(tile.columns, 128), 32, 4, 3)
    return tile._replace(
        warps=tile.warps if columns > 64 else 4,
        rows=min(tile.rows, max(16, triton.next_power_of_2(rows))),
        columns=min(tile.columns, max(16, triton.next_power_of_2(columns))),
    )


def _precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def multiply(tensors, share: int, y: Tensor, scatters: bool, fills: bool) -> None:
    _launch("plain", tensors, share, y, scatters=scatters, fills=fills)


def activate_rows(tensors, share: int, middle, mask, hidden: Tensor, z: Tensor) -> None:
    _launch("activate", tensors, share, hidden, middle, (mask, present(z), None, None, None))


def differentiate_rows(tensors, share: int, middle, mask, z, scores, dz, hidden, parts) -> None:
    _launch("differentiate", tensors, share, dz, middle, (mask, z, scores, present(hidden), parts))


def _launch(
    kind, tensors, share, out, middle=(None,) * 5, more=(None,) * 5, scatters=False, fills=False
):
    x, weights, bias, low, b, ends, order = tensors
    experts, depth, width = weights.shape
    more = [None if tensor is None else dense(tensor) for tensor in more]
    tile = _tile(kind, x, 1 << 10, width)
    down = triton.cdiv(len(out), tile.rows) + experts
    _multiply[(down * triton.cdiv(width, tile.columns),)](
        *(dense(x), weights, None if bias is None else dense(bias), low, b, dense(ends), order),
        *(out, *more, len(out), down, experts, triton.next_power_of_2(experts + 1), depth, width),
        *weights.stride(),
        *((0, 0, 0, 0) if b is None else (b.shape[1], *b.stride())),
        *(share, int(scatters), fills, kind, *middle, _precision(), *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def outer(a: Tensor, b: Tensor, ends: Tensor, order: Tensor | None, shares, out: Tensor) -> None:
    experts, height, width = out.shape
    tile = _tile("outer", a, height, width)
    grid = triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns), experts
    rows = len(a if order is None else order)
    _outer[grid](
        *(a, b, ends, order, out, rows, height, width, *shares, _precision(), *tile[:3]),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def combine(
    rows: Tensor, choices: Tensor, scores: Tensor | None, experts: int, out: Tensor
) -> None:
    """For each token, the sum of the rows of its kept choices, times their scores."""
    if out.numel():
        grid = len(out), triton.cdiv(out.shape[1], 1024)
        _combine[grid](rows, choices, scores, out, experts, choices.shape[1], out.shape[1], 1024)


@triton.jit
def _place(order, row, SHARE: tl.constexpr):
    if SHARE != 0:
        row = tl.load(order + row).to(tl.int32) // SHARE
    return row.to(tl.int64)


@triton.jit
def _in_bands(block, down, ACROSS: tl.constexpr):
    first = block // (_BAND * ACROSS) * _BAND
    height, within = tl.minimum(down - first, _BAND), block % (_BAND * ACROSS)
    return first + within % height, within // height


@triton.jit
def _find_group(ends, rows, tile, EXPERTS: tl.constexpr, ROOM: tl.constexpr, BM: tl.constexpr):
    """The tile's group, first row and end. The rows that are left over count as one more group."""
    group = tl.arange(0, ROOM)
    stops = tl.load(ends + group, group < EXPERTS, rows).to(tl.int32)
    starts = tl.load(ends + group - 1, (group > 0) & (group <= EXPERTS), 0).to(tl.int32)
    starts, stops = tl.maximum(starts, 0), tl.minimum(stops, rows)
    counts = tl.where(group <= EXPERTS, tl.cdiv(tl.maximum(stops - starts, 0), BM), 0)
    passed = tl.cumsum(counts, 0)
    own = tl.sum((passed <= tile).to(tl.int32))
    first = tl.sum(tl.where(group == own, starts + (tile - passed + counts) * BM, 0))
    return own, first, tl.sum(tl.where(group == own, stops, 0))


@triton.jit
def _add_product(
    sums,
    rows,
    columns,
    inside,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    BK: tl.constexpr,
):
    k = tl.arange(0, BK)
    left, right = rows[:, None] + k[None, :], columns[None, :] + k[:, None] * STRIDE
    for start in range(0, DEPTH, BK):
        within = (k < DEPTH - start) | (DEPTH % BK == 0)
        a = tl.load(left, within[None, :], 0.0)
        b = tl.load(right, within[:, None] & inside[None, :], 0.0)
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
        left, right = left + BK, right + BK * STRIDE
    return sums


@triton.jit
def _columns(tile, WIDTH: tl.constexpr, BN: tl.constexpr, GATE: tl.constexpr):
    """A tile's columns, and which exist. Of a gate's two halves it takes equal parts."""
    at = tl.arange(0, BN)
    if GATE == "first" or GATE == "second":
        within = tile * (BN // 2) + at % (BN // 2)
        column, inside = within + at // (BN // 2) * (WIDTH // 2), within < WIDTH // 2
    else:
        column = tile * BN + at
        inside = column < WIDTH
    return column, inside | (WIDTH // BN * BN == WIDTH)


@triton.jit
def _split(z, GATE: tl.constexpr):
    BM: tl.constexpr = z.shape[0]
    HALF: tl.constexpr = z.shape[1] // 2
    if GATE == "first" or GATE == "second":
        g, u = tl.split(tl.permute(tl.reshape(z, (BM, 2, HALF)), (0, 2, 1)))
    else:
        g, u = tl.split(tl.reshape(z, (BM, HALF, 2)))
    if GATE == "second" or GATE == "odd":
        g, u = u, g
    return g, u


@triton.jit
def _store_halves(rows, across, live, g, u, HALF: tl.constexpr, GATE: tl.constexpr):
    """The inverse of `_split`, into the rows that these pointers start."""
    BN: tl.constexpr = g.shape[1]
    if GATE == "second" or GATE == "odd":
        g, u = u, g
    if GATE == "first" or GATE == "second":
        column, inside = _columns(across, HALF, BN, None)
        tl.store(rows + column, g, live[:, None] & inside[None, :])
        tl.store(rows + HALF + column, u, live[:, None] & inside[None, :])
    else:
        column, inside = _columns(across, 2 * HALF, 2 * BN, None)
        both = tl.reshape(tl.join(g, u), (g.shape[0], 2 * BN))
        tl.store(rows + column, both, live[:, None] & inside[None, :])


@triton.jit
def _function(g, KIND: tl.constexpr, SHARPNESS: tl.constexpr):
    value, slope = activate(g * SHARPNESS, KIND)
    return value * (1 / SHARPNESS), slope


@triton.jit
def _gated(
    g, u, KIND: tl.constexpr, SHARPNESS: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
):
    """The hidden value, and its derivatives by g and by u."""
    if LIMIT is None:
        value, slope = _function(g, KIND, SHARPNESS)
        by_u = value
    else:
        value, slope = _function(tl.where(g > LIMIT, LIMIT, g), KIND, SHARPNESS)
        slope, by_u = tl.where(g <= LIMIT, slope, 0.0), tl.where(tl.abs(u) <= LIMIT, value, 0.0)
        u = tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u))
    if SHIFT != 0:
        u += SHIFT
    return value * u, slope * u, by_u


@triton.jit
def _dropped(x, factors, order, row, column, wanted, WIDTH: tl.constexpr):
    if factors is not None:
        x *= tl.load(factors + _place(order, row, 1)[:, None] * WIDTH + column, wanted, 0.0)
    return x


@triton.jit(do_not_specialize=["rows", "down"])
def _multiply(
    x,
    weights,
    bias,
    low,
    b,
    ends,
    order,
    out,
    factors,
    z,
    scores,
    hidden,
    dscores,
    rows,
    down,
    EXPERTS: tl.constexpr,
    ROOM: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    W_EXPERT: tl.constexpr,
    W_DEPTH: tl.constexpr,
    W_COLUMN: tl.constexpr,
    RANK: tl.constexpr,
    B_EXPERT: tl.constexpr,
    B_DEPTH: tl.constexpr,
    B_COLUMN: tl.constexpr,
    SHARE: tl.constexpr,
    OUT_SHARE: tl.constexpr,
    FILLS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    KIND: tl.constexpr,
    GATE: tl.constexpr,
    SHARPNESS: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    tile, across = _in_bands(tl.program_id(0), down, ACROSS)
    expert, first, end = _find_group(ends, rows, tile, EXPERTS, ROOM, BM)
    if expert >= EXPERTS + FILLS:
        return
    row = first + tl.arange(0, BM)
    live, row = row < end, tl.minimum(row, end - 1)  # so that loads need no mask
    column, inside = _columns(across, WIDTH, BN, GATE if EPILOGUE == "activate" else None)
    mask, expert = live[:, None] & inside[None, :], expert.to(tl.int64)
    dtype: tl.constexpr = out.dtype.element_ty
    sums = tl.zeros((BM, BN), tl.float32)
    if FILLS and expert == EXPERTS:
        tl.store(out + _place(order, row, OUT_SHARE)[:, None] * WIDTH + column, 0.0, mask)
        return

    left = x + _place(order, row, SHARE) * DEPTH
    right = weights + expert * W_EXPERT + column * W_COLUMN
    sums = _add_product(sums, left, right, inside, DEPTH, W_DEPTH, PRECISION, BK)
    if b is not None:
        left, right = low + row.to(tl.int64) * RANK, b + expert * B_EXPERT + column * B_COLUMN
        sums = _add_product(sums, left, right, inside, RANK, B_DEPTH, PRECISION, 16)
    if bias is not None:
        sums += tl.load(bias + expert * WIDTH + column, inside).to(tl.float32)[None, :]

    at = _place(order, row, OUT_SHARE)[:, None]
    if EPILOGUE == "plain":
        tl.store(out + at * WIDTH + column, sums.to(dtype), mask)
    elif EPILOGUE == "activate":
        if GATE is None:
            value, _ = _function(sums, KIND, SHARPNESS)
            value = _dropped(value, factors, order, row, column, mask, WIDTH)
            if z is not None:
                tl.store(z + at * WIDTH + column, sums.to(dtype), mask)
            tl.store(out + at * WIDTH + column, value.to(dtype), mask)
        else:  # z keeps g and then u, however the weights have them
            HALF: tl.constexpr = WIDTH // 2
            g, u = _split(sums, GATE)
            value, _, _ = _gated(g, u, KIND, SHARPNESS, LIMIT, SHIFT)
            if z is not None:
                _store_halves(z + at * WIDTH, across, live, g.to(dtype), u.to(dtype), HALF, "first")
            half, exists = _columns(across, HALF, BN // 2, None)
            wanted = live[:, None] & exists[None, :]
            value = _dropped(value, factors, order, row, half, wanted, HALF)
            tl.store(out + at * HALF + half, value.to(dtype), wanted)
    else:
        # A score's gradient is dy . (hidden @ down), which is also (dy @ down^T) . hidden. So the
        # second layer's result need not be kept.
        choice = tl.load(order + row)
        score = tl.load(scores + choice).to(tl.float32)[:, None]
        sums = _dropped(sums, factors, order, row, column, mask, WIDTH)
        if GATE is None:
            kept = tl.load(z + at * WIDTH + column, mask, 0.0).to(tl.float32)
            value, slope = _function(kept, KIND, SHARPNESS)
            tl.store(out + at * WIDTH + column, (sums * score * slope).to(dtype), mask)
        else:
            g = tl.load(z + at * (2 * WIDTH) + column, mask, 0.0).to(tl.float32)
            u = tl.load(z + at * (2 * WIDTH) + WIDTH + column, mask, 0.0).to(tl.float32)
            value, by_g, by_u = _gated(g, u, KIND, SHARPNESS, LIMIT, SHIFT)
            dg, du = (sums * score * by_g).to(dtype), (sums * score * by_u).to(dtype)
            _store_halves(out + at * (2 * WIDTH), across, live, dg, du, WIDTH, GATE)
        PARTS: tl.constexpr = (WIDTH + 63) // 64  # see SCORE_PART
        part = across * ((BN + 63) // 64) + tl.arange(0, (BN + 63) // 64)[None, :]
        dot = tl.where(part == across * ((BN + 63) // 64), tl.sum(sums * value, 1)[:, None], 0.0)
        tl.store(dscores + choice[:, None] * PARTS + part, dot, live[:, None] & (part < PARTS))
        if hidden is not None:
            value = _dropped(value, factors, order, row, column, mask, WIDTH)
            tl.store(hidden + at * WIDTH + column, (value * score).to(dtype), mask)


@triton.jit(do_not_specialize=["rows"])
def _outer(
    a,
    b,
    ends,
    order,
    out,
    rows,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    A_SHARE: tl.constexpr,
    B_SHARE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    expert = tl.program_id(1)
    down, across = _in_bands(tl.program_id(0), tl.cdiv(HEIGHT, BM), (WIDTH + BN - 1) // BN)
    m, has_m = _columns(down, HEIGHT, BM, None)
    n, has_n = _columns(across, WIDTH, BN, None)
    first = tl.maximum(tl.load(ends + expert - 1, expert > 0, 0).to(tl.int32), 0)
    end = tl.minimum(tl.load(ends + expert).to(tl.int32), rows)
    sums = tl.zeros((BM, BN), tl.float32)
    for start in range(first, end, BK):
        row = start + tl.arange(0, BK)
        live, row = (row < end)[:, None], tl.minimum(row, end - 1)
        left = tl.load(a + _place(order, row, A_SHARE)[:, None] * HEIGHT + m, live & has_m, 0.0)
        right = tl.load(b + _place(order, row, B_SHARE)[:, None] * WIDTH + n, live & has_n, 0.0)
        sums = tl.dot(tl.trans(left), right, sums, input_precision=PRECISION)
    at = (expert.to(tl.int64) * HEIGHT + m[:, None]) * WIDTH + n
    tl.store(out + at, sums.to(out.dtype.element_ty), has_m[:, None] & has_n)


@triton.jit
def _combine(
    rows,
    choices,
    scores,
    out,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    column, inside = _columns(tl.program_id(1), WIDTH, BN, None)
    total = tl.zeros((BN,), tl.float32)
    for j in tl.static_range(K):
        expert = tl.load(choices + token * K + j)
        kept = (expert >= 0) & (expert < EXPERTS)
        row = tl.load(rows + (token * K + j) * WIDTH + column, inside & kept, 0.0).to(tl.float32)
        if scores is not None:
            row *= tl.load(scores + token * K + j, kept, 0.0).to(tl.float32)
        total += row
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), inside)
