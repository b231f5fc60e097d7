"""The rotary position embedding, on the one matrix that holds query, key and value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32

from .kernels import DTYPE_CODES, address, dense, extension, stream, use_kernel


@op()
def rotary(context: Context, packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Each of the first `heads` heads in `[batch, positions, columns]`, with the halves a and b,
    becomes `[a, b] * cos + [-b, a] * sin`. The angles are `[batch or 1, positions, head width]`."""
    _check_shapes(packed, cos, sin, heads)
    width, compute = cos.shape[2], at_least_fp32(packed.dtype)
    cos, sin = cos.to(compute), sin.to(compute)
    obstacle = f"the heads' width {width} is not a multiple of 16" if width % 16 else ""
    if cos.requires_grad or sin.requires_grad:
        obstacle = "its angles are trained"
    if use_kernel(context, "rotary", packed.dtype, obstacle=obstacle):
        return _Rotary.apply(packed, cos, sin, heads)
    turned, rest = packed.split([heads * width, packed.shape[2] - heads * width], 2)
    x = turned.to(compute).unflatten(2, (heads, width))
    low, high = x.split(width // 2, 3)
    y = x * cos.unsqueeze(2) + torch.cat([-high, low], 3) * sin.unsqueeze(2)
    return torch.cat([y.flatten(2).to(packed.dtype), rest], 2)


def _check_shapes(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> None:
    """The kernel trusts these, and a program may come from a file."""
    if packed.dim() == cos.dim() == 3 and cos.shape == sin.shape:
        (batches, positions, columns), (given, angles, width) = packed.shape, cos.shape
        whole = width > 0 and width % 2 == columns % width == 0 and 0 < heads <= columns // width
        if whole and given in (1, batches) and angles == positions:
            return
    raise ValueError("its operands do not fit together")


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
    """For a compiled step, which knows when nothing else reads x."""
    turned = dense(x)
    x.copy_(_launch(turned, turned, cos, sin, heads, backward))  # nothing, unless x was not dense


_turn.register_fake(lambda x, *_: x.new_empty(x.shape))
