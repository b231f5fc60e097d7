"""`mlp` on any GPU: cuBLAS's matmuls, around the kernel that also sums the bias's gradient."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ops.kernels import unsupported_width
from stepgraph._ops.linear import bias_activation

from . import mlp


def _unsupported(up: Tensor, up_bias: Tensor | None) -> str:
    return "its first layer has no bias" if up_bias is None else unsupported_width(up.shape[0])


@mlp.implementation(unsupported=_unsupported)
def _around_kernel(
    context: Context,
    x: Tensor,
    up: Tensor,
    up_bias: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    hidden = bias_activation.run(context, F.linear(x, up), up_bias, activation)
    return F.linear(hidden, down, down_bias)
