"""The two products of an adapter's backward that read its layer's cotangent, in one pass over it.

    of_low = cotangent b        of_b = cotangent^T low

Both are bound by that read. They sum along different sides of it, so a block takes a strip of
columns and a share of the rows, and a second kernel adds up the blocks' parts in a fixed order.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.kernels import blocks_to_fill

_DOWN, _ACROSS, _SUMMED = 64, 256, 256


def launch(cotangent: Tensor, low: Tensor, b: Tensor, of_low: Tensor, of_b: Tensor) -> None:
    (rows, width), rank = cotangent.shape, b.shape[1]
    strips = triton.cdiv(width, _ACROSS)
    shares = min(max(blocks_to_fill(b.device, 1) // strips, 1), triton.cdiv(rows, _DOWN))
    by_strip = of_low.new_empty(strips, rows, rank)
    by_share = of_b.new_empty(shares, width, rank, dtype=torch.float32)
    sizes = width, rank, max(triton.next_power_of_2(rank), 16), _DOWN, _ACROSS
    _parts[strips, shares](cotangent, low, b, by_strip, by_share, rows, *sizes, num_stages=3)
    blocks = sum(triton.cdiv(x.numel(), _SUMMED) for x in (of_low, of_b))
    counts = of_low.numel(), of_b.numel(), strips, shares
    _totals[blocks,](by_strip, by_share, of_low, of_b, *counts, _SUMMED, num_warps=1)


@triton.jit(do_not_specialize=["rows"])
def _parts(
    cotangent,
    low,
    b,
    by_strip,
    by_share,
    rows,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
):
    strip, share = tl.program_id(0), tl.program_id(1)
    column, k = strip * ACROSS + tl.arange(0, ACROSS), tl.arange(0, PADDED)[None, :]
    in_b, b_inside = column[:, None] * RANK + k, (column[:, None] < WIDTH) & (k < RANK)
    own_b, sums = tl.load(b + in_b, b_inside, 0.0), tl.zeros([ACROSS, PADDED], tl.float32)
    by_strip += strip.to(tl.int64) * rows * RANK
    for first in range(share * DOWN, rows, tl.num_programs(1) * DOWN):
        row = (first + tl.arange(0, DOWN)).to(tl.int64)[:, None]
        inside, in_low = (row < rows) & (column[None, :] < WIDTH), (row < rows) & (k < RANK)
        tile = tl.load(cotangent + row * WIDTH + column[None, :], inside, 0.0)
        sums = tl.dot(tl.trans(tile), tl.load(low + row * RANK + k, in_low, 0.0), sums)
        tl.store(by_strip + row * RANK + k, tl.dot(tile, own_b), in_low)
    tl.store(by_share + share.to(tl.int64) * WIDTH * RANK + in_b, sums, b_inside)


@triton.jit
def _total(parts, target, block, size, count, BLOCK: tl.constexpr):
    at = block * BLOCK + tl.arange(0, BLOCK)
    inside, total = at < size, tl.zeros([4, BLOCK], tl.float32)
    for first in range(0, count, 4):
        part = (first + tl.arange(0, 4)).to(tl.int64)[:, None]
        total += tl.load(parts + part * size + at[None, :], inside[None, :] & (part < count), 0.0)
    tl.store(target + at, tl.sum(total, 0), inside)


@triton.jit(do_not_specialize=["strips", "shares"])
def _totals(
    by_strip, by_share, of_low, of_b, low_size, b_size, strips, shares, BLOCK: tl.constexpr
):
    block, first_of_b = tl.program_id(0), tl.cdiv(low_size, BLOCK)
    if block < first_of_b:
        _total(by_strip, of_low, block, low_size, strips, BLOCK)
    else:
        _total(by_share, of_b, block - first_of_b, b_size, shares, BLOCK)
