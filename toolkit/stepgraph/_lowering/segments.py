"""The parts of a lowered graph that are compiled, and which of them are the same code.

Only whole tensors pass between segments. A view costs nothing, so each makes those that it reads.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import is_item, operand, value_type
from stepgraph._ir.ordering import inputs_first

from .graph import LoweredGraph
from .values import StridedType, is_alias, is_barrier, producer, spelling, stretch

_MOST_LEFT = 4  # ops on scalars, as in the assignments after an update


@dataclass(frozen=True)
class Segment:
    own: list[Node]
    nodes: list[Node]  # those, with the views and constants that they read
    inputs: list[Node]
    outputs: list[Node]
    key: Hashable  # segments with equal keys can run the same code

    @property
    def is_compiled(self) -> bool:
        return is_worth_compiling(self.own)


def is_worth_compiling(ops: Sequence[Node]) -> bool:
    """Calls of kernels leave the compiler nothing to do, and a few ops on scalars very little."""
    generated = [node for node in ops if is_generated(node.target)]
    values = (value_type(x) for node in generated for x in (node, *node.all_input_nodes))
    return len(generated) > _MOST_LEFT or any(getattr(x, "shape", None) != () for x in values)


def is_free(node: Node) -> bool:
    """Whether it belongs to whichever segments read it. `as_strided` depends on its input's
    place in memory, so it stays with that."""
    if is_item(node):
        return is_free(operand(node))
    is_relative = node.target is not torch.ops.aten.as_strided.default
    return node.op == "get_attr" or (is_alias(node) and is_relative)


def segments_of(graph: LoweredGraph) -> list[Segment]:
    found = map(segment_of, graph.segments())
    return [segment for segment in found if segment.nodes]


def segment_of(run: Sequence[Node]) -> Segment:
    """`run` is a run of consecutive calls."""
    own = [node for node in run if not (is_free(node) or is_barrier(producer(node)))]
    members = set(own)

    def made_here(node: Node) -> list[Node]:
        views = filter(is_free, node.all_input_nodes)
        return [n for n in views if n.target is not stretch or operand(n) in members]

    def is_read_elsewhere(node: Node) -> bool:
        return any(is_read_elsewhere(u) if is_free(u) else u not in members for u in node.users)

    nodes = inputs_first(own, made_here)
    numbers = {node: number for number, node in enumerate(nodes)}
    inputs = list({n: None for node in nodes for n in node.all_input_nodes if n not in numbers})
    numbers |= {node: -1 - number for number, node in enumerate(inputs)}
    outputs = [node for node in own if is_read_elsewhere(node)]
    calls = tuple(spelling(node, numbers.__getitem__) for node in nodes)
    key = calls, tuple(map(input_type, inputs)), tuple(numbers[node] for node in outputs)
    return Segment(own, nodes, inputs, outputs, key)


def input_type(node: Node) -> StridedType:
    """Compiled code is given an address, so the offset does not matter to it."""
    return dataclasses.replace(value_type(node), offset=0)  # type: ignore[type-var, return-value]
