"""Ops around a linear layer whose kernels also yield the gradient of its bias."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "silu": F.silu,
    "squared_relu": lambda x: F.relu(x).square(),
}
MOST_PARTS = 4  # kMostParts in csrc/linear/linear.h


def linear_flops(x: Tensor, weight: Tensor) -> int:
    return 2 * math.prod(x.shape[:-1]) * math.prod(weight.shape)


@op(sharding="x: ... -> ...")
def named_activation(x: Tensor, activation: str) -> Tensor:
    """One of the `ACTIVATIONS` for which ATen has no op."""
    return ACTIVATIONS[activation](x.to(at_least_fp32(x.dtype))).to(x.dtype)


@op(sharding="x: ... d, bias: d -> ... d")
def bias_activation(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    """activation(x + bias), where the bias runs along the last dimension."""
    bias = bias.to(x.dtype).expand(x.shape[-1])
    return ACTIVATIONS[activation](x.to(at_least_fp32(x.dtype)) + bias).to(x.dtype)


@op(precision="half", sharding="x: ... _ -> ... _", flops=linear_flops)
def split_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, widths: Sequence[int]
) -> Sequence[Tensor]:
    """linear(x, weight, bias), split along the last dimension: Q, K and V from one matmul."""
    return F.linear(x, weight, bias).split(list(widths), -1)


def check_adapter(weight: Tensor, a: Tensor | None, b: Tensor | None) -> None:
    if a is None and b is None:
        return
    if a is None or b is None or not weight.dim() == a.dim() == b.dim() == 2:
        raise ValueError("an adapter is two matrices")
    if (b.shape[0], a.shape[1]) != weight.shape or a.shape[0] != b.shape[1]:
        raise ValueError("its adapter does not fit its weight")


def check_adapted(
    x: Tensor, weight: Tensor, a: Tensor | None, b: Tensor, low: Tensor | None
) -> None:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or (a is None) == (low is None):
        raise ValueError("its operands do not fit together")
    if low is None:
        check_adapter(weight, a, b)
    elif (weight.shape[0], *low.shape[-1:]) != b.shape or low.shape[:-1] != x.shape[:-1]:
        raise ValueError("its adapter does not fit its weight")


def adapter_flops(x: Tensor, *matrices: Tensor | None) -> int:
    return sum(linear_flops(x, matrix) for matrix in matrices if matrix is not None)


@op(
    precision="half",
    sharding="x: ... _, weight: n _, bias: n, b: n _, low: ... _ -> ... n",
    flops=lambda x, weight, a, b: adapter_flops(x, weight, a, b),
    check=check_adapted,
)
def adapted_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None,
    b: Tensor,
    low: Tensor | None = None,
) -> Tensor:
    """A layer with a low-rank adapter, as in LoRA: linear(x, weight, bias) + linear(low, b).

    `low` is linear(x, a). An adapter that has another input, such as x after dropout, gives `low`
    in place of `a`.
    """
    if low is None:
        assert a is not None
        low = F.linear(x, a)
    return F.linear(x, weight, bias) + F.linear(low, b)
