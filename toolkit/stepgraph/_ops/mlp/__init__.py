"""Two linear layers with an activation between them, which runs inside their matmuls."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ops.linear import ACTIVATIONS, bias_activation, linear_flops


def _check(x: Tensor, up: Tensor, down: Tensor, gate: int | None = None) -> None:
    parts = 1 if gate is None else 2
    if not (up.dim() == down.dim() == 2 and (parts * down.shape[1], *x.shape[-1:]) == up.shape):
        raise ValueError("its operands do not fit together")


def _check_gated(x: Tensor, up: Tensor, down: Tensor, gate: int) -> None:
    if gate not in (0, 1):
        raise ValueError(f"its gate is half 0 or 1, not {gate}")
    _check(x, up, down, gate)


def _flops(x: Tensor, up: Tensor, down: Tensor) -> int:
    return linear_flops(x, up) + linear_flops(x, down)


@op(precision="half", sharding="x: ... _ -> ... _", flops=_flops, check=_check)
def mlp(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """linear(activation(linear(x, up, up_bias)), down, down_bias)"""
    z = F.linear(x, up)
    hidden = (
        ACTIVATIONS[activation](z) if up_bias is None else bias_activation(z, up_bias, activation)
    )
    return F.linear(hidden, down, down_bias)


@op(precision="half", sharding="x: ... _ -> ... _", flops=_flops, check=_check_gated)
def gated_mlp(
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
    halves = F.linear(x, up, up_bias).split([down.shape[1]] * 2, -1)
    return F.linear(ACTIVATIONS[activation](halves[gate]) * halves[1 - gate], down, down_bias)
