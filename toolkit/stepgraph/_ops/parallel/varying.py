"""Finds the state that comes to differ between the data ranks."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from stepgraph._ir.body import ASSIGNMENTS, Body
from stepgraph._ir.op import is_random
from stepgraph._ir.ordering import reachable
from stepgraph._ir.parallel.mesh import TENSOR, Mesh, data_axis
from stepgraph._ir.parallel.placement import Partial, Placements, Varying
from stepgraph._ops.optim import flat, gradients

from .statistics import sum_over_ranks


def joins_data_ranks(node: Node) -> bool:
    """Whether it is a collective whose result is the same on all data ranks."""
    if node.target is flat.from_first_rank:
        return str(node.args[1]) != TENSOR
    return node.target in (gradients.all_reduce, flat.reduce_scatter, sum_over_ranks)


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
