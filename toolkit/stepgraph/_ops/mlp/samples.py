"""Sample inputs of the plain and the gated MLP."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.kernels import HOPPER_KERNEL
from stepgraph._ops.linear import ACTIVATIONS
from stepgraph._ops.samples import Sample, column_major, randn, samples

from . import gated_mlp, mlp


def _stock(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: int | None = None,
) -> Tensor:
    z, function = F.linear(x, up, up_bias), ACTIVATIONS[activation]
    hidden = function(z) if gate is None else function(z.chunk(2, -1)[gate]) * z.chunk(2, -1)[~gate]
    return F.linear(hidden, down, down_bias)


def _operands(
    dtype: torch.dtype, rows: Sequence[int], ends: Sequence[int], hidden: int, parts: int = 1
) -> list[Tensor]:
    up = [randn(dtype, parts * hidden, ends[0]) * ends[0] ** -0.5, randn(dtype, parts * hidden)]
    down = [randn(dtype, ends[1], hidden) * hidden**-0.5, randn(dtype, ends[1])]
    return [randn(dtype, *rows, ends[0]), *up, *down]


def _in_both_layouts(operands: list[Tensor], *gate: int) -> Iterator[Sample]:
    x, up, up_bias, down, down_bias = operands
    for activation in ACTIVATIONS:
        yield Sample(*operands, activation, *gate)
        yield Sample(x, column_major(up), up_bias, column_major(down), down_bias, activation, *gate)


def _with_frozen_or_absent(operands: list[Tensor], *options: Any) -> Iterator[Sample]:
    yield Sample(*operands, *options)
    for trained in operands:
        yield Sample(*operands, *options).frozen(*(x for x in operands if x is not trained))
    x, up, _, down, _ = operands
    yield Sample(x, up, None, down, None, *options)


@samples(mlp, reference=_stock)
def _small(dtype: torch.dtype) -> Iterator[Sample]:
    yield from _with_frozen_or_absent(_operands(dtype, [200], (72, 40), 136), "gelu")


@samples(gated_mlp, reference=_stock)
def _small_gated(dtype: torch.dtype) -> Iterator[Sample]:
    for gate in 0, 1:
        yield Sample(*_operands(dtype, [3, 43], (8, 16), 128, parts=2), "silu", gate)


@samples(mlp, reference=_stock, dtypes=HALF_DTYPES, served_by=HOPPER_KERNEL)
def _ragged_tiles_and_several_for_each_block(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    if large:
        yield from _in_both_layouts(_operands(dtype, [3, 1111], (456, 264), 2120))
        yield from _with_frozen_or_absent(_operands(dtype, [200], (72, 40), 136), "gelu")
    for rows in [0], [], [129]:
        yield Sample(*_operands(dtype, rows, (8, 16), 24), "gelu")


@samples(gated_mlp, reference=_stock, dtypes=HALF_DTYPES, served_by=HOPPER_KERNEL)
def _halves_that_end_inside_a_tile(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for gate in (0, 1) if large else ():
        yield from _in_both_layouts(_operands(dtype, [3, 1111], (456, 264), 17 * 64, parts=2), gate)
    for rows in [0], [], [129]:
        yield from _with_frozen_or_absent(_operands(dtype, rows, (8, 16), 128, parts=2), "silu", 0)
