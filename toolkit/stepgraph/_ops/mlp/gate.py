"""A gated MLP's activation by itself, for layers that `gated_mlp` cannot hold."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ops.kernels import TRITON_KERNEL
from stepgraph._ops.linear import ACTIVATIONS

from .cuda import _gate


def _check(z: Tensor, gate: int) -> None:
    if gate not in (0, 1) or not z.dim() or z.shape[-1] % 2:
        raise ValueError("its gate is not one of two halves")


@op(sharding="z: ... _ -> ... _", check=_check)
def gated_activation(z: Tensor, activation: str, gate: int) -> Tensor:
    """The activation of half number `gate` of the last dimension, times the other half."""
    halves = z.split([z.shape[-1] // 2] * 2, -1)
    return ACTIVATIONS[activation](halves[gate]) * halves[1 - gate]


@gated_activation.implementation(TRITON_KERNEL)
def _by_kernel(z: Tensor, activation: str, gate: int) -> Tensor:
    hidden: Tensor = _Gate.apply(z.reshape(-1, z.shape[-1]), activation, gate)
    return hidden.reshape(*z.shape[:-1], z.shape[-1] // 2)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, *options: Any) -> Any:
        ctx.save_for_backward(z)
        ctx.options = options
        return _gate(z, None, *options, True)[1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _gate(*ctx.saved_tensors, cotangent, *ctx.options, False)[0], None, None
