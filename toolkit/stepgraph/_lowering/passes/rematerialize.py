"""Elementwise ops cost nothing where they join a kernel that runs anyway, while a value that is
kept must be written, held and read. Inductor makes use of that only within a segment."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable

import networkx
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import Role, info, is_computation
from stepgraph._lowering.graph import LoweredGraph, typed
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import (
    base,
    byte_text,
    is_alias,
    is_elementwise,
    is_tensor,
    readers,
    written_by,
)

_DISTANT = 64  # nodes; Inductor orders nearer ones itself


@lowered_pass
class Rematerialize(LoweredPass):
    """Choose the values that the backward keeps by a minimum cut, as torch's partitioner does."""

    stage = Stage.MEMORY

    def rewrite(self, graph: LoweredGraph) -> str:
        written = {owner for node in graph.nodes for owner in written_by(node)}
        forward = (node for node in graph.nodes if info(node).role is Role.FORWARD)
        cheap = {node for node in forward if _is_cheap(node, written)}
        wanted = [node for node in graph.nodes if node in cheap and _late_readers(node)]
        again = _behind_minimum_cut(graph, wanted, cheap) if wanted else set()
        if not again:
            return ""
        before = saved_bytes(graph)
        recompute(graph, again)
        graph.prune()
        saving = byte_text(before - saved_bytes(graph))
        return f"{len(again)} elementwise ops run again, and the backward keeps {saving} less"


@lowered_pass
class DelayElementwise(LoweredPass):
    """Move an elementwise op down to its one distant reader, if its inputs are no larger.

    The fp32 copy of a tied head's gradient, for one, then does not exist all through the backward.
    """

    stage = Stage.ORDER

    def rewrite(self, graph: LoweredGraph) -> str:
        written = {owner for node in graph.nodes for owner in written_by(node)}
        position, count = {node: index for index, node in enumerate(graph.nodes)}, 0
        for node in reversed(graph.nodes):
            reader, *others = node.users or [node]
            if others or position[reader] - position[node] < _DISTANT or is_alias(reader):
                continue
            sources = set(map(base, node.all_input_nodes))
            if not (_is_cheap(node, written) and is_generated(reader.target)):
                continue
            # State may be overwritten on the way.
            is_small = sum(map(graph.nbytes, sources)) <= graph.nbytes(node)
            if is_small and all(source.op != "placeholder" for source in sources):
                reader.prepend(node)
                position[node], count = position[reader], count + 1
        return f"{count} ops moved down to their readers" if count else ""


def saved_values(graph: LoweredGraph) -> list[Node]:
    """The tensors that the forward computes and the backward reads."""
    made = (n for n in graph.nodes if n.op == "call_function" and info(n).role is Role.FORWARD)
    return [node for node in made if is_tensor(node) and not is_alias(node) and _late_readers(node)]


def saved_bytes(graph: LoweredGraph) -> int:
    return sum(map(graph.nbytes, saved_values(graph)))


def _late_readers(node: Node) -> list[Node]:
    return [reader for reader in readers(node) if info(reader).role is Role.BACKWARD]


def _is_cheap(node: Node, written: Collection[Node]) -> bool:
    tensors = (node, *node.all_input_nodes)
    return is_elementwise(node) and all(base(tensor) not in written for tensor in tensors)


def _behind_minimum_cut(
    graph: LoweredGraph, wanted: Iterable[Node], cheap: Collection[Node]
) -> set[Node]:
    """The ops to run again. A value is an edge, whose capacity is what it costs to keep."""
    network, pending = networkx.DiGraph(), list[Node]()
    alone = (is_computation(n) and not (is_alias(n) or is_generated(n.target)) for n in graph.nodes)
    calls_before = dict(zip(graph.nodes, itertools.accumulate(map(int, alone)), strict=True))

    def is_kept_anyway(node: Node) -> bool:
        if node not in cheap:
            return node.op != "call_function" or bool(_late_readers(node))
        return not all(is_generated(reader.target) for reader in _late_readers(node))

    def is_written(node: Node) -> bool:
        """A residual is, since a matmul runs before its last reader. Were its terms kept in its
        place, the last layer's backward would add up all layers' again, and hold them."""
        if node not in cheap or not all(is_generated(reader.target) for reader in readers(node)):
            return True
        early = (reader for reader in readers(node) if info(reader).role is Role.FORWARD)
        return any(calls_before[reader] > calls_before[node] for reader in early)

    def add(node: Node) -> None:
        if (node, "in") not in network:
            cost = graph.nbytes(node) * (1 if is_written(node) else 2)
            network.add_edge((node, "in"), (node, "out"), capacity=cost)
            pending.append(node)

    for node in wanted:
        if not is_kept_anyway(node):
            add(node)
            network.add_edge((node, "out"), "backward")
    while pending:
        node = pending.pop()
        if node not in cheap:
            network.add_edge("forward", (node, "in"))
            continue
        for source in map(base, node.all_input_nodes):
            if not is_kept_anyway(source):
                add(source)
                network.add_edge((source, "out"), (node, "in"))
    # Layers are joined only through the two ends, and many small cuts are faster than a large one.
    ends, again = {"forward", "backward"}, set[Node]()
    network.add_nodes_from(ends)
    for part in networkx.weakly_connected_components(network.subgraph(network.nodes - ends)):
        _, (_, behind) = networkx.minimum_cut(
            network.subgraph(part | ends).copy(), "forward", "backward"
        )
        again |= {node for node, side in behind - ends if side == "in"}
    return again


def recompute(graph: LoweredGraph, again: Collection[Node]) -> None:
    """Each copy stands just before its first reader in the backward."""
    copies: dict[Node, Node] = {}

    def late_form(node: Node, reader: Node) -> Node:
        if base(node) not in again:
            return node
        if node not in copies:
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: late_form(n, reader))
            with graph.graph.inserting_before(reader):
                copy = copies[node] = graph.graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
            name = info(node).name and f"{info(node).name}@again"
            about = dataclasses.replace(info(reader), name=name)
            typed(copy, node.meta["type"]).meta.update(info=about, origin=reader.meta["origin"])
        return copies[node]

    for reader in graph.nodes:
        if info(reader).role is Role.BACKWARD and not is_alias(reader):
            for source in reader.all_input_nodes:
                if base(source) in again:
                    reader.replace_input_with(source, late_form(source, reader))
