"""Sets apart the few ops that depend on the shape of a padded batch.

All others depend only on counted sizes, which take few values. So CUDA graphs of those serve
batches of any shape, and the ops that were set apart run before, between and after the graphs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import is_item, operand, value_type
from stepgraph._ir.op import Op
from stepgraph._ir.ordering import ancestors
from stepgraph._ir.parallel.streams import SWITCH
from stepgraph._ir.sizes import Size
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.segments import is_free
from stepgraph._lowering.values import (
    StridedType,
    base,
    boundary,
    draws,
    is_barrier,
    is_tensor,
    producer,
    written_by,
)

_SHORTEST = 24  # ops; fewer are not worth a graph of their own
_FEW = 400  # ops, which the host launches in a few milliseconds
_MOST_GRAPHS = 6  # of one run. More are a sign that every layer depends on the shape


@lowered_pass
class CutAtPaddedShapes(LoweredPass):
    """Put boundaries around the ops that read the batch's sizes, and mark them `uncaptured`."""

    stage = Stage.SEGMENTS

    def rewrite(self, graph: LoweredGraph) -> str:
        shape = graph.fakes.symbols.keys() - set(graph.counted)
        if not shape or len(shape) == len(graph.fakes.symbols):
            return ""
        varying = _varying(graph, shape)
        early = _from_the_feeds(graph, varying)
        calls = [node for node in graph.nodes if node.op == "call_function"]
        ops = [n for n in sorted(calls, key=lambda n: n not in early) if not is_free(n)]
        outside = {node for node in ops if node in varying or node in early}
        for is_outside, run in _runs(ops, outside):
            if not is_outside and len(run) < _SHORTEST and not any(map(_is_bound, run)):
                outside.update(run)
        runs = _runs(ops, outside)
        graphs = sum(not is_outside for is_outside, _ in runs)
        if (
            graphs > _MOST_GRAPHS
            or len(outside) > max(_FEW, len(ops) // 2)
            or not _can_be_parted(runs)
        ):
            return ""
        copied = sum(map(graph.nbytes, _copied(ops, outside)))
        if graph.budget and copied > graph.budget.nbytes / 100:  # its plan leaves no room for them
            return ""
        first = next(n for n in graph.nodes if n.op != "placeholder" and n not in early)
        for node in [node for node in graph.nodes if node in early and node.op != "placeholder"]:
            first.prepend(node)
        for _, run in runs[1:]:
            graph.emit(run[0], boundary)
        for node in outside | varying:
            node.meta["uncaptured"] = True
        graph.uncaptured_dims = frozenset(shape)
        sizes = " and ".join(sorted(shape))
        return f"{len(outside)} of {len(ops)} ops run outside {graphs} CUDA graphs, for {sizes}"


def _varying(graph: LoweredGraph, shape: Collection[str]) -> set[Node]:
    """The ops that are given one of these sizes, or read or make a value that has one."""

    @functools.cache
    def reads(size: Size) -> bool:
        return not size.names.isdisjoint(shape)

    def mentions(value: Any) -> bool:
        if isinstance(value, StridedType):
            return mentions((value.shape, value.strides, value.offset))
        if isinstance(value, list | tuple):
            return any(map(mentions, value))
        return isinstance(value, Size) and reads(value)

    found, shaped = set[Node](), set[Node]()  # no graph can read the latter
    for node in graph.nodes[:-1]:
        is_shaped = mentions(value_type(node))
        if is_item(node):
            varies = operand(node) in found
        else:
            given = mentions((node.args, list(node.kwargs.values())))
            varies = is_shaped or given or not shaped.isdisjoint(node.all_input_nodes)
        if varies:
            found.add(node)
        if is_shaped or (varies and is_free(node)):  # each reader makes a view anew
            shaped.add(node)
    return found


def _from_the_feeds(graph: LoweredGraph, varying: Collection[Node]) -> set[Node]:
    """The work on feeds whose results do not vary, such as packed labels. It can go first."""
    written = {owner for node in graph.nodes for owner in written_by(node)}
    flat = {*graph.places, *(graph.inputs.get(name) for name in graph.context.buffers)}
    given = set[Node]()
    for node in graph.nodes[:-1]:
        can_move = node.op != "call_function" or is_free(node) or is_item(node)
        can_move = can_move or (_is_pure(node) and (node in varying or _is_light(node)))
        is_fixed = node not in written and node not in flat
        if can_move and is_fixed and given.issuperset(node.all_input_nodes):
            given.add(node)
    read = {
        base(x) for node in graph.nodes[:-1] if node not in varying for x in node.all_input_nodes
    }
    found = ancestors(node for node in given if node in varying and node in read)
    return found | {item for node in found for item in node.users if is_item(item)}


def _is_pure(node: Node) -> bool:
    return not (is_barrier(node) or draws(node) or written_by(node))


def _is_light(node: Node) -> bool:
    """Some ops on integers, such as cumsum and sort, are a library's."""
    types = (value_type(x) for x in node.all_input_nodes)
    on_floats = any(isinstance(x, StridedType) and x.dtype.is_floating_point for x in types)
    return is_generated(node.target) or not on_floats


def _is_bound(node: Node) -> bool:
    """Whether it must stay in a graph. Ranks may cut in different places, and NCCL needs all of
    them to launch a collective from a graph, or none to."""
    return is_barrier(node) and node.target is not boundary


def _runs(ops: Sequence[Node], outside: Collection[Node]) -> list[tuple[bool, list[Node]]]:
    return [(flag, list(run)) for flag, run in itertools.groupby(ops, outside.__contains__)]


def _copied(ops: Sequence[Node], outside: Collection[Node]) -> set[Node]:
    pairs = ((node, base(x)) for node in ops for x in node.all_input_nodes)
    return {x for n, x in pairs if x.op == "call_function" and (x in outside) != (n in outside)}


def _can_be_parted(runs: Sequence[tuple[bool, list[Node]]]) -> bool:
    """What crosses a cut is copied, so it must be a tensor that nothing goes on to write."""
    place = {node: number for number, (_, run) in enumerate(runs) for node in run}
    for number, (is_outside, run) in enumerate(runs):
        if (is_outside and any(map(_is_bound, run))) or sum(n.target is SWITCH for n in run) % 2:
            return False
        for node in run:
            for value in map(base, node.all_input_nodes):
                is_direct = isinstance(producer(value).target, Op)
                is_tied = is_direct or not is_tensor(value) or value in written_by(node)
                if is_tied and place.get(value, number) != number:
                    return False
    return True
