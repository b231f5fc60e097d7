"""`mlp` and `gated_mlp` on our own matmul, which applies the activation as it writes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.fakes import statically_known_true
from stepgraph._ir.state.variables import round_up
from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.kernels import HOPPER_KERNEL, address, dense, extension, room, stream
from stepgraph._ops.linear.layers import Layer, native_linear, unsupported_on_hopper

from . import Adapters, gated_mlp, mlp
from .two_layers import Middle, two_layers

# Within these it beats cuBLAS and a separate activation. Rows that vary count as many, since
# asking would cost a compilation for each answer.
FEWEST_ACTIVATIONS = 2**22
WIDEST_ENDS = 2048  # without a gate
_PANEL = 64  # kSide in csrc/sm90/tiles.cuh


def _unsupported(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    adapters: Adapters,
    mask: Tensor | None,
    gate: int | None = None,
) -> str:
    if reason := unsupported_on_hopper(x, up, *adapters) or unsupported_on_hopper(x, down):
        return reason
    if (gate is not None or mask is not None) and down.shape[1] % _PANEL:
        return f"the hidden width {down.shape[1]} is not a multiple of {_PANEL}"
    return ""


def _slower(x: Tensor, up: Tensor, down: Tensor, gate: int | None = None) -> str:
    few = statically_known_true(math.prod(x.shape[:-1]) * up.shape[0] < FEWEST_ACTIVATIONS)
    wide = gate is None and max(up.shape[1], down.shape[0]) > WIDEST_ENDS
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
    adapters: Adapters,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    gate: int | None = None,
) -> Tensor:
    middle = _Epilogues(activation, gate, mask, None if keep_scale is None else keep_scale.float())
    return two_layers(middle, x, up, up_bias, down, down_bias, adapters)


@dataclass(frozen=True)
class _Epilogues(Middle):
    mask: Tensor | None
    keep_scale: Tensor | None
    on_hopper = True

    def forward(self, x: Tensor, low: Any, up: Layer, keeps: bool) -> tuple[Tensor, Tensor]:
        options = self.mask, self.keep_scale, self.activation, self.gate, keeps
        return _forward(x, up.weight, low, up.b, up.bias, *options)

    def backward(
        self, cotangent: Tensor, low: Any, back: Layer, kept: Tensor, hidden: bool, sums: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        options = self.keep_scale, self.activation, self.gate, hidden, sums
        inner, again, partials = _backward(cotangent, back.weight, low, back.b, kept, *options)
        return inner, again, column_sums(partials, inner.shape[1], inner.dtype) if sums else None


@torch.library.custom_op("stepgraph::linear_activation", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor,
    low: Tensor | None,
    b: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    activation: str,
    gate: int | None,
    keeps: bool,
) -> tuple[Tensor, Tensor]:
    """The hidden activations, and their slopes or, with a gate, the layer's own result."""
    results, native = _forward_results(x, weight, gate, keeps), extension()
    linear, _held = native_linear(x, weight, low, b)
    bias, mask = (None if given is None else dense(given) for given in (bias, mask))
    dropout = native.Dropout(address(mask), address(keep_scale))
    kind, rest = getattr(native.Activation, activation), map(address, (bias, *results))
    if gate is None:
        native.linear_activation(linear, kind, dropout, *rest, stream(x.device))
    else:
        native.linear_gate(linear, kind, gate, dropout, *rest, stream(x.device))
    return results


@_forward.register_fake
def _forward_results(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (*_, gate, keeps), rows, width = rest, x.shape[0], weight.shape[0]
    return (
        x.new_empty((rows, width if gate is None else width // 2)),
        room(x, keeps, (round_up(rows, _PANEL), round_up(width, _PANEL)), x.dtype),
    )


@torch.library.custom_op("stepgraph::linear_activation_backward", mutates_args=())
def _backward(
    x: Tensor,
    weight: Tensor,
    low: Tensor | None,
    b: Tensor | None,
    kept: Tensor,
    keep_scale: Tensor | None,
    activation: str,
    gate: int | None,
    with_hidden: bool,
    with_sums: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The inner gradient, the hidden activations, and the partial sums of the former's columns."""
    results, native = _backward_results(x, weight, gate, with_hidden, with_sums), extension()
    (linear, _held), kind = native_linear(x, weight, low, b), getattr(native.Activation, activation)
    if gate is None:
        native.linear_times_slopes(linear, *map(address, (kept, *results[::2])), stream(x.device))
    else:
        tensors = map(address, (keep_scale, kept, *results))
        native.linear_gate_backward(linear, kind, gate, *tensors, stream(x.device))
    return results


@_backward.register_fake
def _backward_results(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (*_, gate, with_hidden, with_sums), rows, width = rest, x.shape[0], weight.shape[0]
    parts = 1 if gate is None else 2
    partial_rows = round_up(rows, 128) // 32 if gate is None else round_up(rows, _PANEL) // 16
    return (
        x.new_empty((rows, parts * width)),
        room(x, with_hidden, (rows, width), x.dtype),
        room(x, with_sums, (partial_rows * parts * width,), torch.float32),
    )
