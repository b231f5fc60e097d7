"""Two linear layers with an activation between them, which runs inside their matmuls."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.dropout import unpack_mask
from stepgraph._ops.linear import (
    ACTIVATIONS,
    adapted_linear,
    adapter_flops,
    bias_activation,
    check_adapter,
)

# The matrices a and b of `adapted_linear`, for the first layer and then for the second.
Adapters = Sequence[Tensor | None]
NO_ADAPTERS = (None,) * 4


def _check(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    adapters: Adapters,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    gate: int | None = None,
) -> None:
    if gate not in (None, 0, 1):
        raise ValueError(f"its gate is half 0 or 1, not {gate}")
    parts = 1 if gate is None else 2
    fits = up.dim() == down.dim() == 2 and (parts * down.shape[1], *x.shape[-1:]) == up.shape
    if not fits or len(adapters) != 4:
        raise ValueError("its operands do not fit together")
    bits = torch.uint8, *x.shape[:-1], down.shape[1]
    if mask is not None and (mask.dtype, *mask.shape[:-1], 8 * mask.shape[-1]) != bits:
        raise ValueError("its mask needs a bit for each hidden activation")
    if (mask is None) != (keep_scale is None) or (keep_scale is not None and keep_scale.dim()):
        raise ValueError("a mask and one number as its scale go together")
    check_adapter(up, *adapters[:2])
    check_adapter(down, *adapters[2:])


def _flops(x: Tensor, up: Tensor, down: Tensor, adapters: Adapters) -> int:
    return adapter_flops(x, up, down, *adapters)


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, adapter: Adapters) -> Tensor:
    if adapter[1] is None:
        return F.linear(x, weight, bias)
    y: Tensor = adapted_linear(x, weight, bias, *adapter)
    return y


def dropped(hidden: Tensor, mask: Tensor | None, keep_scale: Tensor | None) -> Tensor:
    if mask is None or keep_scale is None:
        return hidden
    wide = hidden.to(at_least_fp32(hidden.dtype))
    return (wide * unpack_mask(mask) * keep_scale).to(hidden.dtype)


@op(precision="half", sharding="x: ... _, mask: ... _ -> ... _", flops=_flops, check=_check)
def mlp(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    *,
    adapters: Adapters = NO_ADAPTERS,
    mask: Tensor | None = None,
    keep_scale: Tensor | None = None,
) -> Tensor:
    """linear(activation(linear(x, up, up_bias)), down, down_bias)

    `mask` and `keep_scale` come from `dropout_mask`, for a dropout of the activations.
    """
    z = _layer(x, up, None, adapters[:2])
    hidden = (
        ACTIVATIONS[activation](z) if up_bias is None else bias_activation(z, up_bias, activation)
    )
    return _layer(dropped(hidden, mask, keep_scale), down, down_bias, adapters[2:])


@op(precision="half", sharding="x: ... _, mask: ... _ -> ... _", flops=_flops, check=_check)
def gated_mlp(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: int,
    *,
    adapters: Adapters = NO_ADAPTERS,
    mask: Tensor | None = None,
    keep_scale: Tensor | None = None,
) -> Tensor:
    """`mlp` whose first layer gives two halves, as in SwiGLU: the activation of half number `gate`
    is multiplied by the other."""
    halves = _layer(x, up, up_bias, adapters[:2]).split([down.shape[1]] * 2, -1)
    hidden = ACTIVATIONS[activation](halves[gate]) * halves[1 - gate]
    return _layer(dropped(hidden, mask, keep_scale), down, down_bias, adapters[2:])
