"""The gate of a gated MLP, forward or backward, in one pass. z has the halves g and u.

    hidden = activation(g) * u      dg = dh * activation'(g) * u      du = dh * activation(g)

The backward writes `hidden` again, so that only z is kept between the two.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from stepgraph._ops.triton_common import activate, present

_BLOCK = 1024


def launch(
    z: Tensor, dh: Tensor | None, dz: Tensor, hidden: Tensor, activation: str, gate: int
) -> None:
    if z.numel():
        half = z.shape[1] // 2
        grid = len(z), triton.cdiv(half, _BLOCK)
        _gate[grid](z, dh, present(dz), present(hidden), half, activation, gate, _BLOCK)


@triton.jit
def _gate(
    z,
    dh,
    dz,
    hidden,
    HALF: tl.constexpr,
    KIND: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < HALF
    at_g, at_u = (2 * row + GATE) * HALF + column, (2 * row + 1 - GATE) * HALF + column
    g, u = tl.load(z + at_g, inside).to(tl.float32), tl.load(z + at_u, inside).to(tl.float32)
    value, slope = activate(g, KIND)
    if dh is not None:
        cotangent = tl.load(dh + row * HALF + column, inside).to(tl.float32)
        tl.store(dz + at_g, cotangent * slope * u, inside)
        tl.store(dz + at_u, cotangent * value, inside)
    if hidden is not None:
        tl.store(hidden + row * HALF + column, value * u, inside)
