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

from .column_sums import column_sums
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
_PANEL = 64  # kSide in csrc/sm90/matmul.cuh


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
    return _two_layers(context, "mlp", x, up, up_bias, down, down_bias, activation, None)


@op(precision="half")
def gated_mlp(
    context: Context,
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: int,
) -> Tensor:
    """`mlp` whose first layer gives two halves, as in SwiGLU: the activation of half number `gate`
    is multiplied by the other."""
    if gate not in (0, 1):
        raise ValueError(f"its gate is half 0 or 1, not {gate}")
    return _two_layers(context, "gated_mlp", x, up, up_bias, down, down_bias, activation, gate)


def _two_layers(
    context: Context,
    name: str,
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: int | None,
) -> Tensor:
    function, parts = ACTIVATIONS[activation], 1 if gate is None else 2
    if not (up.dim() == down.dim() == 2 and (parts * down.shape[1], *x.shape[-1:]) == up.shape):
        raise ValueError("its operands do not fit together")
    if use_kernel(context, name, obstacle=_obstacle(context, x, up, down, gate is not None)):
        bias = None if up_bias is None else up_bias.to(x.dtype).expand(up.shape[0])
        rows = x.reshape(-1, x.shape[-1])
        y: Tensor = _Mlp.apply(rows, up, bias, down, down_bias, activation, gate)
        return y.reshape(*x.shape[:-1], down.shape[0])
    if gate is not None:
        halves = F.linear(x, up, up_bias).split([down.shape[1]] * 2, -1)
        hidden = function(halves[gate]) * halves[1 - gate]
    elif up_bias is None:
        hidden = function(F.linear(x, up))
    else:
        hidden = bias_activation(context, F.linear(x, up), up_bias, activation)
    return F.linear(hidden, down, down_bias)


def _obstacle(context: Context, x: Tensor, up: Tensor, down: Tensor, gated: bool) -> str:
    if x.dtype not in HALF_DTYPES or not x.dtype == up.dtype == down.dtype:
        return "the kernel is for half precision"
    if obstacle := width_obstacle(*up.shape, down.shape[0]) or hopper_obstacle(context):
        return obstacle
    if gated and down.shape[1] % _PANEL:
        return f"the hidden width {down.shape[1]} is not a multiple of {_PANEL}"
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
        gate: int | None,
    ) -> Tensor:
        needs, ctx.gated = ctx.needs_input_grad, gate is not None
        hidden, slopes = _activated(x, up, up_bias, activation, gate, any(needs[:3]))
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
            inner, partials = _times_slopes(cotangent, down.t(), slopes, ctx.gated, needs[2])
        return (
            inner @ up if needs[0] else None,
            weight_gradient(up, x, inner) if needs[1] else None,
            column_sums(partials, up.shape[0], up.dtype) if needs[2] else None,
            of_down,
            cotangent.sum(0) if needs[4] else None,
            None,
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
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    gate: int | None,
    with_slopes: bool,
) -> tuple[Tensor, Tensor]:
    results = _activated_results(x, weight, bias, activation, gate, with_slopes)
    (linear, _held), bias = _linear(x, weight), None if bias is None else dense(bias)
    kind = getattr(extension().Activation, activation)
    extension().linear_activation(
        linear, kind, gate, *map(address, (bias, *results)), stream(x.device)
    )
    return results


@_activated.register_fake
def _activated_results(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (*_, gate, with_slopes), rows, width = rest, x.shape[0], weight.shape[0]
    return (
        x.new_empty((rows, width if gate is None else width // 2)),
        room(x, with_slopes, (round_up(rows, _PANEL), round_up(width, _PANEL)), x.dtype),
    )


@torch.library.custom_op("stepgraph::linear_times_slopes", mutates_args=())
def _times_slopes(
    x: Tensor, weight: Tensor, slopes: Tensor, gated: bool, with_sums: bool
) -> tuple[Tensor, Tensor]:
    """The product, and the partial sums of its columns."""
    results = _times_slopes_results(x, weight, slopes, gated, with_sums)
    linear, _held = _linear(x, weight)
    extension().linear_times_slopes(
        linear, gated, *map(address, (slopes, *results)), stream(x.device)
    )
    return results


@_times_slopes.register_fake
def _times_slopes_results(
    x: Tensor, weight: Tensor, slopes: Tensor, gated: bool, with_sums: bool
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[0], weight.shape[0] * (2 if gated else 1)
    partials = room(x, with_sums, (round_up(rows, 128) // 32 * width,), torch.float32)
    return x.new_empty((rows, width)), partials
