"""`norm_rotary` by the kernels of `triton_heads.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.kernels import TRITON_KERNEL, blocks_to_fill, dense, room, triton_op

from . import norm_rotary

BLOCKS_ON_EACH = 12  # multiprocessor, in the backward
_MOST_COLUMNS = 2**14  # of the queries, which a block holds in its registers


def _unsupported(cos: Tensor | None, sin: Tensor | None, heads: Sequence[int], width: int) -> str:
    if any(angles is not None and angles.requires_grad for angles in (cos, sin)):
        return "its angles are trained"
    return f"the heads are over {_MOST_COLUMNS} wide" if max(heads) * width > _MOST_COLUMNS else ""


@norm_rotary.implementation(TRITON_KERNEL, unsupported=_unsupported)
def _by_kernel(
    packed: Tensor,
    weights: Sequence[Tensor | None],
    shifts: Sequence[Tensor | None],
    cos: Tensor | None,
    sin: Tensor | None,
    heads: Sequence[int],
    width: int,
    eps: float | None,
    rms: bool,
    across_heads: bool,
    interleaved: bool,
) -> Tensor:
    options = list(heads), width, eps, rms, across_heads, interleaved
    return _NormRotary.apply(packed, *weights, *shifts, cos, sin, options)


class _NormRotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, *rest: Any) -> Tensor:
        *tensors, ctx.options = rest
        linear = ctx.options[2] is None and not any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(None if linear else packed, *tensors)
        return _forward(packed, tensors, *ctx.options)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (packed, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad[1:5]
        of_packed, *partials = _backward(cotangent, packed, tensors, needs, *ctx.options)
        of_vectors = (
            column_sums(rows, vector.shape[0], vector.dtype) if need else None
            for rows, vector, need in zip(partials, tensors, needs, strict=False)
        )
        return of_packed, *of_vectors, None, None, None


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else dense(tensor) for tensor in tensors]


@triton_op("stepgraph::norm_rotary")
def _forward(
    packed: Tensor,
    tensors: Sequence[Tensor | None],
    heads: Sequence[int],
    width: int,
    eps: float | None,
    rms: bool,
    across: bool,
    interleaved: bool,
) -> Tensor:
    """The `tensors` are two weights, two shifts, cos and sin."""
    from .triton_heads import forward

    y, options = packed.new_empty(packed.shape), (heads, width, eps, rms, across, interleaved)
    forward(dense(packed), y, _dense(tensors), *options)
    return y


_forward.register_fake(lambda packed, *_: packed.new_empty(packed.shape))


@triton_op("stepgraph::norm_rotary_backward")
def _backward(
    cotangent: Tensor,
    packed: Tensor | None,
    tensors: Sequence[Tensor | None],
    needs: Sequence[bool],
    heads: Sequence[int],
    width: int,
    eps: float | None,
    rms: bool,
    across: bool,
    interleaved: bool,
) -> list[Tensor]:
    """The gradient of `packed`, and partial sums of those of the weights and shifts."""
    from .triton_heads import backward

    results = _backward_results(cotangent, packed, tensors, needs)
    options = heads, width, eps, rms, across, interleaved
    backward(dense(cotangent), _dense([packed])[0], results, _dense(tensors), *options)
    return results


@_backward.register_fake
def _backward_results(
    cotangent: Tensor, packed: Any, tensors: Sequence[Any], needs: Sequence[bool], *_: Any
) -> list[Tensor]:
    blocks = blocks_to_fill(cotangent.device, BLOCKS_ON_EACH)
    partials = (
        room(cotangent, need, need and (blocks, vector.shape[0]), torch.float32)
        for vector, need in zip(tensors, needs, strict=False)
    )
    return [cotangent.new_empty(cotangent.shape), *partials]
