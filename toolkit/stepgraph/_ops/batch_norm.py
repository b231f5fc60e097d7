"""Training batch norm on images, fused with the residual add, ReLU and max-pool that follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32

from .kernels import (
    DTYPE_CODES,
    address,
    addresses,
    dense,
    extension,
    room,
    stream,
    use_kernel,
    width_obstacle,
)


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y = max_pool2d(relu(batch_norm(x) + residual), *pool), each but the norm optional.

    `state` is the weight, bias, running mean and running variance. Returns y twice, so that the
    backward adds the gradients of two readers as it reads them, and the new running statistics.
    """
    compute = at_least_fp32(x.dtype)
    weight, bias, mean, variance = (tensor.to(compute).expand(x.shape[1]) for tensor in state)
    obstacle = width_obstacle(x.shape[1])
    pools = pool_fits_kernel(*pool) and min(x.shape[2:]) + 2 * pool[2] >= pool[0] if pool else False
    if x.dim() != 4 or (pool and (residual is not None or not pools)):
        obstacle = "its input or its pool is unusual"
    if use_kernel(context, "fused_batch_norm", x.dtype, obstacle=obstacle):
        pixels = x.permute(0, 2, 3, 1)
        added = None if residual is None else residual.to(x.dtype).expand_as(x).permute(0, 2, 3, 1)
        options = (momentum, eps, relu, list(pool))
        *ys, mean, variance = _BatchNorm.apply(
            pixels, added, weight, bias, mean, variance, *options
        )
        y, again = (result.permute(0, 3, 1, 2) for result in ys)
    else:
        norm = torch.ops.aten._native_batch_norm_legit_functional.default
        operands = x, weight, bias, mean, variance, True, momentum, eps
        y, _, _, mean, variance = call_op(norm, operands, {}, context)
        y = y if residual is None else y + residual
        y = y.relu() if relu else y
        y = again = F.max_pool2d(y, pool[0], pool[1], pool[2]) if pool else y
    return y, again, mean.detach().to(state[2].dtype), variance.detach().to(state[3].dtype)


class _BatchNorm(torch.autograd.Function):
    """On [batch, height, width, channels]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, *rest: Any) -> Any:
        x = x.contiguous()
        y, mean, variance, *saved = _forward(x, residual, weight, *rest)
        ctx.save_for_backward(x, weight, *saved)
        ctx.pool = rest[-1]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(mean, variance)
        return y, y.view_as(y), mean, variance

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given, needs = (
            [c.contiguous() for c in cotangents[:2] if c is not None],
            ctx.needs_input_grad,
        )
        gate = needs[1] or len(given) > 1 or bool(ctx.pool)
        found = _backward(*ctx.saved_tensors, given, ctx.pool, needs[0], gate)
        return *(g if need else None for g, need in zip(found, needs, strict=False)), *[None] * 6


def _result_shape(x: Tensor, pool: Sequence[int]) -> list[int]:
    size, stride, padding = pool or (1, 1, 0)
    return [x.shape[0], *((n + 2 * padding - size) // stride + 1 for n in x.shape[1:3]), x.shape[3]]


def _launch_arguments(x: Tensor, pool: Sequence[int], **tensors: Tensor | None) -> tuple[Any, Any]:
    native, rows = extension(), x.shape[:3].numel()
    if not 1 < rows < 2**31:
        raise ValueError(f"training batch norm cannot take {rows} values for each channel")
    window = native.Pool(*(pool or (0, 0, 0)), *x.shape[1:3], *_result_shape(x, pool)[1:3])
    operands = native.BatchNorm(
        **addresses(x=x, **tensors), dtype=DTYPE_CODES[x.dtype], pool=window
    )
    return operands, native.Matrix(rows, x.shape[3])


def _scratch(x: Tensor) -> Tensor:
    return x.new_empty((extension().batch_norm_scratch_rows(), x.shape[3]), dtype=torch.float32)


@torch.library.custom_op("stepgraph::batch_norm_forward", mutates_args=())
def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
    relu: bool,
    pool: Sequence[int],
) -> list[Tensor]:
    results = _forward_results(x, relu, pool)
    y, new_mean, new_variance, saved, alive, picked, position = results
    x, weight, bias, mean, variance = map(dense, (x, weight, bias, mean, variance))
    inputs = {
        "residual": None if residual is None else dense(residual),
        "weight": weight,
        "bias": bias,
    }
    outputs = {"y": y, "saved": saved, "alive": alive, "picked": picked, "position": position}
    scratch = _scratch(x)
    extension().batch_norm_forward(
        *_launch_arguments(x, pool, **inputs, **outputs),
        *map(address, (mean, variance, new_mean, new_variance)),
        *(momentum, eps, address(scratch), stream(x.device)),
    )
    return results


@_forward.register_fake
def _forward_results(x: Tensor, *rest: Any) -> list[Tensor]:
    *_, relu, pool = rest
    shape, channels = _result_shape(x, pool), x.shape[3]
    return [
        x.new_empty(shape),
        *(x.new_empty(size, dtype=torch.float32) for size in (channels, channels, (2, channels))),
        room(x, relu, (*shape[:3], channels // 8), torch.uint8),
        room(x, bool(pool), shape, x.dtype),
        room(x, bool(pool), shape, torch.uint8),
    ]


@torch.library.custom_op("stepgraph::batch_norm_backward", mutates_args=())
def _backward(
    x: Tensor,
    weight: Tensor,
    saved: Tensor,
    alive: Tensor,
    picked: Tensor,
    position: Tensor,
    cotangents: Sequence[Tensor],
    pool: Sequence[int],
    needs_x: bool,
    gate: bool,
) -> list[Tensor]:
    dx, gated, dweight, dbias = results = _backward_results(x, pool, needs_x, gate)
    x, weight, dy, *others = map(dense, (x, weight, *cotangents))
    dy2 = others[0] if others else None
    kept = {"saved": saved, "alive": alive, "picked": picked, "position": position}
    scratch = _scratch(x)
    extension().batch_norm_backward(
        *_launch_arguments(x, pool, weight=weight, **kept),
        *map(address, (dy, dy2, gated, dx, dweight, dbias, scratch)),
        stream(x.device),
    )
    return results


@_backward.register_fake
def _backward_results(x: Tensor, *rest: Any) -> list[Tensor]:
    *_, pool, needs_x, gate = rest
    sums = (x.new_empty(x.shape[3], dtype=torch.float32) for _ in range(2))
    return [
        room(x, needs_x, x.shape, x.dtype),
        room(x, gate, _result_shape(x, pool), x.dtype),
        *sums,
    ]
