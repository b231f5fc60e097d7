"""Training batch norm on images, fused with the residual add, activation and max-pool after it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32


def pool_fits_kernel(size: int, stride: int, padding: int) -> bool:
    """At most two windows may overlap each way, and a place in a window must fit a byte."""
    return 0 < size <= min(2 * stride, 15) and 0 <= 2 * padding <= size


@op()
def fused_batch_norm(
    context: Context,
    x: Tensor,
    state: Sequence[Tensor],
    residual: Tensor | None,
    *,
    momentum: float,
    eps: float,
    relu: bool,
    pool: Sequence[int] = (),
    silu: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y = max_pool2d(relu(batch_norm(x) + residual), *pool), each but the norm optional.
    With `silu`, that is the activation.

    `state` is the weight, bias, running mean and running variance. Returns y twice, so that the
    backward adds the gradients of two readers as it reads them, and the new running statistics.
    """
    compute = at_least_fp32(x.dtype)
    weight, bias, mean, variance = (tensor.to(compute).expand(x.shape[1]) for tensor in state)
    norm = torch.ops.aten._native_batch_norm_legit_functional.default
    # In half precision, the CPU's backward rounds each step if the gradient has another layout.
    operands = x.to(compute), weight, bias, mean, variance, True, momentum, eps
    y, _, _, mean, variance = call_op(norm, operands, {}, context)
    y = y.to(x.dtype) if residual is None else y.to(x.dtype) + residual
    y = F.silu(y) if silu else y.relu() if relu else y
    y = F.max_pool2d(y, pool[0], pool[1], pool[2]) if pool else y
    return y, y, mean.detach().to(state[2].dtype), variance.detach().to(state[3].dtype)
