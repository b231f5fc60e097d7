"""`bias_activation` and `split_linear` by the kernels of csrc/linear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.kernels import (
    DTYPE_CODES,
    address,
    dense,
    extension,
    matrix_of,
    room,
    stream,
    unsupported_width,
)

from . import MOST_PARTS, bias_activation, split_linear


@bias_activation.implementation(unsupported=lambda x: unsupported_width(x.shape[-1]))
def _bias_activation(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    return _BiasActivation.apply(x, bias.to(x.dtype).expand(x.shape[-1]), activation)


def _unsupported_parts(widths: Sequence[int]) -> str:
    return (
        f"it has over {MOST_PARTS} parts"
        if len(widths) > MOST_PARTS
        else unsupported_width(*widths)
    )


@split_linear.implementation(unsupported=_unsupported_parts)
def _split_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, widths: Sequence[int]
) -> Sequence[Tensor]:
    return _SplitLinear.apply(x, weight, bias, list(widths))


def weight_gradient(weight: Tensor, rows: Tensor, cotangent: Tensor) -> Tensor:
    """That of `rows @ weight.T`, laid out like the weight, so that it needs no copy."""
    return cotangent.t() @ rows if weight.stride(-1) == 1 else (rows.t() @ cotangent).t()


class _BiasActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.activation = activation
        return _activate(x, bias, activation)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, bias), with_sums = ctx.saved_tensors, ctx.needs_input_grad[1]
        of_x, partials = _activate_backward(x, bias, cotangent, ctx.activation, with_sums)
        return of_x, column_sums(partials, len(bias), bias.dtype) if with_sums else None, None


class _SplitLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, widths: list[int]) -> Any:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias).split(widths, -1)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        joined, partials = _join([p.reshape(-1, p.shape[-1]) for p in cotangents], needs[2])
        return (
            (joined @ weight).reshape(x.shape) if needs[0] else None,
            weight_gradient(weight, x.reshape(-1, x.shape[-1]), joined) if needs[1] else None,
            column_sums(partials, joined.shape[1], joined.dtype) if needs[2] else None,
            None,
        )


def _kind(activation: str, x: Tensor) -> tuple[Any, int]:
    return getattr(extension().Activation, activation), DTYPE_CODES[x.dtype]


@torch.library.custom_op("stepgraph::bias_activation_forward", mutates_args=())
def _activate(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    tensors = dense(x), dense(bias), x.new_empty(x.shape)
    extension().bias_activation_forward(
        *_kind(activation, x), *map(address, tensors), matrix_of(x), stream(x.device)
    )
    return tensors[-1]


_activate.register_fake(lambda x, bias, activation: x.new_empty(x.shape))


@torch.library.custom_op("stepgraph::bias_activation_backward", mutates_args=())
def _activate_backward(
    x: Tensor, bias: Tensor, cotangent: Tensor, activation: str, with_sums: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and the partial sums of its columns."""
    results = _rooms(x, x.shape, with_sums)
    tensors = (*map(dense, (x, bias, cotangent)), *results)
    extension().bias_activation_backward(
        *_kind(activation, x), *map(address, tensors), matrix_of(x), stream(x.device)
    )
    return results


_activate_backward.register_fake(
    lambda x, bias, cotangent, activation, with_sums: _rooms(x, x.shape, with_sums)
)


@torch.library.custom_op("stepgraph::join_columns", mutates_args=())
def _join(parts: Sequence[Tensor], with_sums: bool) -> tuple[Tensor, Tensor]:
    """The matrices side by side, and the partial sums of the columns."""
    parts, (joined, partials) = [dense(part) for part in parts], _join_results(parts, with_sums)
    extension().join_columns(
        DTYPE_CODES[joined.dtype],
        [address(part) for part in parts],
        [part.shape[1] for part in parts],
        *(address(joined), address(partials), len(joined), stream(joined.device)),
    )
    return joined, partials


@_join.register_fake
def _join_results(parts: Sequence[Tensor], with_sums: bool) -> tuple[Tensor, Tensor]:
    return _rooms(parts[0], (parts[0].shape[0], sum(part.shape[1] for part in parts)), with_sums)


def _rooms(like: Tensor, shape: Sequence[int], with_sums: bool) -> tuple[Tensor, Tensor]:
    partials = extension().partial_rows_of_columns(int(shape[-1])), shape[-1]
    return like.new_empty(shape), room(like, with_sums, partials, torch.float32)
