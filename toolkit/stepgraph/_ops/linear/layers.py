"""The matmuls of a linear layer that may have a low-rank adapter, forward and backward.

An adapter's product is never added in a pass of its own. On Hopper it joins the layer's sums, as a
few more columns of both operands; elsewhere cuBLAS starts its sums from it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.state.variables import round_up
from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.kernels import (
    DTYPE_CODES,
    HOPPER_KERNEL,
    address,
    dense,
    extension,
    stream,
    triton_op,
    unsupported_width,
    without_hopper,
)

from . import adapted_linear
from .cuda import weight_gradient

_MOST_RANK_IN_ONE_PASS = 64  # its sums must fit the registers


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None

    def low(self, x: Tensor) -> Tensor | None:
        return None if self.a is None else F.linear(x, self.a)

    def transposed(self) -> Layer:
        """The layer that takes this one's cotangent to the gradient of its input."""
        a, b = (None if x is None else x.t() for x in (self.b, self.a))
        return Layer(self.weight.t(), None, a, b)

    def apply(self, x: Tensor, low: Tensor | None, on_hopper: bool) -> Tensor:
        if low is None or self.b is None:
            return F.linear(x, self.weight, self.bias)
        y: Tensor = _with_adapter(x, self.weight, self.bias, low, self.b, on_hopper)
        return y

    def adapter_gradients(
        self, cotangent: Tensor, low: Any, needs_b: bool, on_hopper: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Those of `low` and, if it is needed, of b."""
        if self.b is None:
            return None, None
        if needs_b and on_hopper and self.b.shape[1] <= _MOST_RANK_IN_ONE_PASS:
            both: tuple[Tensor, Tensor] = _adapter_backward(cotangent, low, self.b)
            return both
        return cotangent @ self.b, cotangent.t() @ low if needs_b else None

    def gradients(
        self, needs: Sequence[bool], x: Any, cotangent: Tensor, of_low: Any
    ) -> list[Tensor | None]:
        """Those of the weight, the bias and a that are needed. The bias's does not read x."""
        return [
            weight_gradient(self.weight, x, cotangent) if needs[0] else None,
            cotangent.sum(0) if needs[1] else None,
            of_low.t() @ x if needs[2] else None,
        ]


def reads_input(needs: Sequence[bool]) -> bool:
    """Whether a layer's input must be kept, if these of its four tensors need gradients."""
    return needs[0] or needs[2]


def aligned(weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None) -> Layer:
    """The layer with its rank padded to a multiple of 8, which tensor cores need."""
    bias = None if bias is None else bias.to(weight.dtype).expand(weight.shape[0])
    if b is not None and (padding := round_up(b.shape[1], 8) - b.shape[1]):
        a, b = None if a is None else F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    return Layer(weight, bias, a, b)


def unsupported_on_hopper(x: Tensor, *matrices: Tensor | None) -> str:
    """The first of the `matrices` is a layer's weight."""
    given = [matrix for matrix in matrices if matrix is not None]
    if x.dtype not in HALF_DTYPES or any(matrix.dtype != x.dtype for matrix in given):
        return "the Hopper kernel is for half precision"
    return unsupported_width(*given[0].shape) or without_hopper()


@adapted_linear.implementation(
    HOPPER_KERNEL,
    unsupported=lambda x, weight, a, b, low: unsupported_on_hopper(x, weight, a, b, low),
    priority=1,
)
def _on_hopper(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor, low: Tensor | None
) -> Tensor:
    return _adapted(x, weight, bias, a, b, low, on_hopper=True)


@adapted_linear.implementation("cuBLAS")
def _adapted(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor,
    low: Tensor | None,
    on_hopper: bool = False,
) -> Tensor:
    layer = aligned(weight, bias, a, b)
    if low is not None:
        low = F.pad(low.reshape(-1, b.shape[1]), (0, round_up(b.shape[1], 8) - b.shape[1]))
    y: Tensor = _AdaptedLinear.apply(x.reshape(-1, x.shape[-1]), low, *layer, on_hopper)
    return y.reshape(*x.shape[:-1], weight.shape[0])


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor | None, *rest: Any) -> Tensor:
        layer, needs, ctx.on_hopper = Layer(*rest[:4]), ctx.needs_input_grad[2:6], rest[4]
        low = layer.low(x) if low is None else low
        ctx.save_for_backward(x if reads_input(needs) else None, low, *layer)
        return layer.apply(x, low, ctx.on_hopper)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad
        layer = Layer(*tensors)
        of_low, of_b = layer.adapter_gradients(cotangent, low, needs[5], ctx.on_hopper)
        return (
            layer.transposed().apply(cotangent, of_low, ctx.on_hopper) if needs[0] else None,
            of_low if needs[1] else None,
            *layer.gradients(needs[2:], x, cotangent, of_low),
            of_b,
            None,
        )


def native_linear(
    x: Tensor, weight: Tensor, low: Tensor | None, b: Tensor | None
) -> tuple[Any, list[Tensor]]:
    """The Hopper kernels' view of a layer's product, and the tensors to hold until the launch."""
    transposed = weight.stride(1) != 1
    held = [dense(x), dense(weight.t() if transposed else weight)]
    adapter = 0, 0, 0
    if low is not None and b is not None:
        held += [dense(low), dense(b.t() if transposed else b)]
        adapter = address(held[2]), address(held[3]), b.shape[1]
    operands = *map(address, held[:2]), transposed, len(x), *weight.shape, *adapter
    return extension().Linear(DTYPE_CODES[x.dtype], *operands), held


@torch.library.custom_op("stepgraph::linear_with_adapter", mutates_args=())
def _with_adapter(
    x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, b: Tensor, on_hopper: bool
) -> Tensor:
    if not on_hopper:
        return F.linear(low, b, bias).addmm_(x, weight.t())
    (linear, _held), y = native_linear(x, weight, low, b), x.new_empty(len(x), len(weight))
    bias = None if bias is None else dense(bias)
    extension().linear(linear, address(bias), address(y), stream(x.device))
    return y


_with_adapter.register_fake(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))


@triton_op("stepgraph::adapter_backward")
def _adapter_backward(cotangent: Tensor, low: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`cotangent @ b` and `cotangent.T @ low`."""
    from .triton_adapter import launch

    of_low, of_b = _adapter_results(cotangent, low, b)
    if not len(cotangent):
        return of_low, of_b.zero_()
    launch(dense(cotangent), dense(low), dense(b), of_low, of_b)
    return of_low, of_b


@_adapter_backward.register_fake
def _adapter_results(cotangent: Tensor, low: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return low.new_empty(low.shape), b.new_empty(b.shape)
