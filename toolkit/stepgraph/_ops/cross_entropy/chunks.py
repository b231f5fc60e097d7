"""How the implementations of a head avoid keeping its logits.

A *head* is a kernel that takes `(x, weight, bias, target, cotangents, needs, *options)`. It returns
each row's loss and normalizer and, given their cotangents, the gradients of x, the weight and the
bias that `needs` asks for. It works through chunks of rows, and holds one chunk's logits at a time.

The forward calls it without cotangents, and the backward again with them. That would repeat a
matmul, but unless the cotangents depend on the losses, `lowering.py` drops the first call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.state.variables import round_up
from stepgraph._ops.kernels import room

Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

CHUNK_BYTES = 2**29
# Each chunk reads the weight twice, and reads and writes its gradient. Beside the products of this
# many rows that costs little.
FEWEST_ROWS = 4096
_TILE_ROWS = 256


def chunks(x: Tensor, weight: Tensor) -> list[slice]:
    """Of about equal size, the largest first. There is one even without rows."""
    most = max(FEWEST_ROWS, CHUNK_BYTES // (len(weight) * x.element_size()))
    if len(x) <= most:
        return [slice(0, len(x))]
    size = round_up(-(-len(x) // -(-len(x) // most)), min(_TILE_ROWS, most))
    return [slice(start, start + size) for start in range(0, len(x), size)]


def results_of(
    x: Tensor, weight: Tensor, needs: Sequence[bool], normalizers: bool = False
) -> Results:
    return (
        room(x, True, x.shape[:1], torch.float32),
        room(x, normalizers, x.shape[:1], torch.float32),
        room(x, needs[0], x.shape, x.dtype),
        room(x, needs[1], weight.shape, x.dtype),
        room(x, needs[2], weight.shape[:1], x.dtype),
    )


def token_losses(
    head: Callable[..., Results], *arguments: Any, normalizers: bool = False
) -> tuple[Tensor, ...]:
    """The results of `linear_token_losses`, from a head's four tensors and its options."""
    found: tuple[Tensor, ...] = _Head.apply(*arguments[:4], head, arguments[4:], normalizers)
    return found


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, ctx.head, ctx.options, normalizers = arguments
        ctx.save_for_backward(*tensors)
        losses, normalizer, *_ = ctx.head(*tensors, [], [False] * 3, *ctx.options)
        return (losses, normalizer, normalizer * normalizer) if normalizers else (losses,)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        needs, given = ctx.needs_input_grad[:3], [c.contiguous() for c in cotangents]
        gradients = ctx.head(*ctx.saved_tensors, given, needs, *ctx.options)[2:]
        return *(g if need else None for g, need in zip(gradients, needs, strict=True)), *[None] * 4
