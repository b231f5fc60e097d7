"""`fused_group_norm` by the kernels of `triton_channels.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.kernels import TRITON_KERNEL, dense, room, triton_op

from . import fused_group_norm

_LARGEST_GROUP = 4096  # channels, which a block holds side by side


def _unsupported(x: Tensor, groups: int) -> str:
    if not isinstance(x.shape[1], int):
        return "the number of channels varies"
    is_large = x.shape[1] // groups > _LARGEST_GROUP
    return f"a group has over {_LARGEST_GROUP} channels" if is_large else ""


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
    pixels = x.permute(0, 2, 3, 1).contiguous()
    y: Tensor = _GroupNorm.apply(pixels, offset, weight, shift, groups, eps, activation, dtype)
    return y.permute(0, 3, 1, 2)


class _GroupNorm(torch.autograd.Function):
    """On [batch, height, width, channels]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        *vectors, ctx.groups, eps, ctx.activation, dtype = rest
        y, statistics = _forward(x, vectors, ctx.groups, eps, ctx.activation, dtype)
        ctx.save_for_backward(x, statistics, *vectors)
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, statistics, *vectors), needs = ctx.saved_tensors, ctx.needs_input_grad[1:4]
        operands = x, cotangent.contiguous(), statistics, vectors
        of_x, *of_images = _backward(*operands, needs, ctx.groups, ctx.activation)
        of_vectors = (
            _gradient_of(vector, rows) if need else None
            for vector, rows, need in zip(vectors, of_images, needs, strict=True)
        )
        return of_x, *of_vectors, *[None] * 4


def _gradient_of(vector: Tensor, of_images: Tensor) -> Tensor:
    if vector.dim() == 1:
        return column_sums(of_images, vector.shape[0], vector.dtype)
    return of_images.to(vector.dtype)


@triton_op("stepgraph::group_norm_forward")
def _forward(
    x: Tensor,
    vectors: Sequence[Tensor | None],
    groups: int,
    eps: float,
    activation: str | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The `vectors` are the offset, the weight and the shift."""
    from .triton_channels import launch

    y, statistics = _forward_results(x, dtype)
    launch(dense(x), None, y, statistics, vectors, [None] * 3, groups, eps, activation)
    return y, statistics


@_forward.register_fake
def _forward_results(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    statistics = x.new_empty((x.shape[0], 3, x.shape[3]), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=rest[-1]), statistics


@triton_op("stepgraph::group_norm_backward")
def _backward(
    x: Tensor,
    cotangent: Tensor,
    statistics: Tensor,
    vectors: Sequence[Tensor | None],
    needs: Sequence[bool],
    groups: int,
    activation: str | None,
) -> list[Tensor]:
    """The gradient of x, and each image's part of those of the vectors."""
    from .triton_channels import launch

    of_x, *of_vectors = results = _backward_results(x, needs, groups, activation)
    operands = dense(x), dense(cotangent), of_x, dense(statistics), vectors, of_vectors
    launch(*operands, groups, 0.0, activation)
    return results


@_backward.register_fake
def _backward_results(x: Tensor, *rest: Any) -> list[Tensor]:
    of_images = (room(x, need, (x.shape[0], x.shape[3]), torch.float32) for need in rest[-3])
    return [x.new_empty(x.shape), *of_images]
