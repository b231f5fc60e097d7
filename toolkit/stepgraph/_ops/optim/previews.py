"""The collectives and the memory of the ops on flat buffers, as a lowered program shows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stepgraph._ir.context import Context
from stepgraph._ir.parallel.mesh import DATA, WORLD, replica_axis
from stepgraph._ir.state.variables import copy_name
from stepgraph._ir.types import TensorType
from stepgraph._lowering.previews import Collective, Preview, preview

from . import flat
from .bucket import Bucket
from .formula import flat_update
from .fused import FUSED
from .rules import Rule
from .shards import spanning

ONE_TENSOR = torch.empty(0, device="meta")  # stands for the data of a bucket that is flat already


@preview(flat.pack)
def _pack(buffer: str) -> Preview:
    return Preview(result=Bucket(buffer, []), keeps_inputs=True)


@preview(flat.as_bucket)
def _as_bucket(context: Context, buffer: str) -> Preview:
    return Preview(result=Bucket(buffer, ONE_TENSOR, context.buffers[buffer].shard_axis))


@preview(flat.reduce_scatter)
def _reduce_scatter(context: Context, bucket: Bucket, axis: str, shard: str | None) -> Preview:
    mesh, layout = context.mesh, context.layout(bucket.buffer, shard)
    dtype = context.buffers[bucket.buffer].dtype
    whole, own = (str(TensorType(dtype, (size,))) for size in (layout.size, layout.shard_size))
    collectives = [Collective("all_reduce", whole, mesh.size(axis))]
    count = layout.size
    if shard and mesh.size(shard) > 1 < mesh.size(axis):
        count += layout.shard_size
        collectives = [Collective("reduce_scatter", whole, mesh.size(shard))]
        if mesh.size(shard) < mesh.size(axis):
            collectives.append(Collective("all_reduce", own, mesh.size(replica_axis(shard))))
    if bucket.data is ONE_TENSOR and flat.scales_in_transfer(context, bucket.buffer, shard):
        nbytes = layout.shard_size * dtype.itemsize
        return Preview(collectives, Bucket(bucket.buffer, [], shard), nbytes, keeps_inputs=True)
    travels = mesh.size(DATA) > 1 or mesh.size(axis) > 1
    nbytes = count * dtype.itemsize if travels else 0
    return Preview(collectives, Bucket(bucket.buffer, [], shard), nbytes, keeps_inputs=not travels)


@preview(flat.member)
def _member(context: Context, buffer: str, index: int) -> Preview:
    found = context.members(buffer)[index].type
    return Preview(nbytes=found.numel() * found.dtype.itemsize)


@preview(flat.flat_norm)
def _norm(context: Context, buckets: Sequence[Bucket]) -> Preview:
    pairs = {(each.axis, context.members(each.buffer)[0].split_axis): None for each in buckets}
    sizes = (context.mesh.size(axis) for pair in pairs for axis in pair)
    return Preview([Collective("all_reduce", "the norm", ranks) for ranks in sizes])


@preview(flat_update)
def _update(context: Context, buffer: str, shard: str | None, copy: Any) -> Preview:
    return Preview(_gathers(context, buffer, shard, copy))


def _register(rule: Rule) -> None:
    @preview(FUSED[rule])
    def fused(context: Context, buffers: Sequence[str], shard: Any, copies: Any) -> Preview:
        sums = ["the norm"]
        if rule.adapts and spanning(context, buffers, shard):
            sums.append("the norms of tensors that span ranks")
        rows = zip(buffers, shard, copies, strict=True)
        gathers = (each for row in rows for each in _gathers(context, *row))
        return Preview(
            [*(Collective("all_reduce", s, context.mesh.size(WORLD)) for s in sums), *gathers]
        )


for _rule in FUSED:
    _register(_rule)


def _gathers(context: Context, buffer: str, axis: str | None, copy: Any) -> list[Collective]:
    masters = context.buffers[buffer]
    read = context.buffers[copy_name(buffer, copy.dtype)] if copy else masters
    if read.shard_axis:
        return []
    dtype = copy.dtype if copy and masters.shard_axis else masters.dtype
    whole = TensorType(dtype, (context.layout(buffer, axis).size,))
    return [Collective("all_gather", str(whole), context.mesh.size(axis))]
