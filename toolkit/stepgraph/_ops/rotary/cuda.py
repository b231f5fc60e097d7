"""`rotary` by the kernel of csrc/rotary."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import (
    DTYPE_CODES,
    address,
    dense,
    extension,
    stream,
)

from . import rotary


def _unsupported(cos: Tensor, sin: Tensor) -> str:
    if cos.requires_grad or sin.requires_grad:
        return "its angles are trained"
    width = cos.shape[2]
    return f"the heads' width {width} is not a multiple of 16" if width % 16 else ""


@rotary.implementation(unsupported=_unsupported)
def _by_kernel(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    return _Rotary.apply(packed, cos.float(), sin.float(), heads)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.heads = heads
        return _turn(packed, cos, sin, heads, False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _turn(cotangent, *ctx.saved_tensors, ctx.heads, True), None, None, None


def _launch(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor, heads: int, backward: bool) -> Tensor:
    tensors, width = (x, y, dense(cos), dense(sin)), cos.shape[2]
    operands = extension().Rotary(
        *map(address, tensors),
        DTYPE_CODES[x.dtype],
        *(x.shape[:2].numel(), cos.shape[:2].numel(), x.shape[2] // width, heads, width),
    )
    extension().rotary(operands, backward, stream(x.device))
    return y


@torch.library.custom_op("stepgraph::rotary", mutates_args=())
def _turn(x: Tensor, cos: Tensor, sin: Tensor, heads: int, backward: bool) -> Tensor:
    return _launch(dense(x), x.new_empty(x.shape), cos, sin, heads, backward)


@torch.library.custom_op("stepgraph::rotary_in_place", mutates_args=["x"])
def _turn_in_place(x: Tensor, cos: Tensor, sin: Tensor, heads: int, backward: bool) -> None:
    """For RotateInPlace, which knows when nothing else reads x."""
    turned = dense(x)
    x.copy_(_launch(turned, turned, cos, sin, heads, backward))  # nothing, unless x was not dense


_turn.register_fake(lambda x, *_: x.new_empty(x.shape))
