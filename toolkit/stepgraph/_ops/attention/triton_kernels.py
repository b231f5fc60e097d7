"""The kernels of csrc/attention again, in Triton, for the GPUs that lack Hopper's instructions.

They read the same map of tiles, draw the same dropout, and likewise sum in a fixed order. A program
owns one tile. Helpers take the indices of queries and keys as a row and a column that broadcast, so
that they serve the transposed matrices of the keys' kernel too.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
from __future__ import annotations

import math
import struct
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.kernels import extension

from . import tiles as maps
from .launch import Gradients, Operands

TILE = tl.constexpr(maps.TILE)
LOG2E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# As `enum Code` and `enum Kernel` in csrc/attention/attention_mask.cuh.
WHOLE, SHARED, COMPUTED, STORED = (tl.constexpr(code) for code in range(1, 5))
FORWARD, QUERIES, KEYS = (tl.constexpr(kernel) for kernel in range(3))


class Form(NamedTuple):
    """What a kernel is compiled for."""

    heads: int
    sharing: int
    width: int
    value_width: int
    causal: bool
    alternatives: int
    terms: int
    biased: bool
    capped: bool
    filled: bool
    replaces_product: bool
    replaces_bias: bool
    sunk: bool
    drops: bool


class Mask(NamedTuple):
    """An AttentionMask."""

    turns: Tensor
    visits: Tensor
    shared: Tensor
    stored: Tensor
    ranges: Tensor
    labels: Tensor
    batches: int
    heads: int
    slots: int


class Problem(NamedTuple):
    queries: int
    keys: int
    log_sums: Tensor
    bases: Tensor
    bias: Tensor
    by_batch: int  # the bias's strides
    by_head: int
    by_query: int
    by_key: int
    sinks: Tensor
    tags: Tensor
    scale: float
    cap: float
    fill: float
    keep_scale: float
    threshold: float


@triton.constexpr_function
def _padded(width):
    return max(triton.next_power_of_2(width), 16)


@triton.jit
def _pointers(x, batch, head, tile, count, WIDTH: tl.constexpr):
    """Only the tile's start takes 64 bits, or the addresses would fill the registers."""
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, _padded(WIDTH))[None, :]
    at = x[0] + batch.to(tl.int64) * x[1] + head.to(tl.int64) * x[2]
    at += tile.to(tl.int64) * TILE * x[3]
    return at + (rows * x[3] + columns), (rows < count - tile * TILE) & (columns < WIDTH)


@triton.jit
def _load(x, batch, head, tile, count, WIDTH: tl.constexpr):
    at, inside = _pointers(x, batch, head, tile, count, WIDTH)
    return tl.load(at, inside, 0.0)


@triton.jit
def _store(x, batch, head, tile, count, values, WIDTH: tl.constexpr):
    at, inside = _pointers(x, batch, head, tile, count, WIDTH)
    tl.store(at, values.to(at.dtype.element_ty), inside)


@triton.jit
def _work(mask, p, HEADS: tl.constexpr, KERNEL: tl.constexpr):
    """The program's batch, head, matrix of the mask and tile, and its list of visits."""
    rows, columns = (p.queries + TILE - 1) // TILE, (p.keys + TILE - 1) // TILE
    batch, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    matrix = (batch % mask.batches * mask.heads + head % mask.heads).to(tl.int64)
    turn = mask.turns + ((matrix * 3 + KERNEL) * 2 * (rows + columns) + tl.program_id(1)) * 2
    tile, count = tl.load(turn), tl.load(turn + 1)
    first = (matrix * 3 + KERNEL) * rows * columns + tile * (rows if KERNEL == KEYS else columns)
    return batch, head, matrix, tile, mask.visits + first * 2, count


@triton.jit
def _evaluate(mask, p, matrix, query, key, FORM: tl.constexpr):
    matrices, allowed = mask.batches * mask.heads, query + key < 0
    for alternative in tl.static_range(FORM.alternatives):
        inside = (key < p.keys) & (query >= (key if FORM.causal else 0))
        for term in tl.static_range(alternative * FORM.terms, (alternative + 1) * FORM.terms):
            bounds = mask.ranges + (2 * term * matrices + matrix) * p.queries + query
            labels = mask.labels + (term * matrices + matrix) * p.keys + key
            label = tl.load(labels, key < p.keys, 0)
            inside &= tl.load(bounds, query < p.queries, 0) <= label
            inside &= label <= tl.load(bounds + matrices * p.queries, query < p.queries, 0)
        allowed |= inside
    return allowed


@triton.jit
def _allowed(mask, p, place, TRANSPOSED: tl.constexpr, FORM: tl.constexpr):
    """By way of a word for each row, which takes few registers."""
    _batch, _head, matrix, code, query_tile, key_tile = place
    line = matrix * ((p.queries + TILE - 1) // TILE) + query_tile
    columns, rows = (p.keys + TILE - 1) // TILE, tl.arange(0, TILE)
    words = tl.zeros((TILE,), tl.int64)
    if code >= STORED:
        slot = line * mask.slots + tl.where(mask.slots >= columns, key_tile, code - STORED)
        words = tl.load(mask.stored + (2 * slot + (1 if TRANSPOSED else 0)) * TILE + rows)
    elif code == SHARED:
        words += tl.load(mask.shared + line * columns + key_tile)
        if TRANSPOSED:
            words = -(words >> rows & 1)
    else:
        for column in range(TILE):
            query = query_tile * TILE + (column if TRANSPOSED else rows)
            key = key_tile * TILE + (rows if TRANSPOSED else column)
            words |= _evaluate(mask, p, matrix, query, key, FORM).to(tl.int64) << column
    return (words[:, None] >> rows[None, :] & 1) != 0


@triton.jit
def _scores(x, mask, p, place, query, key, FORM: tl.constexpr):
    """Also what their gradient is multiplied by, for the product's and for the bias's."""
    x *= p.scale
    slope, reach = tl.full(x.shape, 1, tl.float32), tl.full(x.shape, 1, tl.float32)
    if FORM.capped:
        bounded = 2 * tl.sigmoid(x * (2 / p.cap)) - 1
        x, slope = bounded * p.cap, 1 - bounded * bounded
    added = tl.zeros(x.shape, tl.float32)
    if FORM.biased:
        at = p.bias + place[0].to(tl.int64) * p.by_batch
        at += place[1].to(tl.int64) * p.by_head
        at += query.to(tl.int64) * p.by_query + key.to(tl.int64) * p.by_key
        added = tl.load(at, (query < p.queries) & (key < p.keys), 0).to(tl.float32)
    if place[3] != WHOLE:
        allowed = _allowed(mask, p, place, query.shape[0] == 1, FORM)
        if not FORM.filled:
            x = tl.where(allowed, x, -float("inf"))
        else:
            if FORM.replaces_product:
                x, slope = tl.where(allowed, x, 0), tl.where(allowed, slope, 0)
            if FORM.biased and FORM.replaces_bias:
                added, reach = tl.where(allowed, added, 0), tl.where(allowed, reach, 0)
            x = tl.where(key < p.keys, tl.where(allowed, x, x + p.fill), -float("inf"))
    if FORM.biased:
        x += added
    return x, slope, reach


@triton.jit
def _draw_tags(tags, seed):
    """As csrc/attention/attention_dropout.cuh: `[head][tile][of queries, of keys][position]`."""
    head, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    side, within = tl.arange(0, 2 * TILE) // TILE, tl.arange(0, 2 * TILE) % TILE
    position = tile * TILE + within - (within & 8) * side
    x = (tl.load(seed) + (head << 32) + 2 * position + side).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB >> 32
    tl.store(tags + (head * tl.num_programs(1) + tile) * 2 * TILE + tl.arange(0, 2 * TILE), x)


@triton.jit
def _dropped(x, p, index, query, key, FORM: tl.constexpr):
    """`index` counts the heads of all batches."""
    if FORM.drops:
        tiles = (tl.maximum(p.queries, p.keys) + TILE - 1) // TILE
        tags = p.tags + index.to(tl.int64) * tiles * 2 * TILE
        a = tl.load(tags + query + query // TILE * TILE)
        b = tl.load(tags + key + key // TILE * TILE + TILE)
        a, b = tl.broadcast(a, b)
        bits = (a * b ^ tl.umulhi(a, b)) >> (2 * (key & 8)).to(tl.uint32)
        x = tl.where(bits.to(tl.uint16).to(tl.float16, bitcast=True) < p.threshold, 0, x)
    return x


@triton.jit
def _lines(p, index, query):
    """Where the statistics of these queries lie."""
    return index.to(tl.int64) * ((p.queries + TILE - 1) // TILE * TILE) + query


@triton.jit
def _forward(q, k, v, out, mask, p, FORM: tl.constexpr):
    batch, head, matrix, tile, visits, count = _work(mask, p, FORM.heads, FORWARD)
    index, query = tl.program_id(0), tile * TILE + tl.arange(0, TILE)
    own = _load(q, batch, head, tile, p.queries, FORM.width)
    base, total = tl.full((TILE,), LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
    if FORM.sunk:
        base = tl.maximum(base, tl.load(p.sinks + head))
        total = tl.exp(tl.load(p.sinks + head) - base)
    result = tl.zeros((TILE, _padded(FORM.value_width)), tl.float32)
    for step in range(count):
        other, code = tl.load(visits + 2 * step), tl.load(visits + 2 * step + 1)
        key = other * TILE + tl.arange(0, TILE)
        x = tl.dot(own, _load(k, batch, head // FORM.sharing, other, p.keys, FORM.width).T)
        values = _load(v, batch, head // FORM.sharing, other, p.keys, FORM.value_width)
        place = batch, head, matrix, code, tile, other
        x = _scores(x, mask, p, place, query[:, None], key[None, :], FORM)[0]
        raised = tl.maximum(base, tl.max(x, 1))
        factor, x = tl.exp2((base - raised) * LOG2E), tl.exp2((x - raised[:, None]) * LOG2E)
        base, total = raised, total * factor + tl.sum(x, 1)
        x = _dropped(x, p, index, query[:, None], key[None, :], FORM)
        result = tl.dot(x.to(own.dtype), values, result * factor[:, None])
    lines = _lines(p, index, query)
    tl.store(p.log_sums + lines, tl.where(total == 0, float("inf"), tl.log2(total)))
    tl.store(p.bases + lines, base)
    result *= tl.where(total == 0, 0, p.keep_scale / total)[:, None]
    _store(out, batch, head, tile, p.queries, result, FORM.value_width)


@triton.jit
def _queries(q, k, v, out, d_out, dq, d_bias, offsets, mask, p, FORM: tl.constexpr):
    batch, head, matrix, tile, visits, count = _work(mask, p, FORM.heads, QUERIES)
    index, query = tl.program_id(0), tile * TILE + tl.arange(0, TILE)
    own = _load(q, batch, head, tile, p.queries, FORM.width)
    given = _load(d_out, batch, head, tile, p.queries, FORM.value_width)
    results = _load(out, batch, head, tile, p.queries, FORM.value_width)
    offset = tl.sum(given.to(tl.float32) * results.to(tl.float32), 1) / p.keep_scale
    lines = _lines(p, index, query)
    tl.store(offsets + lines, offset)
    log_sum, base = tl.load(p.log_sums + lines), tl.load(p.bases + lines)
    result = tl.zeros(own.shape, tl.float32)
    for step in range(count):
        other, code = tl.load(visits + 2 * step), tl.load(visits + 2 * step + 1)
        key = other * TILE + tl.arange(0, TILE)
        others = _load(k, batch, head // FORM.sharing, other, p.keys, FORM.width)
        values = _load(v, batch, head // FORM.sharing, other, p.keys, FORM.value_width)
        x, dx = tl.dot(own, others.T), tl.dot(given, values.T)
        place = batch, head, matrix, code, tile, other
        x, slope, reach = _scores(x, mask, p, place, query[:, None], key[None, :], FORM)
        dx = _dropped(dx, p, index, query[:, None], key[None, :], FORM) - offset[:, None]
        dx *= tl.exp2((x - base[:, None]) * LOG2E - log_sum[:, None])
        if d_bias is not None:
            at = d_bias + (index.to(tl.int64) * p.queries + query[:, None]) * p.keys + key[None, :]
            inside = (query[:, None] < p.queries) & (key[None, :] < p.keys)
            tl.store(at, (dx * reach).to(own.dtype), inside)
        result = tl.dot((dx * slope).to(own.dtype), others, result)
    _store(dq, batch, head, tile, p.queries, result * (p.scale * p.keep_scale), FORM.width)


@triton.jit
def _keys(q, k, v, d_out, dk, dv, offsets, mask, p, FORM: tl.constexpr, SPLITS: tl.constexpr):
    MEMBERS: tl.constexpr = FORM.sharing // SPLITS
    batch, part, matrix, tile, visits, count = _work(mask, p, FORM.heads // MEMBERS, KEYS)
    key = tile * TILE + tl.arange(0, TILE)
    own = _load(k, batch, part // SPLITS, tile, p.keys, FORM.width)
    values = _load(v, batch, part // SPLITS, tile, p.keys, FORM.value_width)
    of_keys, of_values = tl.zeros(own.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for step in range(count * MEMBERS):
        visit, head = visits + 2 * (step // MEMBERS), part * MEMBERS + step % MEMBERS
        other, code, index = tl.load(visit), tl.load(visit + 1), batch * FORM.heads + head
        query = other * TILE + tl.arange(0, TILE)
        others = _load(q, batch, head, other, p.queries, FORM.width)
        given = _load(d_out, batch, head, other, p.queries, FORM.value_width)
        lines = _lines(p, index, query)
        log_sum, base = tl.load(p.log_sums + lines), tl.load(p.bases + lines)
        x = tl.dot(own, others.T)
        place = batch, head, matrix, code, other, tile
        x, slope, _reach = _scores(x, mask, p, place, query[None, :], key[:, None], FORM)
        x = tl.exp2((x - base[None, :]) * LOG2E - log_sum[None, :])
        kept = _dropped(x, p, index, query[None, :], key[:, None], FORM)
        of_values = tl.dot(kept.to(own.dtype), given, of_values)
        dx = (kept * tl.dot(values, given.T) - x * tl.load(offsets + lines)[None, :]) * slope
        of_keys = tl.dot(dx.to(own.dtype), others, of_keys)
    _store(dk, batch, part, tile, p.keys, of_keys * (p.scale * p.keep_scale), FORM.width)
    _store(dv, batch, part, tile, p.keys, of_values * p.keep_scale, FORM.value_width)


def forward(given: Operands) -> None:
    grid = given.query.shape[:2].numel(), maps.tile_count(given.query.shape[2])
    _forward[grid](*map(_strided, given[:4]), **_common(given), **_launch(given, FORWARD))


def backward(given: Operands, gradients: Gradients) -> Tensor | None:
    q, k, v, out, dq, dk, dv, d_out = map(_strided, (*given[:4], *gradients[:4]))
    (batches, heads, queries, _), keys = given.query.shape, given.key.shape[2]
    of_bias = given.out.new_zeros(batches, heads, queries, keys) if gradients.of_bias else None
    offsets, common = torch.empty_like(given.statistics[0]), _common(given)
    grid = batches * heads, maps.tile_count(queries)
    _queries[grid](q, k, v, out, d_out, dq, of_bias, offsets, **common, **_launch(given, QUERIES))
    grid = batches * gradients.key.shape[1], maps.tile_count(keys)
    common |= _launch(given, KEYS)
    _keys[grid](q, k, v, d_out, dk, dv, offsets, SPLITS=gradients.splits, **common)
    return of_bias


def _launch(given: Operands, kernel: tl.constexpr) -> dict:
    widest = _padded(max(given.query.shape[3], given.value.shape[3]))
    # Each stage holds two tiles, and 36 KiB are left for a bias and for changes of layout.
    room = torch.cuda.get_device_properties().shared_memory_per_block_optin - (36 << 10)
    fitting = (room // (2 * maps.TILE * widest) - (1 if kernel == FORWARD else 2)) // 2
    # More stages leave no room for a second program. These were the fastest on an H200.
    best = 3 if widest <= 64 else 1 if widest > 128 and kernel == KEYS else 2
    return {"num_warps": 8 if widest > 128 else 4, "num_stages": max(1, min(best, fitting))}


def _strided(x: Tensor) -> tuple:
    return x, *x.stride()[:3]


def _common(given: Operands) -> dict:
    settings, tiles, bias, dense = given.settings, given.tiles, given.bias, not given.terms
    batches, heads, queries, width = given.query.shape
    _, key_heads, keys, value_width = given.value.shape
    arrays, unread = maps.arrays_of(tiles, queries, keys, dense), given.statistics
    mask = Mask(
        *(arrays[name].view(torch.int32) for name in ("turns", "visits")),
        *(arrays["shared"], arrays["stored"], *(given.terms or (unread, unread))),
        *(*tiles.shape[:2], maps.slot_count(keys, dense)),
    )
    tags, bias = None, None if bias is None else bias.contiguous()
    if given.seed is not None:
        grid = batches * heads, maps.tile_count(max(queries, keys))
        tags = tiles.new_empty((*grid, 2, maps.TILE), dtype=torch.uint32)
        _draw_tags[grid](tags, given.seed)
    bits = extension().attention_dropout_threshold(settings.dropped) & 0xFFFF
    problem = Problem(
        *(queries, keys, *given.statistics),
        unread if bias is None else bias,
        *((0,) * 4 if bias is None else bias.expand(batches, heads, queries, keys).stride()),
        *(unread if x is None else x for x in (given.sinks, tags)),
        *map(float, (settings.scale, settings.softcap or 1, settings.fill or 0)),
        *(settings.keep_scale, *struct.unpack("<e", bits.to_bytes(2, "little"))),
    )
    fields = (
        *(heads, heads // key_heads, width, value_width, settings.is_causal),
        *((0, 0) if dense else mask.labels.shape[:2]),
        *(x is not None for x in (bias, settings.softcap, settings.fill)),
        *(settings.replaces("product"), settings.replaces("bias")),
        *(given.sinks is not None, settings.dropped > 0),
    )
    return {"mask": mask, "p": problem, "FORM": Form(*map(tl.constexpr, fields))}
