"""Which values of a lowered graph take memory, and when."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import items, value_type
from stepgraph._ir.op import Op

from .graph import LoweredGraph
from .passes.rematerialize import saved_values
from .previews import Preview, previews
from .segments import segments_of
from .values import StridedType, base, is_alias, is_barrier, producer, readers


@dataclass(frozen=True)
class Allocation:
    value: Node
    nbytes: int
    first: int  # the positions of the nodes during which it lives
    last: int


def allocations(graph: LoweredGraph) -> list[Allocation]:
    """Those of a run, which leaves out its inputs."""
    position, direct = {node: index for index, node in enumerate(graph.nodes)}, previews(graph)
    inlined = _inlined(graph)
    holders = inlined | {node for node, told in direct.items() if told.keeps_inputs}
    last: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        # What a fused op or a bucket reads must last as long as that does.
        until = last.get(node, position[node]) if node in holders else position[node]
        for owner in map(base, node.all_input_nodes) if not is_alias(node) else ():
            last[owner] = max(last.get(owner, 0), until)
    return [
        Allocation(node, nbytes, position[producer(node)], last.get(node, position[node]))
        for node in graph.nodes
        if node.op == "call_function" and base(node) is node and node not in inlined
        if (nbytes := _nbytes(graph, node, direct))
    ]


def at_peak(found: Collection[Allocation]) -> tuple[int, list[Allocation]]:
    """The position at which the most memory is taken, and what takes it."""
    changes = [0] * (max((each.last for each in found), default=0) + 2)
    for each in found:
        changes[each.first] += each.nbytes
        changes[each.last + 1] -= each.nbytes
    totals = list(itertools.accumulate(changes))
    peak = totals.index(max(totals))
    return peak, [each for each in found if each.first <= peak <= each.last]


def _inlined(graph: LoweredGraph) -> set[Node]:
    """Values that exist only inside generated kernels, and the calls that give them."""
    kept, found = set(saved_values(graph)), set[Node]()
    for segment in segments_of(graph):
        kept.update(segment.outputs)
        for node in (n for n in segment.own if is_generated(producer(n).target) and n not in kept):
            if all(is_generated(producer(reader).target) for reader in readers(node)):
                found.add(node)
    return {node for node in found if found.issuperset(items(node).values())}


def _nbytes(graph: LoweredGraph, node: Node, direct: Mapping[Node, Preview]) -> int:
    if producer(node) in direct and isinstance(producer(node).target, Op):
        return direct[node].nbytes if node in direct else 0
    found = value_type(node)
    if not isinstance(found, tuple) or is_generated(node.target) or is_barrier(node):
        return graph.nbytes(node)
    unread = (type for index, type in enumerate(found) if index not in items(node))
    return sum(t.nbytes(graph.context.dims) for t in unread if isinstance(t, StridedType))
