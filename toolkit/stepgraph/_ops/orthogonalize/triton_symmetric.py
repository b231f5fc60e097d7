"""A stack of products that are known to be symmetric, with a polynomial's other terms added.

    result = alpha * left right^T + beta * left + gamma * identity

Only the tiles up to the diagonal are computed, and what lies above it is a copy of what lies below.
That holds within the diagonal's tiles too: the iteration diverges if rounding breaks the symmetry.

Reference: _symmetric in cuda.py.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

_TILE = {
    "SIDE": 128,
    "DEPTH": 64,
    "num_warps": 8,
    "num_stages": 3,
    "maxnreg": 128,
}  # two blocks on an SM


def launch(
    left: Tensor, right: Tensor, result: Tensor, alpha: float, beta: float, gamma: float
) -> None:
    count, size, depth = left.shape
    tiles = (down := triton.cdiv(size, _TILE["SIDE"])) * (down + 1) // 2
    sizes = (size, depth, tiles, *left.stride(), *right.stride())
    _product[(count * tiles,)](left, right, result, alpha, beta, gamma, *sizes, bool(beta), **_TILE)


@triton.jit(do_not_specialize=["tiles"])
def _product(
    left,
    right,
    result,
    alpha,
    beta,
    gamma,
    size,
    depth,
    tiles,
    left_matrix,
    left_row,
    left_step,
    right_matrix,
    right_row,
    right_step,
    ADDS_LEFT: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    down = ((tl.sqrt(8.0 * tile + 2.0) - 1) / 2).to(tl.int32)  # the triangle, row by row
    across = tile - down * (down + 1) // 2
    row, column = down * SIDE + tl.arange(0, SIDE), across * SIDE + tl.arange(0, SIDE)
    step = tl.arange(0, DEPTH)
    left += matrix * left_matrix + row[:, None].to(tl.int64) * left_row
    right += matrix * right_matrix + column[None, :].to(tl.int64) * right_row
    a, b = left + step[None, :] * left_step, right + step[:, None] * right_step
    sums = tl.zeros([SIDE, SIDE], tl.float32)
    for done in range(0, depth, DEPTH):
        of_left = tl.load(a, (row[:, None] < size) & (step[None, :] < depth - done), 0.0)
        of_right = tl.load(b, (column[None, :] < size) & (step[:, None] < depth - done), 0.0)
        sums = tl.dot(of_left, of_right, sums)
        a += DEPTH * left_step
        b += DEPTH * right_step
    inside = (row[:, None] < size) & (column[None, :] < size)
    sums = alpha * sums + tl.where(row[:, None] == column[None, :], gamma, 0.0)
    if ADDS_LEFT:
        sums += beta * tl.load(left + column[None, :] * left_step, inside, 0.0).to(tl.float32)
    values = sums.to(result.dtype.element_ty)
    result += matrix * size * size
    own = result + row[:, None].to(tl.int64) * size + column[None, :]
    if across < down:
        tl.store(own, values, inside)
        mirrored = result + column[:, None].to(tl.int64) * size + row[None, :]
        tl.store(mirrored, tl.trans(values), (column[:, None] < size) & (row[None, :] < size))
    else:
        tl.store(own, tl.where(row[:, None] >= column[None, :], values, tl.trans(values)), inside)
