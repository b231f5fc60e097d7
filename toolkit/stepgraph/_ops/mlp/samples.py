"""Sample inputs of the plain and the gated MLP."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.dropout import unpack_mask
from stepgraph._ops.kernels import HOPPER_KERNEL
from stepgraph._ops.linear import ACTIVATIONS
from stepgraph._ops.linear.samples import adapter
from stepgraph._ops.samples import Sample, column_major, randn, samples

from . import gated_mlp, mlp
from .gate import gated_activation


def _stock(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    adapters: Sequence[Any],
    mask: Tensor | None,
    gate: int | None = None,
) -> Tensor:
    up = up if adapters[0] is None else up + adapters[1] @ adapters[0]
    down = down if adapters[2] is None else down + adapters[3] @ adapters[2]
    z, function = F.linear(x, up, up_bias), ACTIVATIONS[activation]
    hidden = function(z) if gate is None else function(z.chunk(2, -1)[gate]) * z.chunk(2, -1)[~gate]
    return F.linear(hidden if mask is None else hidden * unpack_mask(mask) * 2, down, down_bias)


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


def _with_adapters(operands: list[Tensor], *options: Any) -> Iterator[Sample]:
    x, up, _, down, _ = operands
    first, second = adapter(x.dtype, up, 32), adapter(x.dtype, down, 5)
    for given in [*first, *second], [None, None, *second], [*first, None, None]:
        yield Sample(x, up, None, down, None, *options, adapters=given).frozen(up, down)
    yield Sample(*operands, *options, adapters=[None, None, *second]).frozen(*operands)
    operands = [column_major(t) if t is up or t is down else t for t in operands]
    yield Sample(*operands, *options, adapters=[*first, *second])


def _with_dropout(operands: list[Tensor], *options: Any) -> Sample:
    x, _, _, down, _ = operands
    mask = torch.randint(256, (*x.shape[:-1], down.shape[1] // 8), dtype=torch.uint8)
    keep_scale = torch.tensor(2.0)
    return Sample(*operands, *options, mask=mask, keep_scale=keep_scale).frozen(keep_scale)


@samples(mlp, reference=_stock)
def _small(dtype: torch.dtype) -> Iterator[Sample]:
    yield from _with_frozen_or_absent(_operands(dtype, [200], (72, 40), 136), "gelu")
    yield from _with_adapters(_operands(dtype, [200], (72, 40), 136), "gelu")
    yield _with_dropout(_operands(dtype, [3, 5], (8, 16), 24), "relu")


@samples(gated_mlp, reference=_stock)
def _small_gated(dtype: torch.dtype) -> Iterator[Sample]:
    for index, activation in enumerate(ACTIVATIONS):
        yield Sample(*_operands(dtype, [3, 7], (8, 16), 1100, parts=2), activation, index % 2)
    yield from _with_adapters(_operands(dtype, [3, 43], (72, 40), 192, parts=2), "silu", 0)
    yield _with_dropout(_operands(dtype, [3, 5], (8, 16), 24, parts=2), "gelu", 1)


@samples(mlp, reference=_stock, dtypes=HALF_DTYPES, served_by=HOPPER_KERNEL)
def _ragged_tiles_and_several_for_each_block(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    if large:
        yield from _in_both_layouts(_operands(dtype, [3, 1111], (456, 264), 2120))
        yield from _with_frozen_or_absent(_operands(dtype, [200], (72, 40), 136), "gelu")
    for rows in [0], [], [129]:
        yield Sample(*_operands(dtype, rows, (8, 16), 24), "gelu")
    yield _with_dropout(_operands(dtype, [3, 1111 if large else 5], (72, 40), 17 * 64), "gelu")


@samples(gated_mlp, reference=_stock, dtypes=HALF_DTYPES, served_by=HOPPER_KERNEL)
def _halves_that_end_inside_a_tile(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for gate in (0, 1) if large else ():
        yield from _in_both_layouts(_operands(dtype, [3, 1111], (456, 264), 17 * 64, parts=2), gate)
    for rows in [0], [], [129]:
        yield from _with_frozen_or_absent(_operands(dtype, rows, (8, 16), 128, parts=2), "silu", 0)
    operands = _operands(dtype, [3, 1111 if large else 5], (72, 40), 17 * 64, parts=2)
    yield _with_dropout(operands, "gelu_tanh", 0)


@samples(gated_activation)
def _either_half(dtype: torch.dtype) -> Iterator[Sample]:
    for index, activation in enumerate(ACTIVATIONS):
        yield Sample(randn(dtype, 3, 7, 2 * 1100), activation, index % 2)
