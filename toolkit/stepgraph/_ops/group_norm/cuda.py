"""`fused_group_norm` by the kernels of `triton_channels.py`.

They make two passes over the images each way: sums for each channel, and then an elementwise map.
What lies between has a number for each channel of each image, and is left to generated kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import TRITON_KERNEL, blocks_to_fill, dense, triton_op

from . import fused_group_norm

CHANNELS_OF_BLOCK = 64


def _unsupported(x: Tensor) -> str:
    return "" if isinstance(x.shape[1], int) else "the number of channels varies"


@fused_group_norm.implementation(TRITON_KERNEL, unsupported=_unsupported)
def _by_kernel(
    x: Tensor,
    offset: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    groups: int,
    eps: float,
    activation: str | None,
    dtype: torch.dtype,
) -> Tensor:
    vectors = (
        (x.new_full((), neutral) if vector is None else vector).float().expand(x.shape[:2])
        for vector, neutral in ((offset, 0), (weight, 1), (shift, 0))
    )
    pixels = x.permute(0, 2, 3, 1).contiguous()
    y: Tensor = _GroupNorm.apply(pixels, *vectors, groups, eps, activation, dtype)
    return y.permute(0, 3, 1, 2)


def _group_mean(x: Tensor, groups: int) -> Tensor:
    """For each channel, the mean over its group."""
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)


class _GroupNorm(torch.autograd.Function):
    """On [batch, height, width, channels]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, offset: Tensor, weight: Tensor, shift: Tensor, *rest: Any
    ) -> Tensor:
        (ctx.groups, eps, ctx.activation, dtype), count = rest, x.shape[1] * x.shape[2]
        # Around the first pixel, which keeps the variance accurate.
        first, second = (_sums(x, None, [], None).sum(1) / count).unbind(1)
        mean = x[:, 0, 0] + first
        center = _group_mean(mean + offset, ctx.groups) - offset
        spread = (second - first * first).clamp(min=0) + (mean - center).square()
        rstd = torch.rsqrt(_group_mean(spread, ctx.groups) + eps)
        terms = center, rstd * weight, shift
        ctx.save_for_backward(x, mean, rstd, *terms)
        return _map(x, None, terms, ctx.activation, dtype)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, rstd, *terms = ctx.saved_tensors
        (center, scale, _), count, g = terms, x.shape[1] * x.shape[2], cotangent.contiguous()
        sums, products = _sums(x, g, terms, ctx.activation).sum(1).unbind(1)
        slope = -rstd * rstd * _group_mean(scale * products, ctx.groups) / count
        constant = -_group_mean(scale * sums, ctx.groups) / count
        of_x = _map(x, g, [*terms, slope, constant], ctx.activation, x.dtype)
        of_offset = scale * sums + count * ((mean - center) * slope + constant)
        return of_x, of_offset, products * rstd, sums, *[None] * 4


def _parts(x: Tensor) -> Any:
    """The blocks that share an image's pixels."""
    others = x.shape[0] * -(-x.shape[3] // CHANNELS_OF_BLOCK)
    return torch.sym_max(1, blocks_to_fill(x.device, 20) // torch.sym_max(1, others))


@triton_op("stepgraph::channel_sums")
def _sums(x: Tensor, g: Tensor | None, terms: Sequence[Tensor], activation: str | None) -> Tensor:
    """`[batch, parts, 2, channels]`"""
    from .triton_channels import launch

    partials = _sums_result(x)
    launch(dense(x), g if g is None else dense(g), [*map(dense, terms)], activation, partials, None)
    return partials


@_sums.register_fake
def _sums_result(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], _parts(x), 2, x.shape[3]), dtype=torch.float32)


@triton_op("stepgraph::channel_map")
def _map(
    x: Tensor, g: Tensor | None, terms: Sequence[Tensor], activation: str | None, dtype: torch.dtype
) -> Tensor:
    from .triton_channels import launch

    y = x.new_empty(x.shape, dtype=dtype)
    launch(dense(x), g if g is None else dense(g), [*map(dense, terms)], activation, None, y)
    return y


_map.register_fake(lambda x, g, terms, activation, dtype: x.new_empty(x.shape, dtype=dtype))
