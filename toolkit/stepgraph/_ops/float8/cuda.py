"""`float8_linear` on the tensor cores: cuBLAS's matmuls, around our own casts.

Those matmuls want both operands contiguous along the sum. So a matrix is cast by its rows, by its
columns or both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.state.variables import round_up
from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.kernels import TRITON_KERNEL, room
from stepgraph._ops.linear.layers import Layer, aligned

from . import GRADIENTS, MULTIPLE, VALUES, float8_linear
from .copies import linear_of_copy


class Source(NamedTuple):
    """A matrix that the casts compute as they read: `activation(x * weight + shift)`; or, with a
    gate, what `stepgraph::gate` makes of x and the cotangent. lowering.py sets all but x."""

    x: Tensor
    weight: Tensor | None = None
    shift: Tensor | None = None
    activation: str = ""
    gate: int | None = None
    cotangent: Tensor | None = None


class Operand(NamedTuple):
    """`codes * scale`, with its sum along the rows."""

    codes: Tensor
    scale: Tensor


def _unsupported(weight: Tensor) -> str:
    odd = [width for width in weight.shape if not isinstance(width, int) or width % MULTIPLE]
    return f"the width {odd[0]} is not a multiple of {MULTIPLE}" if odd else ""


@float8_linear.implementation(TRITON_KERNEL, unsupported=_unsupported)
@linear_of_copy.implementation(TRITON_KERNEL, dtypes=[*HALF_DTYPES, torch.float32, VALUES])
def _on_tensor_cores(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    low: Tensor | None,
    copy: Sequence[Tensor] = (),
) -> Tensor:
    layer = aligned(weight, bias, a, b)
    if low is not None and layer.b is not None:
        low = F.pad(low.reshape(-1, low.shape[-1]), (0, layer.b.shape[1] - low.shape[-1]))
    y: Tensor = _Float8Linear.apply(x.reshape(-1, x.shape[-1]), low, *layer, copy)
    return y.reshape(*x.shape[:-1], weight.shape[0])


class _Float8Linear(torch.autograd.Function):
    """It keeps x in float8. A weight without a copy is cast again in the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor | None, *rest: Any) -> Tensor:
        layer, ctx.copy, needs = Layer(*rest[:4]), rest[4], ctx.needs_input_grad
        low = layer.low(x) if low is None else low
        rows, columns = _operands(x, VALUES, True, needs[2])
        ctx.save_for_backward(x if needs[4] else None, low, *columns, *layer)
        return _apply(layer, ctx.copy[::2], rows, low, x.dtype)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad
        given, layer, dtype = Operand(*saved[:2]), Layer(*saved[2:]), cotangent.dtype
        back, of_weight = layer.transposed(), None
        of_low, of_b = layer.adapter_gradients(cotangent, low, needs[5], False)
        rows, columns = _operands(cotangent, GRADIENTS, needs[0], needs[2])
        of_x = _apply(back, ctx.copy[1:], rows, of_low, dtype) if needs[0] else None
        if needs[2] and layer.weight.stride(1) == 1:
            of_weight = _matmul(*columns, *given, None, None, None, dtype)
        elif needs[2]:  # laid out like the weight, so that it needs no copy
            of_weight = _matmul(*given, *columns, None, None, None, dtype).t()
        others = layer.gradients((False, *needs[3:]), x, cotangent, of_low)[1:]
        return of_x, of_low if needs[1] else None, of_weight, *others, of_b, None


def _apply(layer: Layer, copy: Sequence[Tensor], x: Operand, low: Any, dtype: Any) -> Tensor:
    """`copy` is the weight as an Operand, or empty."""
    by_rows = layer.weight.stride(1) == 1
    stored = layer.weight if by_rows else layer.weight.t()
    weight = copy or _operands(stored, VALUES, by_rows, not by_rows)[not by_rows]
    y: Tensor = _matmul(*x, *weight, layer.bias, low, layer.b, dtype)
    return y


def _operands(
    x: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool
) -> tuple[Operand, Operand]:
    """x, and its transpose."""
    rows, columns, scale = _cast(*Source(x), dtype, by_rows, by_columns)
    return Operand(rows, scale), Operand(columns, scale)


_SOURCE = "Tensor x, Tensor? weight, Tensor? shift, str activation, int? gate, Tensor? cotangent"


@torch.library.custom_op(
    "stepgraph::float8_cast",
    mutates_args=(),
    schema=f"({_SOURCE}, ScalarType dtype, bool by_rows, bool by_columns) "
    "-> (Tensor, Tensor, Tensor)",
)
def _cast(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix in float8, its transpose with rows that zeros fill up, and their scale."""
    from .triton_casts import launch

    launch(Source(*arguments[:-3]), *(results := _cast_results(*arguments)))
    return results


@_cast.register_fake
def _cast_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    source, (dtype, by_rows, by_columns) = Source(*arguments[:-3]), arguments[-3:]
    x, halves = source.x, source.gate is not None and source.cotangent is None
    count, width = x.shape[0], x.shape[1] // (2 if halves else 1)
    return (
        room(x, by_rows, (count, width), dtype),
        room(x, by_columns, (width, round_up(count, MULTIPLE)), dtype),
        x.new_empty((), dtype=torch.float32),
    )


@torch.library.custom_op("stepgraph::float8_matmul", mutates_args=())
def _matmul(
    left: Tensor,
    left_scale: Tensor,
    right: Tensor,
    right_scale: Tensor,
    bias: Tensor | None,
    low: Tensor | None,
    b: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """linear(left, right, bias) + linear(low, b)"""
    if not left.numel():
        return left.new_zeros((len(left), len(right)), dtype=dtype)
    inside = bias if dtype != torch.float32 else None  # cuBLAS adds only half-precision ones
    scales = left_scale, F.ScalingType.TensorWise, right_scale, F.ScalingType.TensorWise
    # Only the backward's long sums of small terms are worth moving to fp32 on the way.
    options = {"bias": inside, "output_dtype": dtype, "use_fast_accum": left.dtype == right.dtype}
    y = F.scaled_mm(left, right.t(), *scales, **options)  # type: ignore[arg-type]
    y = y if bias is inside or bias is None else y.add_(bias)
    return y if low is None or b is None else y.addmm_(low, b.t())


_matmul.register_fake(
    lambda left, _, right, *rest: left.new_empty((left.shape[0], right.shape[0]), dtype=rest[-1])
)
