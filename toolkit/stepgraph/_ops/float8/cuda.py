"""`float8_linear` on the tensor cores: cuBLAS's matmuls, around our own casts.

Those matmuls want both operands contiguous along the sum. So a matrix is cast by its rows, by its
columns or both, in one pass, after another that finds its largest magnitude.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.state.variables import round_up
from stepgraph._ops.kernels import TRITON_KERNEL, room
from stepgraph._ops.linear.layers import Layer, aligned

from . import GRADIENTS, MULTIPLE, VALUES, float8_linear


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
def _on_tensor_cores(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor | None,
    low: Tensor | None,
) -> Tensor:
    layer = aligned(weight, bias, a, b)
    if low is not None and layer.b is not None:
        low = F.pad(low.reshape(-1, low.shape[-1]), (0, layer.b.shape[1] - low.shape[-1]))
    y: Tensor = _Float8Linear.apply(x.reshape(-1, x.shape[-1]), low, *layer)
    return y.reshape(*x.shape[:-1], weight.shape[0])


class _Float8Linear(torch.autograd.Function):
    """It keeps x in float8. The weight is cast again in the backward, and so takes no memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor | None, *tensors: Any) -> Tensor:
        layer, needs = Layer(*tensors), ctx.needs_input_grad
        low = layer.low(x) if low is None else low
        rows, columns = _operands(x, _measure(x), VALUES, True, needs[2])
        largest = _measure(layer.weight if layer.weight.stride(1) == 1 else layer.weight.t())
        ctx.save_for_backward(x if needs[4] else None, low, largest, *columns, *layer)
        return _apply(layer, largest, rows, low, x.dtype)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, largest, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad
        given, layer, dtype = Operand(*saved[:2]), Layer(*saved[2:]), cotangent.dtype
        back = layer.transposed()
        of_low, of_b = layer.adapter_gradients(cotangent, low, needs[5], False)
        rows, columns = _operands(cotangent, _measure(cotangent), GRADIENTS, needs[0], needs[2])
        of_x, of_weight = _apply(back, largest, rows, of_low, dtype) if needs[0] else None, None
        if needs[2] and layer.weight.stride(1) == 1:
            of_weight = _matmul(*columns, *given, None, None, None, dtype)
        elif needs[2]:  # laid out like the weight, so that it needs no copy
            of_weight = _matmul(*given, *columns, None, None, None, dtype).t()
        others = layer.gradients((False, *needs[3:]), x, cotangent, of_low)[1:]
        return of_x, of_low if needs[1] else None, of_weight, *others, of_b


def _apply(layer: Layer, largest: Tensor, x: Operand, low: Any, dtype: torch.dtype) -> Tensor:
    by_rows = layer.weight.stride(1) == 1
    stored = layer.weight if by_rows else layer.weight.t()
    weight = _operands(stored, largest, VALUES, by_rows, not by_rows)[not by_rows]
    y: Tensor = _matmul(*x, *weight, layer.bias, low, layer.b, dtype)
    return y


def _measure(x: Tensor) -> Tensor:
    largest: Tensor = _largest(*Source(x))
    return largest


def _operands(
    x: Tensor, largest: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool
) -> tuple[Operand, Operand]:
    """x, and its transpose."""
    rows, columns, scale = _cast(*Source(x), largest, dtype, by_rows, by_columns)
    return Operand(rows, scale), Operand(columns, scale)


_SOURCE = "Tensor x, Tensor? weight, Tensor? shift, str activation, int? gate, Tensor? cotangent"
_CAST = "Tensor largest, ScalarType dtype, bool by_rows, bool by_columns"


@torch.library.custom_op(
    "stepgraph::float8_largest", mutates_args=(), schema=f"({_SOURCE}) -> Tensor"
)
def _largest(*source: Any) -> Tensor:
    from .triton_casts import launch

    launch(Source(*source), largest := _scalar(*source).zero_())
    return largest


@_largest.register_fake
def _scalar(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((), dtype=torch.float32)


@torch.library.custom_op(
    "stepgraph::float8_cast",
    mutates_args=(),
    schema=f"({_SOURCE}, {_CAST}) -> (Tensor, Tensor, Tensor)",
)
def _cast(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix in float8, its transpose with rows that zeros fill up, and their scale."""
    from .triton_casts import launch

    launch(Source(*arguments[:-4]), arguments[-4], *(results := _cast_results(*arguments)))
    return results


@_cast.register_fake
def _cast_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    source, (dtype, by_rows, by_columns) = Source(*arguments[:-4]), arguments[-3:]
    x, halves = source.x, source.gate is not None and source.cotangent is None
    count, width = x.shape[0], x.shape[1] // (2 if halves else 1)
    return (
        room(x, by_rows, (count, width), dtype),
        room(x, by_columns, (width, round_up(count, MULTIPLE)), dtype),
        _scalar(x),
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
