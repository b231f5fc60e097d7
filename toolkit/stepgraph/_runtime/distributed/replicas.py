"""Which state differs between data ranks, and how copies of a weight are kept from differing."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from stepgraph._compat.tensors import copy_all
from stepgraph._ir import collectives
from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.mesh import DATA, EXPERT, TENSOR, Mesh, data_axis
from stepgraph._ir.nodes import Role, info, is_item, value_type
from stepgraph._ir.op import Op, arguments, is_random
from stepgraph._ir.ordering import reachable
from stepgraph._ir.placement import Partial, Placements, Varying
from stepgraph._ir.types import TensorType
from stepgraph._ops.optim import flat, gradients
from stepgraph._ops.optim.bucket import Bucket

from .parts import give_whole_tensors


def joins_data_ranks(node: Node) -> bool:
    """Whether it is a collective whose result is the same on all data ranks."""
    if node.target is flat.from_first_rank:
        return str(node.args[1]) != TENSOR
    return node.target in (gradients.all_reduce, flat.reduce_scatter)


def bound_placements(body: Body, mesh: Mesh) -> dict[str, Placements]:
    """Each variable's declared placements, with its flat buffer's and those that runs give it."""
    homes, found = body.homes(), {}
    varying = _varying(body) if mesh.world_size > 1 else set()
    for name, variable in body.variables.items():
        home, placements = homes.get(variable.graph_name), variable.placements
        if home and mesh.size(home.shard_axis) > 1:
            placements |= home.placements
        elif name in varying and not placements.find(Partial):
            placements |= {data_axis(variable.split_axis): Varying()}
        found[name] = placements
    return found


def _varying(body: Body) -> set[str]:
    """The variables that a rank's own feeds or draws can reach without passing a reduction."""
    readers = body.placeholders()
    found = {name for name, v in body.variables.items() if v.placements.find(Partial)}
    assignments = [pair for table in ASSIGNMENTS for pair in body.table(table).items()]
    draws = [n for n in body.graph.nodes if n.op == "call_function" and is_random(n)]

    def unreduced_users(node: Node) -> Iterable[Node]:
        return (user for user in node.users if not joins_data_ranks(user))

    while True:
        sources = [readers[name] for name in (*body.feeds, *found) if name in readers]
        local = reachable([*sources, *draws], unreduced_users)
        more = {name for name, value in assignments if value in local} - found
        if not more:
            break
        found |= more
    packed = (body.buffers[name].members for name in found if name in body.buffers)
    return set(body.logical_names((found - body.buffers.keys()).union(*packed)))


def kept_alike(body: Body, mesh: Mesh) -> Body:
    """The body in which all ranks that hold a weight give it the same update, to the bit."""
    shares_draws = mesh.size(DATA) > 1 and _draws_after_reduction(body)
    if not (shares_draws or (body.trains() and body.axes.keys() & {TENSOR, EXPERT})):
        return body
    body = body.copy()
    give_whole_tensors(body)
    if shares_draws:
        _share_draws(body)
    if TENSOR in body.axes:
        _share_whole_gradients(body)
    return body


def _share_draws(body: Body) -> None:
    """Draws that reach the weights past the reduction, as gradient noise does, are one rank's."""
    for draw in _draws_after_reduction(body):
        several = not isinstance(value_type(draw), TensorType)
        for value in filter(is_item, list(draw.users)) if several else [draw]:
            _pass_through(body, value, flat.from_first_rank, DATA)


def _share_whole_gradients(body: Body) -> None:
    """Each rank of a tensor group computes the gradient of a whole parameter; the first's counts.

    They differ in their last bits, through atomics and kernels tuned on each rank, and nothing
    else would ever pull the copies back together.
    """

    def is_whole(name: str) -> bool:
        return name in body.variables and body.variables[name].split_axis != TENSOR

    packed: set[str] = set()
    for pack in body.graph.find_nodes(op="call_function", target=flat.pack):
        members = body.buffers[arguments(pack)["buffer"]].members
        packed.update(members)
        if is_whole(members[0]):
            _pass_through(body, pack, _SHARE_BUCKET)
    raw = body.table(Table.RAW)
    for gradient in dict.fromkeys(raw[n] for n in raw if is_whole(n) and n not in packed):
        _pass_through(body, gradient, flat.from_first_rank, TENSOR)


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


# Not registered, since no program or file holds it.
_SHARE_BUCKET = Op(bucket_of_first_rank, direct=True, infer=lambda bucket: bucket)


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
