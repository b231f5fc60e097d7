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
    "relu": F.relu,
    "silu": F.silu,
}
MOST_PARTS = 4  # kMostParts in csrc/linear/linear.h


def linear_flops(x: Tensor, weight: Tensor) -> int:
    return 2 * math.prod(x.shape[:-1]) * math.prod(weight.shape)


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
