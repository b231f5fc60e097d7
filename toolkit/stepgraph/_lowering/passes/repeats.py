"""Finds the blocks that repeat, by what they compute, and makes a segment of each.

Equal segments are compiled once, so a deep model takes about as long as a shallow one.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import Role, info, is_item, value_type
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.segments import is_free, segment_of, segments_of
from stepgraph._lowering.values import base, boundary, is_barrier, is_tensor, producer, written_by

aten = torch.ops.aten
# Starting a compilation takes about as long as compiling this many more ops, with their views.
COMPILATION_COST = 12
_SHORTEST = 6  # ops in a block; shorter ones are taken several at a time
_PERIODS_TRIED = 24


@dataclass(frozen=True)
class _Repeat:
    """The ops from `start` to `end` repeat with this period."""

    start: int
    end: int
    period: int

    @property
    def saved(self) -> int:
        return ((self.end - self.start) // self.period - 1) * self.period


@lowered_pass
class CutAtRepeats(LoweredPass):
    """Put a boundary between the repetitions of a block, where it parts the least fused work."""

    stage = Stage.SEGMENTS

    def rewrite(self, graph: LoweredGraph) -> str:
        calls = (node for node in graph.nodes if node.op == "call_function")
        ops = [node for node in calls if not (is_free(node) or is_item(node) or is_barrier(node))]
        kinds: dict[Hashable, int] = {}
        tokens = np.array([kinds.setdefault(_kind(node), len(kinds)) for node in ops])
        repeats = _repeats(tokens)
        if not repeats:
            return ""
        costs = _cut_costs(graph, ops)
        places = {place for repeat in repeats for place in _cheapest_cuts(repeat, costs)}
        cuts = [ops[place] for place in sorted(places) if 0 < place < len(ops) and costs[place]]
        if not (cuts := _worthwhile(graph, cuts)):
            return ""
        for node in cuts:
            graph.emit(node, boundary)
        found = segments_of(graph)
        distinct = {segment.key: len(segment.own) for segment in found if segment.is_compiled}
        compiled = f"{sum(distinct.values())} of {sum(len(segment.own) for segment in found)} ops"
        return f"{len(found)} segments need {len(distinct)} compilations, of {compiled}"


def _kind(node: Node) -> Hashable:
    """Literals are left out, so that layers which differ in a window still line up."""
    return node.target, value_type(node), len(node.all_input_nodes)


def _repeats(tokens: NDArray[np.int64]) -> list[_Repeat]:
    """Those that save the most, and do not overlap."""
    order = np.argsort(tokens, kind="stable")
    gaps = np.diff(order)[np.diff(tokens[order]) == 0]  # from each op to the next of its kind
    # The ops of a block that are alone of their kind lie a period from their next.
    common = [int(gap) for gap, _ in Counter(gaps.tolist()).most_common(_PERIODS_TRIED)]
    periods = sorted({gap * -(-_SHORTEST // gap) for gap in common})
    free, found = np.ones(len(tokens), dtype=bool), list[_Repeat]()
    while True:
        longest = (_longest(tokens, free, period) for period in periods if period < len(tokens))
        best = max(longest, key=lambda repeat: repeat.saved, default=None)
        if best is None or best.saved <= 2 * COMPILATION_COST:
            return found
        found.append(best)
        free[best.start : best.end] = False


def _longest(tokens: NDArray[np.int64], free: NDArray[np.bool_], period: int) -> _Repeat:
    same = (tokens[:-period] == tokens[period:]) & free[:-period] & free[period:]
    starts, ends = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2).T
    if not len(starts):
        return _Repeat(0, 0, period)
    best = np.argmax(ends - starts)
    return _Repeat(int(starts[best]), int(ends[best]) + period, period)


def _cut_costs(graph: LoweredGraph, ops: Sequence[Node]) -> NDArray[np.float64]:
    """For a cut before each op, about the bytes that it adds to a run's traffic.

    It is 0 only where a barrier cuts already, and infinite where a cut is not possible.
    """
    position = {node: index for index, node in enumerate(ops)}
    last_fused: dict[Node, int] = {}  # for each value, the last op that it could be fused into
    forbidden = np.zeros(len(ops) + 1, dtype=bool)
    for index, node in enumerate(ops):
        written = written_by(node)
        for value in map(base, node.all_input_nodes):
            maker = producer(value)
            if maker not in position:
                continue
            if value in written or not is_tensor(value):
                forbidden[position[maker] + 1 : index + 1] = True
            elif _could_fuse(maker, node):
                last_fused[value] = index
    changes = np.zeros(len(ops) + 1)
    for value, last in last_fused.items():
        changes[position[producer(value)] + 1] += graph.nbytes(value)
        changes[last + 1] -= graph.nbytes(value)
    costs = np.where(forbidden, np.inf, 1 + np.cumsum(changes))
    for run in graph.segments():
        if first := next((node for node in run if node in position), None):
            costs[position[first]] = 0
    return costs


def _could_fuse(maker: Node, reader: Node) -> bool:
    """What the backward reads of the forward crosses a cut wherever that lies."""
    is_near = (info(maker).role is Role.FORWARD) == (info(reader).role is Role.FORWARD)
    # A matmul takes in the sum that follows it.
    takes_sum = (maker.target, reader.target) == (aten.mm.default, aten.add.Tensor)
    return is_near and (takes_sum or (is_generated(maker.target) and is_generated(reader.target)))


def _cheapest_cuts(repeat: _Repeat, costs: NDArray[np.float64]) -> range:
    starts = range(repeat.start, repeat.start + repeat.period)
    choices = [range(start, repeat.end + 1, repeat.period) for start in starts]
    # Measured between two blocks, since the ends of the run have other neighbours.
    best = min(choices, key=lambda places: (np.median(costs[places]), -len(places)))
    return best if np.isfinite(costs[best]).all() else range(0)


def _worthwhile(graph: LoweredGraph, cuts: Sequence[Node]) -> list[Node]:
    """The cuts beside a piece whose code serves twice."""
    wanted, runs = set(cuts), list[list[list[Node]]]()
    for run in graph.segments():
        edges = [0, *(i for i, node in enumerate(run) if node in wanted), len(run)]
        runs.append([run[start:end] for start, end in itertools.pairwise(edges)])
    keys = {piece[0]: segment_of(piece).key for run in runs for piece in run if piece}
    uses = Counter(keys.values())
    pairs = (pair for run in runs for pair in itertools.pairwise(filter(None, run)))
    return [b[0] for a, b in pairs if max(uses[keys[a[0]]], uses[keys[b[0]]]) > 1]
