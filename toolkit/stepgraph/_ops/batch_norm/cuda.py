"""`fused_batch_norm` by the kernels of csrc/batch_norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import (
    DTYPE_CODES,
    address,
    addresses,
    dense,
    extension,
    room,
    stream,
    unsupported_width,
)

from . import fused_batch_norm, pool_fits_kernel


def _unsupported(x: Tensor, residual: Tensor | None, pool: Sequence[int], silu: bool) -> str:
    if silu and (pool or residual is not None):
        return "its SiLU is not alone"
    if x.dim() != 4:
        return "its input is not a batch of images"
    if pool and not (
        residual is None and pool_fits_kernel(*pool) and min(x.shape[2:]) + 2 * pool[2] >= pool[0]
    ):
        return "its pool is unusual"
    return unsupported_width(x.shape[1])


@fused_batch_norm.implementation(unsupported=_unsupported)
def _by_kernel(
    x: Tensor,
    state: Sequence[Tensor],
    residual: Tensor | None,
    *,
    momentum: float,
    eps: float,
    relu: bool,
    pool: Sequence[int],
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    given = (tensor.float().expand(x.shape[1]) for tensor in state)
    added = None if residual is None else residual.to(x.dtype).expand_as(x).permute(0, 2, 3, 1)
    options = momentum, eps, silu, relu and not silu, list(pool)
    *ys, mean, variance = _BatchNorm.apply(x.permute(0, 2, 3, 1), added, *given, *options)
    y, again = (result.permute(0, 3, 1, 2) for result in ys)
    return y, again, mean.detach().to(state[2].dtype), variance.detach().to(state[3].dtype)


class _BatchNorm(torch.autograd.Function):
    """On [batch, height, width, channels]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, *rest: Any
    ) -> Any:
        *running, ctx.silu, relu, ctx.pool = rest
        x = x.contiguous()
        saved, mean, variance = _statistics(x, weight, *running)
        y, *kept = _apply(x, residual, saved, bias, ctx.silu, relu, ctx.pool)
        ctx.save_for_backward(x, bias, saved, *kept)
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
        found = _backward(*ctx.saved_tensors, given, ctx.silu, ctx.pool, needs[0], gate)
        return *(g if need else None for g, need in zip(found, needs, strict=False)), *[None] * 7


def _result_shape(x: Tensor, pool: Sequence[int]) -> list[int]:
    size, stride, padding = pool or (1, 1, 0)
    return [x.shape[0], *((n + 2 * padding - size) // stride + 1 for n in x.shape[1:3]), x.shape[3]]


def _launch_arguments(
    x: Tensor, pool: Sequence[int], silu: bool, **tensors: Tensor | None
) -> tuple[Any, Any]:
    native, rows = extension(), x.shape[:3].numel()
    if not 1 < rows < 2**31:
        raise ValueError(f"training batch norm cannot take {rows} values for each channel")
    window = native.Pool(*(pool or (0, 0, 0)), *x.shape[1:3], *_result_shape(x, pool)[1:3])
    operands = native.BatchNorm(
        **addresses(x=x, **tensors), dtype=DTYPE_CODES[x.dtype], pool=window, silu=silu
    )
    return operands, native.Matrix(rows, x.shape[3])


def _scratch(x: Tensor) -> Tensor:
    return x.new_empty((extension().batch_norm_scratch_rows(), x.shape[3]), dtype=torch.float32)


@torch.library.custom_op("stepgraph::batch_norm_statistics", mutates_args=())
def _statistics(
    x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> list[Tensor]:
    """The batch's mean, 1/deviation and weight/deviation as one tensor, and the running two."""
    saved, new_mean, new_variance = results = _statistics_results(x)
    x, weight, mean, variance = map(dense, (x, weight, mean, variance))
    scratch = _scratch(x)
    extension().batch_norm_statistics(
        *_launch_arguments(x, (), False, saved=saved),
        *map(address, (weight, mean, variance, new_mean, new_variance)),
        *(momentum, eps, address(scratch), stream(x.device)),
    )
    return results


@_statistics.register_fake
def _statistics_results(x: Tensor, *rest: Any) -> list[Tensor]:
    channels = x.shape[3]
    return [x.new_empty(size, dtype=torch.float32) for size in ((3, channels), channels, channels)]


@torch.library.custom_op("stepgraph::batch_norm_apply", mutates_args=())
def _apply(
    x: Tensor,
    residual: Tensor | None,
    saved: Tensor,
    bias: Tensor,
    silu: bool,
    relu: bool,
    pool: Sequence[int],
) -> list[Tensor]:
    y, alive, picked, position = results = _apply_results(x, relu, pool)
    x, saved, bias = map(dense, (x, saved, bias))
    residual = None if residual is None else dense(residual)
    inputs = {"residual": residual, "saved": saved, "bias": bias}
    outputs = {"y": y, "alive": alive, "picked": picked, "position": position}
    operands = _launch_arguments(x, pool, silu, **inputs, **outputs)
    extension().batch_norm_apply(*operands, stream(x.device))
    return results


@_apply.register_fake
def _apply_results(x: Tensor, *rest: Any) -> list[Tensor]:
    *_, relu, pool = rest
    shape = _result_shape(x, pool)
    return [
        x.new_empty(shape),
        room(x, relu, (*shape[:3], x.shape[3] // 8), torch.uint8),
        room(x, bool(pool), shape, x.dtype),
        room(x, bool(pool), shape, torch.uint8),
    ]


@torch.library.custom_op("stepgraph::batch_norm_backward", mutates_args=())
def _backward(
    x: Tensor,
    bias: Tensor,
    saved: Tensor,
    alive: Tensor,
    picked: Tensor,
    position: Tensor,
    cotangents: Sequence[Tensor],
    silu: bool,
    pool: Sequence[int],
    needs_x: bool,
    gate: bool,
) -> list[Tensor]:
    dx, gated, dweight, dbias = results = _backward_results(x, pool, needs_x, gate)
    x, bias, dy, *others = map(dense, (x, bias, *cotangents))
    dy2 = others[0] if others else None
    kept = {"saved": saved, "alive": alive, "picked": picked, "position": position}
    scratch = _scratch(x)
    extension().batch_norm_backward(
        *_launch_arguments(x, pool, silu, bias=bias, **kept),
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
