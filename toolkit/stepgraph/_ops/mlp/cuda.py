"""The MLPs on any GPU: cuBLAS's matmuls, around kernels for the activation."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ops.kernels import TRITON_KERNEL, dense, room, triton_op, unsupported_width
from stepgraph._ops.linear import ACTIVATIONS, adapted_linear, bias_activation
from stepgraph._ops.linear.layers import Layer

from . import Adapters, dropped, gated_mlp, mlp
from .two_layers import Middle, two_layers


def _unsupported(up: Tensor, up_bias: Tensor | None, adapters: Adapters) -> str:
    if up_bias is None and all(matrix is None for matrix in adapters):
        return "its first layer has no bias"
    return unsupported_width(up.shape[0])


@mlp.implementation(unsupported=_unsupported)
def _around_kernel(
    context: Context,
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    adapters: Adapters,
    mask: Tensor | None,
    keep_scale: Tensor | None,
) -> Tensor:
    def layer(x: Tensor, weight: Tensor, bias: Tensor | None, a: Any, b: Any) -> Tensor:
        if b is None:
            return F.linear(x, weight, bias)
        return adapted_linear.run(context, x, weight, bias, a, b)

    z = layer(x, up, None, *adapters[:2])
    if up_bias is None:
        hidden = ACTIVATIONS[activation](z)
    else:
        hidden = bias_activation.run(context, z, up_bias, activation)
    return layer(dropped(hidden, mask, keep_scale), down, down_bias, *adapters[2:])


@gated_mlp.implementation(
    TRITON_KERNEL, unsupported=lambda mask: "" if mask is None else "it has a dropout"
)
def _around_gate(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: int,
    adapters: Adapters,
) -> Tensor:
    return two_layers(_Gate(activation, gate), x, up, up_bias, down, down_bias, adapters)


class _Gate(Middle):
    on_hopper = False

    def forward(self, x: Tensor, low: Any, up: Layer, keeps: bool) -> tuple[Tensor, Tensor]:
        z = up.apply(x, low, False)
        return _gate(z, None, self.activation, self.gate, True)[1], z

    def backward(
        self, cotangent: Tensor, low: Any, back: Layer, kept: Tensor, hidden: bool, sums: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        of_hidden = back.apply(cotangent, low, False)
        inner, again = _gate(kept, of_hidden, self.activation, self.gate, hidden)
        return inner, again, inner.sum(0) if sums else None


@triton_op("stepgraph::gate")
def _gate(
    z: Tensor, cotangent: Tensor | None, activation: str, gate: int, with_hidden: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of z, if there is a cotangent, and the hidden activations."""
    from .triton_gate import launch

    results = _gate_results(z, cotangent, activation, gate, with_hidden)
    of_hidden = None if cotangent is None else dense(cotangent)
    launch(dense(z), of_hidden, results[0], results[1], activation, gate)
    return results


@_gate.register_fake
def _gate_results(z: Tensor, cotangent: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return (
        room(z, cotangent is not None, z.shape, z.dtype),
        room(z, rest[-1], (z.shape[0], z.shape[1] // 2), z.dtype),
    )
