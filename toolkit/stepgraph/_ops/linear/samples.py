"""Sample inputs of the ops around a linear layer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.samples import Sample, column_major, randn, samples

from . import ACTIVATIONS, adapted_linear, bias_activation, named_activation, split_linear


def _stock_activation(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x + bias)


@samples(named_activation)
def _of_several_ops(dtype: torch.dtype) -> Iterator[Sample]:
    for activation in "quick_gelu", "squared_relu":
        yield Sample(randn(dtype, 3, 5), activation)


@samples(bias_activation, reference=_stock_activation, served_by=KERNEL)
def _far_into_the_tails(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for activation, width in itertools.product(ACTIVATIONS, (8, 3080)):
        x = randn(dtype, 2, 1501 if large else 5, width) * 2
        x[0, 0, :4] = torch.tensor([-6e4, -30, 30, 100])
        yield Sample(x, randn(dtype, width), activation)
    bias = randn(dtype, 24)
    yield Sample(randn(dtype, 9, 24), bias, "silu").frozen(bias)


@samples(split_linear, served_by=KERNEL)
def _even_and_uneven_parts(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for widths in [8, 8], [264, 64, 8, 512]:
        x, weight = randn(dtype, 2, 2001 if large else 5, 24), randn(dtype, sum(widths), 24)
        for laid_out in weight, column_major(weight):
            yield Sample(x, laid_out, randn(dtype, sum(widths)), widths)
    yield Sample(randn(dtype, 9, 24), randn(dtype, 24, 24), None, [8, 16])


def adapter(dtype: torch.dtype, weight: Tensor, rank: int) -> list[Tensor]:
    """Its product is about as large as the weight's."""
    outputs, inputs = weight.shape
    return [randn(dtype, rank, inputs) * inputs**-0.5, randn(dtype, outputs, rank) * rank**-0.5]


def _stock_adapted(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor, low: Tensor | None
) -> Tensor:
    y = x @ weight.t() + low @ b.t() if a is None else x @ (weight + b @ a).t()  # type: ignore[operator]
    return y if bias is None else y + bias


@samples(adapted_linear, reference=_stock_adapted)
def _ranks_and_layouts(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    rows, inputs, outputs = ([3, 1111], 456, 2120) if large else ([3, 5], 24, 40)
    x, bias = randn(dtype, *rows, inputs), randn(dtype, outputs)
    weight = randn(dtype, outputs, inputs) * inputs**-0.5
    for rank in 3, 16, 136:
        a, b = adapter(dtype, weight, rank)
        yield Sample(x, weight, bias, a, b)
        yield Sample(x, column_major(weight), None, None, b, randn(dtype, *rows, rank))
    yield Sample(x, weight, None, a, b).frozen(x, weight)
    yield Sample(x[0, :0], weight, bias, a, b)
