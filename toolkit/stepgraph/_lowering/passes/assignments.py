"""Assignments of state stand at the end of a run, where each would be a launch of its own."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection

import torch
from torch.fx import Node

from stepgraph._ir.nodes import is_item, operand
from stepgraph._lowering.graph import LoweredGraph, Origin
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import (
    base,
    is_elementwise,
    is_kernel_of_ours,
    producer,
    strided_type,
    written_by,
)

aten = torch.ops.aten
_SMALL = 4096  # elements: copying so few takes no longer than the launch


def _is_assignment(node: Node) -> bool:
    return node.target is aten.copy_.default and operand(node).op == "placeholder"


@lowered_pass
class AssignEarly(LoweredPass):
    """Move each assignment up to the last use of the old value.

    It then joins the kernel that computes the new value, and frees that value's memory.
    """

    stage = Stage.ORDER

    def rewrite(self, graph: LoweredGraph) -> str:
        last_read: dict[Node, Node] = {}
        count = 0
        for node in graph.nodes:
            if _is_assignment(node):
                state = operand(node)
                holder = graph.places[state][0] if state in graph.places else state
                latest = max(operand(node, 1), *(last_read.get(n, n) for n in (state, holder)))
                while latest.next.op == "placeholder" or is_item(latest.next):
                    latest = latest.next
                if latest.next is not node:
                    latest.append(node)
                    count += 1
            for used in node.all_input_nodes:
                last_read[base(used)] = max(node, last_read.get(base(used), node))
        return f"{count} assignments moved up" if count else ""


@lowered_pass
class GatherSmallAssignments(LoweredPass):
    """Assign small state, such as batch norms' statistics and counts, in one launch at the end of
    its segment, unless the assignment can join a generated kernel that runs anyway."""

    stage = Stage.LAUNCHES

    def rewrite(self, graph: LoweredGraph) -> str:
        written = {owner for node in graph.nodes for owner in written_by(node)}
        count = launches = 0
        for segment in graph.segments():
            groups: dict[torch.dtype, dict[Node, list[Node]]] = {}
            inside, end = set(segment), segment[-1].next
            readers = defaultdict[Node, set[Node]](set)
            for node in itertools.filterfalse(is_kernel_of_ours, segment):
                for source in node.all_input_nodes:
                    if base(node) is not base(source):  # a view reads nothing
                        readers[base(source)].add(node)
            for node in filter(_is_assignment, segment):
                state, chain = strided_type(operand(node)), _chain(node, inside)
                # Inductor may fuse another reader of the state into the launch, and there it races.
                is_private = readers[operand(node)] <= {node, *chain}
                is_small = 0 < state.numel() <= _SMALL
                if is_small and is_private and _stands_alone(node, chain, written):
                    groups.setdefault(state.dtype, {})[node] = chain
            for chains in (group for group in groups.values() if len(group) > 1):
                for step in itertools.chain(*chains.values()):
                    end.prepend(step)
                states, sources = map(list, zip(*(node.args for node in chains), strict=True))
                together = graph.emit(end, aten._foreach_copy_.default, states, sources)
                together.meta["origin"] = Origin("assign")
                for node in chains:
                    graph.graph.erase_node(node)
                count, launches = count + len(chains), launches + 1
        return f"{count} assignments take {launches} launches" if count else ""


def _chain(assignment: Node, segment: Collection[Node]) -> list[Node]:
    """In order, the elementwise ops that serve nothing but the assignment."""
    members, pending = {assignment}, [operand(assignment, 1)]
    while pending:
        node = pending.pop()
        is_private = node in segment and node not in members and members.issuperset(node.users)
        if is_private and is_elementwise(node):
            members.add(node)
            pending += node.all_input_nodes
    return sorted(members - {assignment})


def _stands_alone(assignment: Node, chain: list[Node], written: Collection[Node]) -> bool:
    """Whether it reads only its own state, scalars, and what our kernels have left in memory."""
    read = {source for node in (*chain, assignment) for source in node.all_input_nodes}
    return all(
        base(source) not in written
        and (is_kernel_of_ours(producer(source)) or (chain and not strided_type(source).shape))
        for source in read.difference(chain, [operand(assignment)])
    )
