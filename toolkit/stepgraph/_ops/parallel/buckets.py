"""Passes of the lowering on the buckets of gradients that are reduce-scattered."""

from __future__ import annotations

import functools
import math
from collections import deque

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.context import Context
from stepgraph._ir.nodes import operand
from stepgraph._ir.op import Op, arguments
from stepgraph._ir.types import HALF_DTYPES, TensorType
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.previews import Preview, preview
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import base, readers, strided_type
from stepgraph._ops.optim.bucket import Bucket
from stepgraph._ops.optim.flat import flat_accumulate, pack, reduce_scatter, scales_in_transfer
from stepgraph._ops.optim.previews import ONE_TENSOR

aten = torch.ops.aten
# Whole gradients may take as much as so many average buckets, which is about a transformer layer's,
# or else so many bytes.
_MOST_WHOLE, _MOST_BYTES = 4, 2**28


@lowered_pass
class MultiplyIntoBuckets(LoweredPass):
    """Let the matmul that gives all of a bucket's gradients write them in fp32, as they travel.

    That saves writing them in half precision, and a pass that reads and widens them.
    """

    stage = Stage.TRANSFERS

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for bucket in graph.calls(pack):
            if product := _sole_product(graph, bucket):
                operands = *product.args, torch.float32
                wide = graph.emit(product, aten.mm.dtype, *operands)
                bucket.target, bucket.args = as_one_bucket, (wide, bucket.args[1])
                count += 1
        return f"{count} buckets are not copied" if count else ""


def _sole_product(graph: LoweredGraph, bucket: Node) -> Node | None:
    context, (gradients, buffer) = graph.context, arguments(bucket).values()
    product, (transfer, *others) = base(gradients[0]), bucket.users or [bucket]
    if others or transfer.target is not reduce_scatter or product.target is not aten.mm.default:
        return None
    shard, found = arguments(transfer)["shard"], strided_type(product)
    layout, members = context.layout(buffer, shard), context.members(buffer)
    lies_so = all(
        base(gradient) is product
        and strided_type(gradient).offset == offset
        and strided_type(gradient).is_contiguous(context.dims)
        and not member.order
        for gradient, member, offset in zip(gradients, members, layout.offsets, strict=False)
    )
    fills = found.dtype in HALF_DTYPES and math.prod(found.shape_at(context.dims)) == layout.size
    is_alone = readers(product) == {bucket} and context.buffers[buffer].dtype == torch.float32
    fits = lies_so and fills and is_alone and scales_in_transfer(context, buffer, shard)
    return product if fits else None


# No program or file holds the ops below, so they are not registered.
@functools.partial(Op, direct=True, infer=lambda x, buffer: TensorType(x.dtype, (x.numel(),)))
def as_one_bucket(gradients: Tensor, buffer: str) -> Bucket:
    return Bucket(buffer, gradients.view(-1))


@preview(as_one_bucket)
def _as_one_bucket(buffer: str) -> Preview:
    return Preview(result=Bucket(buffer, ONE_TENSOR), keeps_inputs=True)


@lowered_pass
class ReleaseBuckets(LoweredPass):
    """Wait for the oldest reduce-scatter when the next bucket needs its room, so that whole
    gradients never pile up, and each has about a layer's backward to travel in."""

    stage = Stage.TRANSFERS
    after = ("MultiplyIntoBuckets",)

    def rewrite(self, graph: LoweredGraph) -> str:
        size = graph.context.mesh.size
        transfers = [n for n in graph.nodes if n.target is reduce_scatter]
        transfers = [n for n in transfers if size(arguments(n)["shard"]) > 1]
        mean = sum(map(graph.nbytes, transfers)) / max(len(transfers), 1)
        under_way, count, room = deque[Node](), 0, max(_MOST_WHOLE * mean, _MOST_BYTES)
        for transfer in transfers:
            while under_way and sum(map(graph.nbytes, (*under_way, transfer))) > room:
                oldest, made = under_way.popleft(), _maker(transfer)
                count += _release(graph, oldest, made if oldest < made else transfer)
            under_way.append(transfer)
        return f"{count} of {len(transfers)} buckets are freed during the backward" if count else ""


def _maker(transfer: Node) -> Node:
    """The op that takes the memory of the whole bucket."""
    bucket = operand(transfer)
    return operand(bucket) if bucket.target is as_one_bucket else transfer


def _release(graph: LoweredGraph, transfer: Node, place: Node) -> bool:
    users = sorted(transfer.users)
    if not users or users[0] < place:
        return False
    if len(users) == 1 and users[0].target is flat_accumulate and users[0].args[2] is None:
        place.prepend(users[0])  # then not even the shard is kept
        return True
    finished = graph.emit(place, finish_reduction, transfer)
    for user in users:
        user.replace_input_with(transfer, finished)
    return True


@functools.partial(Op, direct=True, infer=lambda bucket: bucket)
def finish_reduction(context: Context, bucket: Bucket) -> Bucket:
    bucket.spans(context, bucket.axis)
    return bucket


@preview(finish_reduction)
def _finish_reduction(context: Context, bucket: Bucket) -> Preview:
    size = context.layout(bucket.buffer, bucket.axis).shard_size
    return Preview(result=bucket, nbytes=size * context.buffers[bucket.buffer].dtype.itemsize)
