"""The kernels of csrc/attention again, in Triton, for the GPUs that lack Hopper's instructions.

They read the same map of tiles, draw the same dropout, and likewise sum in a fixed order. A program
owns a block of one or two tiles. Helpers take the indices of queries and keys as a row and a column
that broadcast, so that they serve the transposed matrices of the keys' kernel too.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
from __future__ import annotations

import math
import struct
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.kernels import extension

from . import tiles as maps
from .launch import Gradients, Operands, triton_plans

TILE = tl.constexpr(maps.TILE)
LOG2E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# As `enum Code` and `enum Kernel` in csrc/attention/attention_mask.cuh.
WHOLE, SHARED, COMPUTED, STORED = (tl.constexpr(code) for code in range(1, 5))
FORWARD, QUERIES, KEYS = (tl.constexpr(kernel) for kernel in range(3))


class Form(NamedTuple):
    """What a kernel is compiled for."""

    width: int
    value_width: int
    ragged: bool  # whether a last tile is not full
    changed: bool
    biased: bool
    capped: bool
    filled: bool
    replaces_product: bool
    replaces_bias: bool
    sunk: bool
    drops: bool


class Counts(NamedTuple):
    """Passed as floats, or Triton would compile anew for each that is 1 or divides by 16."""

    heads: int
    sharing: int
    members: int  # the heads of queries for each of dk and dv
    mask_batches: int
    mask_heads: int
    slots: int
    alternatives: int
    terms: int
    causal: int


class Mask(NamedTuple):
    """The arrays of an AttentionMask."""

    turns: Tensor
    visits: Tensor
    shared: Tensor
    stored: Tensor
    ranges: Tensor
    labels: Tensor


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
def _pointers(x, batch, head, block, count, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """Only the block's start takes 64 bits, or the addresses would fill the registers."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, _padded(WIDTH))[None, :]
    at = x[0] + batch.to(tl.int64) * x[1] + head.to(tl.int64) * x[2]
    at += block.to(tl.int64) * ROWS * x[3]
    return at + (rows * x[3] + columns), (rows < count - block * ROWS) & (columns < WIDTH)


@triton.jit
def _load(x, batch, head, block, count, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    at, inside = _pointers(x, batch, head, block, count, WIDTH, ROWS)
    return tl.load(at, inside, 0.0)


@triton.jit
def _stream(x, batch, head, tile, count, WIDTH: tl.constexpr, RAGGED: tl.constexpr):
    at, inside = _pointers(x, batch, head, tile, count, WIDTH, TILE)
    return tl.load(at, inside, 0.0) if RAGGED or _padded(WIDTH) != WIDTH else tl.load(at)


@triton.jit
def _store(x, batch, head, block, count, values, WIDTH: tl.constexpr):
    at, inside = _pointers(x, batch, head, block, count, WIDTH, values.shape[0])
    tl.store(at, values.to(at.dtype.element_ty), inside)


@triton.jit
def _work(mask, p, counts, KERNEL: tl.constexpr):
    """The counts, the program's batch, head, matrix of the mask and block, and its visits."""
    n = Counts(*[count.to(tl.int32) for count in counts])
    rows, columns = (p.queries + TILE - 1) // TILE, (p.keys + TILE - 1) // TILE
    heads = n.heads // n.members if KERNEL == KEYS else n.heads
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    matrix = (batch % n.mask_batches * n.mask_heads + head % n.mask_heads).to(tl.int64)
    turn = mask.turns + ((matrix * 3 + KERNEL) * 2 * (rows + columns) + tl.program_id(1)) * 2
    block, count = tl.load(turn), tl.load(turn + 1)
    first = (matrix * 3 + KERNEL) * rows * columns + block * (rows if KERNEL == KEYS else columns)
    return n, batch, head, matrix, block, mask.visits + first, count


@triton.jit
def _visit(visits, index, count):
    """The other side's tile, and the codes of the block's. Loops ask a step ahead, or Triton would
    spend half of its stages on this load."""
    both = tl.load(visits + index, index < count, 0)
    return both.to(tl.int32) & 0xFFFF, (both >> 32).to(tl.int32) & 0xFFFF


@triton.jit
def _evaluate(mask, p, n, matrix, query, key):
    matrices, allowed = n.mask_batches * n.mask_heads, query + key < 0
    for alternative in range(n.alternatives):
        inside = (key < p.keys) & (query >= key * n.causal)
        for term in range(alternative * n.terms, (alternative + 1) * n.terms):
            bounds = mask.ranges + (2 * term * matrices + matrix) * p.queries + query
            labels = mask.labels + (term * matrices + matrix) * p.keys + key
            label = tl.load(labels, key < p.keys, 0)
            inside &= tl.load(bounds, query < p.queries, 0) <= label
            inside &= label <= tl.load(bounds + matrices * p.queries, query < p.queries, 0)
        allowed |= inside
    return allowed


@triton.jit
def _allowed(mask, p, place, TRANSPOSED: tl.constexpr, ROWS: tl.constexpr):
    """By way of a word for each row, which takes few registers."""
    n, _batch, _head, matrix, block, other, codes = place
    own, columns = block * ROWS + tl.arange(0, ROWS), (p.keys + TILE - 1) // TILE
    code = codes >> own % ROWS // TILE * 8 & 0xFF
    key_tile = own // TILE if TRANSPOSED else other
    line = matrix * ((p.queries + TILE - 1) // TILE) + (other if TRANSPOSED else own // TILE)
    words = tl.load(mask.shared + line * columns + key_tile, (code == WHOLE) | (code == SHARED), 0)
    if TRANSPOSED:
        words = -(words >> own % TILE & 1)
    slot = line * n.slots + tl.where(n.slots >= columns, key_tile, code - STORED)
    stored = mask.stored + (2 * slot + (1 if TRANSPOSED else 0)) * TILE + own % TILE
    words |= tl.load(stored, code >= STORED, 0)
    if (codes & 0xFF == COMPUTED) | (codes >> 8 == COMPUTED):
        for column in range(TILE):
            query = other * TILE + column if TRANSPOSED else own
            key = own if TRANSPOSED else other * TILE + column
            words |= _evaluate(mask, p, n, matrix, query, key).to(tl.int64) << column
    low, high = words.to(tl.int32)[:, None], (words >> 32).to(tl.int32)[:, None]
    bits = tl.arange(0, TILE)[None, :]
    return (tl.where(bits < 32, low, high) >> bits % 32 & 1) != 0


@triton.jit
def _scores(x, mask, p, place, query, key, FORM: tl.constexpr):
    """Also what their gradient is multiplied by, for the product's and for the bias's.

    As in csrc/attention/attention_scores.cuh, the scale of plain scores joins the exponent later.
    """
    if FORM.changed:
        x *= p.scale
    slope, reach = tl.full(x.shape, 1, tl.float32), tl.full(x.shape, 1, tl.float32)
    if FORM.capped:
        bounded = 2 * tl.sigmoid(x * (2 / p.cap)) - 1
        x, slope = bounded * p.cap, 1 - bounded * bounded
    added = tl.zeros(x.shape, tl.float32)
    if FORM.biased:
        at = p.bias + place[1].to(tl.int64) * p.by_batch
        at += place[2].to(tl.int64) * p.by_head
        at += query.to(tl.int64) * p.by_query + key.to(tl.int64) * p.by_key
        added = tl.load(at, (query < p.queries) & (key < p.keys), 0).to(tl.float32)
    if place[6] != (WHOLE if x.shape[0] == TILE else WHOLE * 0x101):
        allowed = _allowed(mask, p, place, query.shape[0] == 1, x.shape[0])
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
def _whole(positions):
    return (positions + TILE - 1) // TILE * TILE


@triton.jit
def _lines(p, index, query):
    """Where the statistics of these queries lie."""
    return index.to(tl.int64) * _whole(p.queries) + query


@triton.jit
def _statistics(p, lines, FORM: tl.constexpr):
    log_sum = tl.load(p.log_sums + lines)
    return log_sum, tl.load(p.bases + lines) if FORM.changed else log_sum


@triton.jit
def _weights(x, p, log_sum, base, FORM: tl.constexpr):
    return tl.exp2(((x - base) * LOG2E if FORM.changed else x * (p.scale * LOG2E)) - log_sum)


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
        tiles = (tl.maximum(p.queries, p.keys) + 2 * TILE - 1) // (2 * TILE) * 2
        tags = p.tags + index.to(tl.int64) * tiles * 2 * TILE
        a = tl.load(tags + query + query // TILE * TILE)
        b = tl.load(tags + key + key // TILE * TILE + TILE)
        a, b = tl.broadcast(a, b)
        bits = (a * b ^ tl.umulhi(a, b)) >> (2 * (key & 8)).to(tl.uint32)
        x = tl.where(bits.to(tl.uint16).to(tl.float16, bitcast=True) < p.threshold, 0, x)
    return x


@triton.jit
def _forward(q, k, v, out, mask, p, counts, FORM: tl.constexpr, ROWS: tl.constexpr):
    n, batch, head, matrix, block, visits, count = _work(mask, p, counts, FORWARD)
    index, query, key_head = tl.program_id(0), block * ROWS + tl.arange(0, ROWS), head // n.sharing
    own = _load(q, batch, head, block, p.queries, FORM.width, ROWS)
    before, after = (1.0, LOG2E) if FORM.changed else (p.scale * LOG2E, 1.0)
    base, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    if FORM.sunk:
        base = tl.maximum(base, tl.load(p.sinks + head))
        total = tl.exp(tl.load(p.sinks + head) - base)
    result = tl.zeros((ROWS, _padded(FORM.value_width)), tl.float32)
    coming = _visit(visits, 0, count)
    for step in range(count):
        other, codes = coming
        coming = _visit(visits, step + 1, count)
        key = other * TILE + tl.arange(0, TILE)
        x = tl.dot(own, _stream(k, batch, key_head, other, p.keys, FORM.width, FORM.ragged).T)
        values = _stream(v, batch, key_head, other, p.keys, FORM.value_width, FORM.ragged)
        place = n, batch, head, matrix, block, other, codes
        x = _scores(x, mask, p, place, query[:, None], key[None, :], FORM)[0]
        raised = tl.maximum(base, tl.max(x, 1) * before)
        factor = tl.exp2((base - raised) * after)
        x = tl.exp2((x * before - raised[:, None]) * after)
        base, total = raised, total * factor + tl.sum(x, 1)
        x = _dropped(x, p, index, query[:, None], key[None, :], FORM)
        result = tl.dot(x.to(own.dtype), values, result * factor[:, None])
    lines, present = _lines(p, index, query), query < _whole(p.queries)
    log_sum = tl.log2(total) if FORM.changed else tl.log2(total) + base
    tl.store(p.log_sums + lines, tl.where(total == 0, float("inf"), log_sum), present)
    tl.store(p.bases + lines, base, present)
    result *= tl.where(total == 0, 0, p.keep_scale / total)[:, None]
    _store(out, batch, head, block, p.queries, result, FORM.value_width)


@triton.jit
def _queries(
    q, k, v, out, d_out, dq, d_bias, offsets, mask, p, counts,
    FORM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    n, batch, head, matrix, block, visits, count = _work(mask, p, counts, QUERIES)
    index, query, key_head = tl.program_id(0), block * ROWS + tl.arange(0, ROWS), head // n.sharing
    own = _load(q, batch, head, block, p.queries, FORM.width, ROWS)
    given = _load(d_out, batch, head, block, p.queries, FORM.value_width, ROWS)
    results = _load(out, batch, head, block, p.queries, FORM.value_width, ROWS)
    offset = tl.sum(given.to(tl.float32) * results.to(tl.float32), 1) / p.keep_scale
    lines = _lines(p, index, query)
    tl.store(offsets + lines, offset, query < _whole(p.queries))
    log_sum, base = _statistics(p, _lines(p, index, tl.minimum(query, p.queries - 1)), FORM)
    result = tl.zeros(own.shape, tl.float32)
    coming = _visit(visits, 0, count)
    for step in range(count):
        other, codes = coming
        coming = _visit(visits, step + 1, count)
        key = other * TILE + tl.arange(0, TILE)
        others = _stream(k, batch, key_head, other, p.keys, FORM.width, FORM.ragged)
        values = _stream(v, batch, key_head, other, p.keys, FORM.value_width, FORM.ragged)
        x, dx = tl.dot(own, others.T), tl.dot(given, values.T)
        place = n, batch, head, matrix, block, other, codes
        x, slope, reach = _scores(x, mask, p, place, query[:, None], key[None, :], FORM)
        dx = _dropped(dx, p, index, query[:, None], key[None, :], FORM) - offset[:, None]
        dx *= _weights(x, p, log_sum[:, None], base[:, None], FORM)
        if d_bias is not None:
            at = d_bias + (index.to(tl.int64) * p.queries + query[:, None]) * p.keys + key[None, :]
            inside = (query[:, None] < p.queries) & (key[None, :] < p.keys)
            tl.store(at, (dx * reach).to(own.dtype), inside)
        result = tl.dot((dx * slope).to(own.dtype), others, result)
    _store(dq, batch, head, block, p.queries, result * (p.scale * p.keep_scale), FORM.width)


@triton.jit
def _keys(q, k, v, d_out, dk, dv, offsets, mask, p, counts, FORM: tl.constexpr, ROWS: tl.constexpr):
    # Starting both products at once is faster, where the registers suffice.
    EARLY: tl.constexpr = not (FORM.changed or FORM.drops or FORM.width + FORM.value_width > 256)
    n, batch, part, matrix, block, visits, count = _work(mask, p, counts, KEYS)
    key, key_head = block * ROWS + tl.arange(0, ROWS), part * n.members // n.sharing
    own = _load(k, batch, key_head, block, p.keys, FORM.width, ROWS)
    values = _load(v, batch, key_head, block, p.keys, FORM.value_width, ROWS)
    of_keys, of_values = tl.zeros(own.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for head in range(part * n.members, (part + 1) * n.members):
        index = batch * n.heads + head
        coming = _visit(visits, 0, count)
        for step in range(count):
            other, codes = coming
            coming = _visit(visits, step + 1, count)
            query = other * TILE + tl.arange(0, TILE)
            others = _stream(q, batch, head, other, p.queries, FORM.width, FORM.ragged)
            given = _stream(d_out, batch, head, other, p.queries, FORM.value_width, FORM.ragged)
            lines = _lines(p, index, query)
            log_sum, base = _statistics(p, lines, FORM)
            x = tl.dot(own, others.T)
            if EARLY:
                dx = tl.dot(values, given.T)
            place = n, batch, head, matrix, block, other, codes
            x, slope, _reach = _scores(x, mask, p, place, query[None, :], key[:, None], FORM)
            x = _weights(x, p, log_sum[None, :], base[None, :], FORM)
            kept = _dropped(x, p, index, query[None, :], key[:, None], FORM)
            if not EARLY:
                of_values = tl.dot(kept.to(own.dtype), given, of_values)
                dx = tl.dot(values, given.T)
            offset = tl.load(offsets + lines)[None, :]
            dx = kept * dx - x * offset if FORM.drops else x * (dx - offset)
            if EARLY:
                of_values = tl.dot(kept.to(own.dtype), given, of_values)
            of_keys = tl.dot((dx * slope).to(own.dtype), others, of_keys)
    _store(dk, batch, part, block, p.keys, of_keys * (p.scale * p.keep_scale), FORM.width)
    _store(dv, batch, part, block, p.keys, of_values * p.keep_scale, FORM.value_width)


def forward(given: Operands) -> None:
    q, k, v = map(_streamed, given[:3])
    _launch(_forward, FORWARD, given.query, q, k, v, _strided(given.out), **_common(given))


def backward(given: Operands, gradients: Gradients) -> Tensor | None:
    q, k, v, d_out = map(_streamed, (*given[:3], gradients.out))
    out, dq, dk, dv = map(_strided, (given.out, *gradients[:3]))
    scores = *given.query.shape[:3], given.key.shape[2]
    of_bias = given.out.new_zeros(scores) if gradients.of_bias else None
    offsets, common = torch.empty_like(given.statistics[0]), _common(given, gradients.splits)
    _launch(_queries, QUERIES, given.query, q, k, v, out, d_out, dq, of_bias, offsets, **common)
    _launch(_keys, KEYS, gradients.key, q, k, v, d_out, dk, dv, offsets, **common)
    return of_bias


def _launch(kernel, which: tl.constexpr, owned: Tensor, *arguments: Any, **common: Any) -> None:
    form = common["FORM"]
    plan = triton_plans(max(form.width.value, form.value_width.value), form.changed.value)[which]
    rows = plan.tiles * maps.TILE
    grid = owned.shape[:2].numel(), triton.cdiv(owned.shape[2], rows)
    kernel[grid](*arguments, **common, ROWS=rows, num_warps=plan.warps, num_stages=plan.stages)


def _strided(x: Tensor) -> tuple:
    return x, *x.stride()[:3]


def _streamed(x: Tensor) -> tuple:
    """With the rows' distance known, one address serves all of a thread's loads."""
    return x, *x.stride()[:2], tl.constexpr(x.stride(2))


def _common(given: Operands, splits: int = 1) -> dict:
    settings, tiles, bias, dense = given.settings, given.tiles, given.bias, not given.terms
    batches, heads, queries, width = given.query.shape
    _, key_heads, keys, value_width = given.value.shape
    arrays, unread = maps.arrays_of(tiles, queries, keys, dense), given.statistics
    mask = Mask(
        *(arrays["turns"].view(torch.int32), arrays["visits"]),
        *(arrays["shared"], arrays["stored"], *(given.terms or (tiles, tiles))),
    )
    counts = Counts(
        *(heads, heads // key_heads, heads // key_heads // splits),
        *(*tiles.shape[:2], maps.slot_count(keys, dense)),
        *((0, 0) if dense else mask.labels.shape[:2]),
        settings.is_causal,
    )
    tags, bias = None, None if bias is None else bias.contiguous()
    if given.seed is not None:
        grid = batches * heads, triton.cdiv(max(queries, keys), 2 * maps.TILE) * 2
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
        *(width, value_width, bool(queries % maps.TILE or keys % maps.TILE), settings.changed),
        *(x is not None for x in (bias, settings.softcap, settings.fill)),
        *(settings.replaces("product"), settings.replaces("bias")),
        *(given.sinks is not None, settings.dropped > 0),
    )
    form = Form(*map(tl.constexpr, fields))
    return {"mask": mask, "p": problem, "counts": tuple(map(float, counts)), "FORM": form}
