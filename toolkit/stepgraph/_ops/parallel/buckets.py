"""A bucket of gradients is whole until its reduce-scatter ends, and then only a shard."""

from __future__ import annotations

import functools
from collections import deque

from torch.fx import Node

from stepgraph._ir.context import Context
from stepgraph._ir.op import Op, arguments
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.previews import Preview, preview, previews
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._ops.optim.bucket import Bucket
from stepgraph._ops.optim.flat import flat_accumulate, reduce_scatter

# The backward waits for the oldest transfer when the next would go beyond both of these.
_MOST_UNDER_WAY, _MOST_BYTES = 2, 2**28


@lowered_pass
class ReleaseBuckets(LoweredPass):
    """Wait for each reduce-scatter a few buckets later, so that whole gradients never pile up."""

    stage = Stage.TRANSFERS

    def rewrite(self, graph: LoweredGraph) -> str:
        size = graph.context.mesh.size
        transfers = [n for n in graph.nodes if n.target is reduce_scatter]
        transfers = [n for n in transfers if size(arguments(n)["shard"]) > 1]
        told, count = previews(graph) if transfers else {}, 0
        under_way = deque[Node]()
        for transfer in transfers:
            under_way.append(transfer)
            while len(under_way) > _MOST_UNDER_WAY and (
                sum(told[each].nbytes for each in under_way) > _MOST_BYTES
            ):
                count += _release(graph, under_way.popleft(), transfer)
        return f"{count} of {len(transfers)} buckets are freed during the backward" if count else ""


def _release(graph: LoweredGraph, transfer: Node, place: Node) -> bool:
    readers = sorted(transfer.users)
    if not readers or readers[0] < place:
        return False
    if len(readers) == 1 and readers[0].target is flat_accumulate and readers[0].args[2] is None:
        place.prepend(readers[0])  # then not even the shard is kept
        return True
    finished = graph.emit(place, finish_reduction, transfer)
    for reader in readers:
        reader.replace_input_with(transfer, finished)
    return True


# Not registered, since no program or file holds it.
@functools.partial(Op, direct=True, infer=lambda bucket: bucket)
def finish_reduction(context: Context, bucket: Bucket) -> Bucket:
    bucket.spans(context, bucket.axis)
    return bucket


@preview(finish_reduction)
def _preview(context: Context, bucket: Bucket) -> Preview:
    size = context.layout(bucket.buffer, bucket.axis).shard_size
    return Preview(result=bucket, nbytes=size * context.buffers[bucket.buffer].dtype.itemsize)
