"""The ops at the borders of a tensor-parallel region, and those that draw random numbers in one.

Outside a region all ranks of the tensor axis hold the same, whole value, and its whole gradient.
Inside, each has a *part*: index i of dimension `dim` belongs to rank (i // block) % ranks.

    op             forward       backward
    enter_region   nothing       all-reduce
    leave_region   all-reduce    nothing
    take_part      slice         all-gather
    join_parts     all-gather    slice

Shoeybi et al., "Megatron-LM" (2019), call the first two f and g.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.dispatch import STAND_IN_FOR
from stepgraph._ir.op import op
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import TENSOR, Mesh
from stepgraph._ir.parallel.placement import Shard
from stepgraph._ir.parallel.streams import own_stream

Map = Callable[[Tensor], Tensor]


class _Border(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Map, backward: Map) -> Tensor:
        ctx.backward_map = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_map(cotangent), None, None


def crossing(x: Tensor, forward: Map, backward: Map) -> Tensor:
    result: Tensor = _Border.apply(x, forward, backward)
    return result


def _summed(mesh: Mesh) -> Map:
    return lambda x: collectives.all_reduce(x, mesh, TENSOR)


def own_part(
    whole: Tensor,
    mesh: Mesh,
    dim: int,
    block: int,
    sections: Sequence[int] = (),
    axis: str = TENSOR,
) -> Tensor:
    return Shard(dim, block, None, tuple(sections)).part(whole, mesh.rank(axis), mesh.size(axis))


def _joined(part: Tensor, mesh: Mesh, shard: Shard, axis: str) -> Tensor:
    return shard.whole(collectives.all_gather(part, mesh, axis)).contiguous()


@op()
def enter_region(context: Context, x: Tensor) -> Tensor:
    """`x` itself. Each rank's use of it gives only a term of its gradient."""
    return crossing(x, Tensor.detach, _summed(context.mesh))


@op()
def leave_region(context: Context, term: Tensor, bias: Tensor | None = None) -> Tensor:
    """The sum of the ranks' terms, plus `bias` once."""
    total = crossing(term, _summed(context.mesh), Tensor.detach)
    return total if bias is None else total + bias.to(total.dtype)


@op()
def take_part(
    context: Context,
    whole: Tensor,
    dim: int,
    block: int,
    sections: Sequence[int] = (),
    axis: str = TENSOR,
) -> Tensor:
    mesh, shard = context.mesh, Shard(dim, block, whole.shape[dim], tuple(sections))
    return crossing(
        whole,
        lambda x: own_part(x, mesh, dim, block, sections, axis).clone(
            memory_format=torch.contiguous_format
        ),
        lambda cotangent: _joined(cotangent, mesh, shard, axis),
    )


@op()
def join_parts(
    context: Context,
    part: Tensor,
    dim: int,
    block: int,
    length: int,
    sections: Sequence[int] = (),
    axis: str = TENSOR,
) -> Tensor:
    mesh = context.mesh
    return crossing(
        part,
        lambda x: _joined(x, mesh, Shard(dim, block, length, tuple(sections)), axis),
        lambda cotangent: own_part(cotangent, mesh, dim, block, sections, axis),
    )


def _draws_own_part(x: Tensor) -> bool:
    """GPU kernels draw just their part, from the rank's own stream.

    The CPU and float64, which are there to check results, draw the whole mask from the shared
    stream and keep a part of it. They then drop the very elements that the unsharded model drops.
    """
    return (STAND_IN_FOR.get() or x.device.type) == "cuda" and x.dtype != torch.float64


def _whole_mask_dropout(x: Tensor, p: float, mesh: Mesh, dim: int, block: int) -> Tensor:
    shape = list(x.shape)
    shape[dim] *= mesh.size(TENSOR)
    # A mask may be drawn in memory order, so lay the whole out as the part is.
    order = tuple(range(x.dim())) if x.is_contiguous() else x.dim_order()
    ones = x.new_ones([shape[d] for d in order]).permute(*map(order.index, range(x.dim())))
    return x * own_part(torch.native_dropout(ones, p, True)[0], mesh, dim, block)


@op(dropout="p")
def sharded_dropout(context: Context, x: Tensor, p: float, dim: int, block: int) -> Tensor:
    """Dropout of a part, with a mask that is independent of the other ranks'."""
    if not p:
        return x.clone()
    if not _draws_own_part(x):
        return _whole_mask_dropout(x, p, context.mesh, dim, block)
    with own_stream(x.device):
        return torch.native_dropout(x, p, True)[0]


@op(dropout="dropout_p", precision="half")
def sharded_attention(
    context: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dim: int,
    block: int,
) -> Tensor:
    """`scaled_dot_product_attention` on a part of the heads, with dropout as in sharded_dropout."""

    def attend() -> Tensor:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    if not dropout_p:
        return attend()
    if _draws_own_part(query):
        with own_stream(query.device):
            return attend()
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query.to(wide) @ key.to(wide).mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_flag = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_flag else scores + attn_mask
    weights = torch.ops.aten._safe_softmax(scores, -1)  # zeros where a whole row is masked
    dropped = _whole_mask_dropout(weights, dropout_p, context.mesh, dim, block)
    return (dropped @ value.to(wide)).to(dtype)
