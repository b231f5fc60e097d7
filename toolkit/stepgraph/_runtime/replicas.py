"""Which state differs between data ranks, and how the weights are kept from differing."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.mesh import DATA
from stepgraph._ir.nodes import Role, info, is_item, value_type
from stepgraph._ir.op import is_random
from stepgraph._ir.ordering import reachable
from stepgraph._ir.types import TensorType
from stepgraph._ops import flat, gradients

_SAME_EVERYWHERE = (gradients.all_reduce, flat.reduce_scatter, flat.from_first_rank)


def per_rank_state(body: Body) -> set[str]:
    """The variables that a rank's own feeds or draws can reach without passing a reduction."""
    readers, found = body.placeholders(), {n for n, v in body.variables.items() if v.per_rank}
    assignments = [pair for table in ASSIGNMENTS for pair in body.table(table).items()]
    draws = [n for n in body.graph.nodes if n.op == "call_function" and is_random(n)]

    def unreduced_users(node: Node) -> Iterable[Node]:
        return (user for user in node.users if user.target not in _SAME_EVERYWHERE)

    while True:
        sources = [readers[name] for name in (*body.feeds, *found) if name in readers]
        local = reachable([*sources, *draws], unreduced_users)
        more = {name for name, value in assignments if value in local} - found
        if not more:
            break
        found |= more
    packed = (body.buffers[name].members for name in found if name in body.buffers)
    return set(body.with_guests((found - body.buffers.keys()).union(*packed)))


def with_shared_draws(body: Body) -> Body:
    """The body in which draws that reach the weights past the reduction are the first rank's.

    Noise added to the reduced gradient is one. Each rank's own would make the replicas drift apart.
    """
    if not _draws_after_reduction(body):
        return body
    body = body.copy()
    for draw in _draws_after_reduction(body):
        several = not isinstance(value_type(draw), TensorType)
        for value in filter(is_item, list(draw.users)) if several else [draw]:
            users = list(value.users)
            with body.graph.inserting_after(value):
                shared = body.graph.call_function(flat.from_first_rank, (value, DATA))
            shared.meta.update(value.meta)
            for user in users:
                user.replace_input_with(value, shared)
    return body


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
        return () if node.target in _SAME_EVERYWHERE else node.all_input_nodes

    roots = (value for name, value in body.table(Table.UPDATES).items() if name in trained)
    reaching = reachable(roots, sources)
    return [draw for draw in draws if draw in reaching]
