"""`linear_cross_entropy` on any GPU: cuBLAS's matmuls, and the kernel of csrc/loss."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.variables import round_up
from stepgraph._ops.kernels import (
    DTYPE_CODES,
    address,
    dense,
    extension,
    matrix_of,
    stream,
)

from . import linear_cross_entropy, reduced


@linear_cross_entropy.implementation()
def _by_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    target = target.to(torch.int64).expand(x.shape[0])
    losses = _LinearCrossEntropy.apply(x, weight, bias, target, ignore_index, label_smoothing)
    return reduced(losses, target, reduction, ignore_index)


class _LinearCrossEntropy(torch.autograd.Function):
    """The forward leaves each row's gradient for a cotangent of 1. The backward scales the narrow
    side of each matmul, so the wide matrix is written once and never passed over again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *options: Any
    ) -> Tensor:
        # cuBLAS is several times slower on rows that are not aligned.
        ctx.classes = classes = weight.shape[0]
        padding = round_up(classes, 64) - classes
        weight = F.pad(weight, (0, 0, 0, padding)) if padding else weight
        bias = F.pad(bias, (0, padding)) if padding and bias is not None else bias
        # Probabilities near 1/classes would be subnormal in fp16.
        ctx.gain = 16.0 if x.dtype == torch.float16 else 1.0
        gain = ctx.gain if any(ctx.needs_input_grad) else 0.0
        losses, gradient = _head(x, weight, bias, target, classes, *options, gain)
        ctx.save_for_backward(x, weight, gradient, target != options[0])
        return losses

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, gradient, counted), needs = ctx.saved_tensors, ctx.needs_input_grad
        # A mean over no rows has an infinite cotangent, and a gradient of zero.
        scale = cotangent.where(counted, 0).unsqueeze(1) / ctx.gain
        return (
            ((gradient @ weight) * scale).to(x.dtype) if needs[0] else None,
            _weight_gradient(gradient, x, scale)[: ctx.classes] if needs[1] else None,
            (gradient * scale).sum(0)[: ctx.classes].to(x.dtype) if needs[2] else None,
            *[None] * 3,
        )


def _weight_gradient(gradient: Tensor, x: Tensor, scale: Tensor) -> Tensor:
    if x.dtype != torch.float16:
        return gradient.t() @ (x * scale).to(x.dtype)
    # Without a loss scale, a mean's 1 / rows would make x subnormal. With scales that sum to 16 or
    # less, the product stays within 256 times the largest x.
    lift = (16 / scale.abs().sum()).clamp(1, 2**16)
    return ((gradient.t() @ (x * (scale * lift)).half()).float() / lift).half()


@torch.library.custom_op("stepgraph::cross_entropy_head", mutates_args=())
def _head(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: int,
    ignore_index: int,
    smoothing: float,
    gain: float,
) -> tuple[Tensor, Tensor]:
    logits, target = F.linear(x, weight, bias), dense(target)
    losses = x.new_empty(len(x), dtype=torch.float32)
    extension().cross_entropy(
        DTYPE_CODES[x.dtype],
        *map(address, (logits, target, losses)),
        *(matrix_of(logits), classes, ignore_index, smoothing, gain, stream(x.device)),
    )
    return losses, logits


@_head.register_fake
def _head_results(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], dtype=torch.float32), x.new_empty((x.shape[0], weight.shape[0]))
