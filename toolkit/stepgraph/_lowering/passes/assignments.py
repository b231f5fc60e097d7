"""Assignments of state stand at the end of a run, where each would be a launch of its own."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph._ir.nodes import is_item, operand
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import base, is_kernel_of_ours, producer, strided_type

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
    """Assign the small results of our kernels, such as batch norms' statistics, in one launch at
    the end of their segment."""

    stage = Stage.LAUNCHES

    def rewrite(self, graph: LoweredGraph) -> str:
        count = launches = 0
        for segment in graph.segments():
            groups: dict[torch.dtype, list[Node]] = {}
            for node in filter(_is_assignment, segment):
                state = strided_type(operand(node))
                from_kernel = is_kernel_of_ours(producer(operand(node, 1)))
                if from_kernel and 0 < state.numel() <= _SMALL:
                    groups.setdefault(state.dtype, []).append(node)
            end = segment[-1].next
            for nodes in groups.values():
                states, sources = map(list, zip(*(node.args for node in nodes), strict=True))
                together = graph.emit(end, aten._foreach_copy_.default, states, sources)
                together.meta["origin"] = nodes[0].meta["origin"]
                for node in nodes:
                    graph.graph.erase_node(node)
                count, launches = count + len(nodes), launches + 1
        return f"{count} assignments take {launches} launches" if count else ""
