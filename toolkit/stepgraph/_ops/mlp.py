"""Two linear layers with an activation between them, which runs inside their matmuls."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ir.variables import round_up

from .kernels import (
    DTYPE_CODES,
    address,
    dense,
    extension,
    hopper_obstacle,
    room,
    stream,
    use_kernel,
    width_obstacle,
)
from .linear import ACTIVATIONS, bias_activation, weight_gradient

# Within these it beats cuBLAS and a separate activation. Rows that vary count as many, since
# asking would cost a compilation for each answer.
FEWEST_ACTIVATIONS = 2**22
WIDEST_ENDS = 2048


@op(precision="half")
def mlp(
    context: Context,
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """linear(activation(linear(x, up, up_bias)), down, down_bias)"""
    function = ACTIVATIONS[activation]
    if up.dim() != 2 or down.shape[1:] != up.shape[:1] or x.shape[-1:] != up.shape[1:]:
        raise ValueError("its operands do not fit together")
    if use_kernel(context, "mlp", obstacle=_obstacle(context, x, up, down)):
        bias = None if up_bias is None else up_bias.to(x.dtype).expand(up.shape[0])
        y: Tensor = _Mlp.apply(x.reshape(-1, x.shape[-1]), up, bias, down, down_bias, activation)
        return y.reshape(*x.shape[:-1], down.shape[0])
    z = F.linear(x, up)
    hidden = function(z) if up_bias is None else bias_activation(context, z, up_bias, activation)
    return F.linear(hidden, down, down_bias)


def _obstacle(context: Context, x: Tensor, up: Tensor, down: Tensor) -> str:
    if x.dtype not in HALF_DTYPES or not x.dtype == up.dtype == down.dtype:
        return "the kernel is for half precision"
    if obstacle := width_obstacle(*up.shape, down.shape[0]) or hopper_obstacle(context):
        return obstacle
    few = statically_known_true(math.prod(x.shape[:-1]) * up.shape[0] < FEWEST_ACTIVATIONS)
    wide = max(up.shape[1], down.shape[0]) > WIDEST_ENDS
    return "the kernel does not pay at these sizes" if few or wide else ""


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        activation: str,
    ) -> Tensor:
        needs = ctx.needs_input_grad
        hidden, slopes = _activated(x, up, up_bias, activation, any(needs[:3]))
        # Only the gradient of a weight needs that layer's input.
        inputs = x if needs[1] else None, hidden if needs[3] else None
        ctx.save_for_backward(*inputs, up, down, slopes)
        return F.linear(hidden, down, down_bias)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, hidden, up, down, slopes), needs = ctx.saved_tensors, ctx.needs_input_grad
        # First, so that `inner` is still in the cache for the matmuls that read it.
        of_down = weight_gradient(down, hidden, cotangent) if needs[3] else None
        if any(needs[:3]):
            inner, sums = _times_slopes(cotangent, down.t(), slopes, needs[2])
        return (
            inner @ up if needs[0] else None,
            weight_gradient(up, x, inner) if needs[1] else None,
            sums if needs[2] else None,
            of_down,
            cotangent.sum(0) if needs[4] else None,
            None,
        )


def _linear(x: Tensor, weight: Tensor) -> tuple[Any, list[Tensor]]:
    """The kernel's view of `x @ weight.T`, and the tensors to hold until it is launched."""
    transposed = weight.stride(1) != 1
    held = [dense(x), dense(weight.t() if transposed else weight)]
    sizes = len(x), *weight.shape
    return extension().Linear(DTYPE_CODES[x.dtype], *map(address, held), transposed, *sizes), held


@torch.library.custom_op("stepgraph::linear_activation", mutates_args=())
def _activated(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, with_slopes: bool
) -> tuple[Tensor, Tensor]:
    results = _activated_results(x, weight, bias, activation, with_slopes)
    (linear, _held), bias = _linear(x, weight), None if bias is None else dense(bias)
    kind = getattr(extension().Activation, activation)
    extension().linear_activation(linear, kind, *map(address, (bias, *results)), stream(x.device))
    return results


@_activated.register_fake
def _activated_results(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, with_slopes: bool
) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], weight.shape[0]
    return x.new_empty(shape), room(x, with_slopes, [round_up(n, 64) for n in shape], x.dtype)


@torch.library.custom_op("stepgraph::linear_times_slopes", mutates_args=())
def _times_slopes(
    x: Tensor, weight: Tensor, slopes: Tensor, with_sums: bool
) -> tuple[Tensor, Tensor]:
    results, (linear, _held) = (
        _times_slopes_results(x, weight, slopes, with_sums),
        _linear(x, weight),
    )
    partials = room(x, with_sums, (round_up(len(x), 128) // 32, len(weight)), torch.float32)
    extension().linear_times_slopes(
        linear, *map(address, (slopes, *results, partials)), stream(x.device)
    )
    return results


@_times_slopes.register_fake
def _times_slopes_results(
    x: Tensor, weight: Tensor, slopes: Tensor, with_sums: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], weight.shape[0])), room(x, with_sums, weight.shape[:1], x.dtype)
