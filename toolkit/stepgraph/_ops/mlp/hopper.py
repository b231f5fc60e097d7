"""`mlp` and `gated_mlp` on our own matmul, which applies the activation as it writes."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ir.variables import round_up
from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.kernels import (
    DTYPE_CODES,
    HOPPER_KERNEL,
    address,
    dense,
    extension,
    room,
    stream,
    unsupported_width,
    without_hopper,
)
from stepgraph._ops.linear.cuda import weight_gradient

from . import gated_mlp, mlp

# Within these it beats cuBLAS and a separate activation. Rows that vary count as many, since
# asking would cost a compilation for each answer.
FEWEST_ACTIVATIONS = 2**22
WIDEST_ENDS = 2048
_PANEL = 64  # kSide in csrc/sm90/matmul.cuh


def _unsupported(x: Tensor, up: Tensor, down: Tensor, gate: int | None = None) -> str:
    if x.dtype not in HALF_DTYPES or not x.dtype == up.dtype == down.dtype:
        return "the Hopper kernel is for half precision"
    if reason := unsupported_width(*up.shape, down.shape[0]) or without_hopper():
        return reason
    if gate is not None and down.shape[1] % _PANEL:
        return f"the hidden width {down.shape[1]} is not a multiple of {_PANEL}"
    return ""


def _slower(x: Tensor, up: Tensor, down: Tensor) -> str:
    few = statically_known_true(math.prod(x.shape[:-1]) * up.shape[0] < FEWEST_ACTIVATIONS)
    wide = max(up.shape[1], down.shape[0]) > WIDEST_ENDS
    return "the Hopper kernel does not pay at these sizes" if few or wide else ""


@mlp.implementation(HOPPER_KERNEL, unsupported=_unsupported, slower=_slower, priority=1)
@gated_mlp.implementation(HOPPER_KERNEL, unsupported=_unsupported, slower=_slower, priority=1)
def _by_kernel(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: int | None = None,
) -> Tensor:
    bias = None if up_bias is None else up_bias.to(x.dtype).expand(up.shape[0])
    y: Tensor = _Mlp.apply(x.reshape(-1, x.shape[-1]), up, bias, down, down_bias, activation, gate)
    return y.reshape(*x.shape[:-1], down.shape[0])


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
