"""Passes of the lowering by which all ranks that hold a weight give it the same update."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from stepgraph._compat.tensors import copy_all
from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import Role, info, is_item, value_type
from stepgraph._ir.op import Op, arguments, is_random
from stepgraph._ir.ordering import reachable
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import DATA, TENSOR
from stepgraph._ir.types import TensorType
from stepgraph._lowering.previews import Collective, Preview, preview
from stepgraph._lowering.registry import MeshPass, mesh_pass
from stepgraph._ops.optim import flat
from stepgraph._ops.optim.bucket import Bucket

from .varying import joins_data_ranks


@mesh_pass
class BroadcastDraws(MeshPass):
    """Draws that reach the weights past the reduction, as gradient noise does, are one rank's."""

    after = ("GatherWholeTensors",)

    def rewrite(self, body: Body, context: Context) -> str:
        draws = _draws_after_reduction(body) if context.mesh.size(DATA) > 1 else []
        for draw in draws:
            several = not isinstance(value_type(draw), TensorType)
            for value in filter(is_item, list(draw.users)) if several else [draw]:
                _pass_through(body, value, flat.from_first_rank, DATA)
        return f"{len(draws)} draws" if draws else ""


@mesh_pass
class BroadcastWholeGradients(MeshPass):
    """Each rank of a tensor group computes the gradient of a whole parameter; the first's counts.

    They differ in their last bits, through atomics and kernels tuned on each rank, and nothing
    else would ever pull the copies back together.
    """

    after = ("GatherWholeTensors", "BroadcastDraws")

    def rewrite(self, body: Body, context: Context) -> str:
        if TENSOR not in body.axes or not body.trains():
            return ""
        whole = {name for name, v in body.variables.items() if v.split_axis != TENSOR}
        buckets = 0
        for pack in body.graph.find_nodes(op="call_function", target=flat.pack):
            members = body.buffers[arguments(pack)["buffer"]].members
            if members[0] in whole:
                _pass_through(body, pack, bucket_of_first_rank)
                buckets += 1
            whole.difference_update(members)
        loose = dict.fromkeys(node for n, node in body.table(Table.RAW).items() if n in whole)
        for gradient in loose:
            _pass_through(body, gradient, flat.from_first_rank, TENSOR)
        return f"{buckets} buckets, {len(loose)} gradients" if buckets or loose else ""


# Not registered, since no program or file holds it.
@functools.partial(Op, direct=True, infer=lambda bucket: bucket)
def bucket_of_first_rank(context: Context, bucket: Bucket) -> Bucket:
    layout, dtype = context.layout(bucket.buffer, None), context.buffers[bucket.buffer].dtype
    joined = torch.empty(layout.size, dtype=dtype, device=context.device)
    members = [
        joined[at:][:count] for at, count in zip(layout.offsets, layout.counts, strict=False)
    ]
    copy_all(members, list(bucket.data))
    group = collectives.process_group(context.mesh, TENSOR)
    torch.distributed.broadcast(joined, group=group, group_src=0)
    return dataclasses.replace(bucket, data=members)


@preview(bucket_of_first_rank)
def _preview(context: Context, bucket: Bucket) -> Preview:
    size, dtype = context.layout(bucket.buffer, None).size, context.buffers[bucket.buffer].dtype
    sent = Collective("broadcast", str(TensorType(dtype, (size,))), context.mesh.size(TENSOR))
    return Preview([sent], bucket, size * dtype.itemsize)


def _pass_through(body: Body, value: Node, target: Op, *args: Any) -> None:
    """Make the readers of `value` read `target(value, *args)`."""
    users = list(value.users)
    with body.graph.inserting_after(value):
        shared = body.graph.call_function(target, (value, *args))
    shared.meta.update(value.meta)
    for user in users:
        user.replace_input_with(value, shared)


def _draws_after_reduction(body: Body) -> list[Node]:
    late = (n for n in body.graph.nodes if n.op == "call_function")
    draws = [n for n in late if info(n).role in (Role.GRADIENT, Role.UPDATE) and is_random(n)]
    if not draws:
        return []
    homes = body.homes()
    trained = {homes[name].name if name in homes else name for name in body.parameters()}
    stored = [pair for table in ASSIGNMENTS for pair in body.table(table).items()]

    def sources(node: Node) -> Iterable[Node]:
        if node.op == "placeholder":
            return (value for name, value in stored if name == info(node).name)
        return () if joins_data_ranks(node) else node.all_input_nodes

    roots = (value for name, value in body.table(Table.UPDATES).items() if name in trained)
    reaching = reachable(roots, sources)
    return [draw for draw in draws if draw in reaching]
