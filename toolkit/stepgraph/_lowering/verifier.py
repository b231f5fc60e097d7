"""Types what a pass has changed in a lowered graph, and checks that the graph is still valid."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.nodes import Info, describe, info, value_type

from .graph import LoweredGraph, has_changed
from .values import base, is_alias, is_barrier, strided_type, written_by

Interface = dict[str, Any]


def interface(graph: LoweredGraph) -> Interface:
    """What no pass may change: the types of the fetches, and which state is assigned."""
    types = dict(zip(graph.fetches, map(strided_type, graph.fetched), strict=True))
    found: Interface = {n: (t.dtype, t.shape_at(graph.context.dims)) for n, t in types.items()}
    state = (owner for node in graph.nodes for owner in written_by(node))
    return found | {f"{info(n).name} <-": True for n in state if n.op == "placeholder"}


def verify(graph: LoweredGraph, expected: Interface) -> None:
    _check_order_and_types(graph)
    _check_state_is_read_before_written(graph)
    found = interface(graph)
    if changed := [name for name in expected | found if expected.get(name) != found.get(name)]:
        raise StepgraphError(
            f"It changed what the run fetches or assigns: {listing(changed)}.",
            "keep the fetches' types and every assignment",
        )


def _check_order_and_types(graph: LoweredGraph) -> None:
    earlier: set[Node] = set()
    retyped: set[Node] = set()
    for node in graph.graph.nodes:
        sources = node.all_input_nodes
        if not earlier.issuperset(sources):
            late = next(source for source in sources if source not in earlier)
            cause = f"{describe(node)} reads {describe(late)}, which has not run before it."
            raise StepgraphError(cause, "emit each node after its inputs, in the same graph")
        earlier.add(node)
        if node.op != "call_function" or not (has_changed(node) or retyped.intersection(sources)):
            continue
        old = node.meta.get("type")
        node.meta.setdefault("info", Info())
        try:
            graph.retype(node)
        except Exception as error:  # torch's checks of fake tensors raise errors of every kind
            types = ", ".join(str(value_type(source)) for source in sources)
            reason = str(error).strip().partition("\n")[0]
            raise StepgraphError(
                f"{describe(node)} cannot take ({types}): {reason}",
                "give the op arguments of the dtypes, shapes and strides that it expects",
            ) from error
        if value_type(node) != old:
            retyped.add(node)


def _check_state_is_read_before_written(graph: LoweredGraph) -> None:
    """A program reads state as it is when the run starts. Direct ops look after themselves."""
    inputs, writers = graph.inputs, dict[Node, Node]()
    # A member that is assigned by itself as well has the last word, and may keep what it finds.
    assigned = {owner for node in graph.graph.nodes for owner in written_by(node)}
    holders = {member: flat for member, (flat, _) in graph.places.items() if member not in assigned}
    for node in graph.graph.nodes:
        if is_barrier(node):
            writers |= {
                inputs[name]: node for name in node.meta.get("overwrites", ()) if name in inputs
            }
            continue
        if is_alias(node):
            continue
        written = written_by(node)
        for owner in map(base, node.all_input_nodes) if writers else ():
            writer = writers.get(owner) or writers.get(holders.get(owner, owner))
            if writer and owner not in written:
                raise StepgraphError(
                    f"{describe(node)} reads {describe(owner)} after {describe(writer)} has "
                    "overwritten it.",
                    "move the read before the write, or read a copy",
                )
        writers |= {owner: node for owner in written if owner.op == "placeholder"}
