"""Finds the blocks that repeat, by what they compute, and makes a segment of each.

Equal segments are compiled once, so a deep model takes about as long as a shallow one.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import Role, info, is_item, value_type
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.segments import is_free, is_worth_compiling, segment_of, segments_of
from stepgraph._lowering.values import (
    base,
    boundary,
    is_barrier,
    is_elementwise,
    is_tensor,
    producer,
    readers,
    written_by,
)

aten = torch.ops.aten
# A compilation waits for its kernels, and so takes about as long as this many more ops in one.
_COMPILATION_COST = 50
_SHORTEST = 6  # ops in a block; shorter ones are taken several at a time
_PERIODS_TRIED = 24
_FEWEST_TRIMMED = 12  # calls and results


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
    after = ("CutAtPaddedShapes",)

    def rewrite(self, graph: LoweredGraph) -> str:
        calls = (node for node in graph.nodes if node.op == "call_function")
        ops = [node for node in calls if not (is_free(node) or is_item(node) or is_barrier(node))]
        kinds: dict[Hashable, int] = {}
        tokens = np.array([kinds.setdefault(_kind(node), len(kinds)) for node in ops])
        repeats = _repeats(tokens)
        if not repeats:
            return ""
        costs, planner, cuts = _cut_costs(graph, ops), _Planner(graph), set[Node]()
        for repeat in repeats:
            places = _cheapest_cuts(repeat, costs)
            # Neighbours may differ in what `_kind` leaves out, and yet pairs of them be equal.
            options = [[], places, places[::2], places[1::2]]
            found = ({ops[i] for i in each if i < len(ops) and costs[i]} for each in options)
            cuts = min((cuts | more for more in found), key=planner.cost)
        if not (cuts := planner.without_idle(cuts)):
            return ""
        cuts |= planner.trims(cuts).intersection(itertools.compress(ops, np.isfinite(costs)))
        for node in sorted(cuts):
            graph.emit(node, boundary)
        segments = segments_of(graph)
        distinct = {segment.key: len(segment.own) for segment in segments if segment.is_compiled}
        ops_text = f"{sum(distinct.values())} of {sum(len(each.own) for each in segments)} ops"
        return f"{len(distinct)} of {len(segments)} segments are compiled, with {ops_text}"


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
        if best is None or best.saved < _COMPILATION_COST:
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
            # An op on lists takes in their elementwise makers, and so saves a launch for each.
            is_gathered = node.target is aten._foreach_copy_.default and is_elementwise(maker)
            is_tied = value in written and not _is_writable_elsewhere(value, node)
            if is_tied or is_gathered or not is_tensor(value):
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


def _is_writable_elsewhere(value: Node, writer: Node) -> bool:
    """Generated code may give two of its results one memory, and Inductor copies an input that
    is written through a view."""
    return not is_generated(producer(value).target) and value in writer.all_input_nodes


def _could_fuse(maker: Node, reader: Node) -> bool:
    """What the backward reads of the forward crosses a cut wherever that lies."""
    is_near = (info(maker).role is Role.FORWARD) == (info(reader).role is Role.FORWARD)
    # A matmul takes in the sum that follows it.
    takes_sum = (maker.target, reader.target) == (aten.mm.default, aten.add.Tensor)
    return is_near and (takes_sum or (is_generated(maker.target) and is_generated(reader.target)))


def _gains_from_compiling(node: Node) -> bool:
    return is_generated(producer(node).target) or any(_could_fuse(node, n) for n in readers(node))


def _cheapest_cuts(repeat: _Repeat, costs: NDArray[np.float64]) -> range:
    starts = range(repeat.start, repeat.start + repeat.period)
    choices = [range(start, repeat.end + 1, repeat.period) for start in starts]
    # Measured between two blocks, since the ends of the run have other neighbours.
    best = min(choices, key=lambda places: (np.median(costs[places]), -len(places)))
    return best if np.isfinite(costs[best]).all() else range(0)


class _Planner:
    """Tells how long compiling would take with cuts before some nodes."""

    def __init__(self, graph: LoweredGraph) -> None:
        self._runs = [[node for node in run if not is_free(node)] for run in graph.segments()]
        self._known: dict[tuple[Node, Node], Hashable] = {}

    def cost(self, cuts: Collection[Node]) -> int:
        """In ops."""
        pieces = [piece for run in self._pieces(cuts) for piece in run]
        distinct = dict(zip(self._keys(pieces), pieces, strict=True)).values()
        compiled = filter(is_worth_compiling, distinct)
        return sum(_COMPILATION_COST + len(ops) for ops in compiled)

    def without_idle(self, cuts: Collection[Node]) -> set[Node]:
        """A cut between two pieces that each occur once only costs a compilation."""
        runs = self._pieces(cuts)
        pieces = [piece for run in runs for piece in run]
        keys = dict(zip((piece[0] for piece in pieces), self._keys(pieces), strict=True))
        uses = Counter(keys.values())
        pairs = (pair for run in runs for pair in itertools.pairwise(run))
        return {b[0] for a, b in pairs if max(uses[keys[a[0]]], uses[keys[b[0]]]) > 1}

    def trims(self, cuts: Collection[Node]) -> set[Node]:
        """Cuts that spare the compiler the kernels at the ends of a piece that occurs once."""
        pieces, found = [piece for run in self._pieces(cuts) for piece in run], set[Node]()
        uses = Counter(keys := self._keys(pieces))
        for piece in (piece for piece, key in zip(pieces, keys, strict=True) if uses[key] == 1):
            places = [i for i, op in enumerate(piece) if _gains_from_compiling(op)]
            if places and places[0] >= _FEWEST_TRIMMED:
                found.add(piece[places[0]])
            if places and len(piece) - places[-1] > _FEWEST_TRIMMED:
                found.add(piece[places[-1] + 1])
        return found

    def _pieces(self, cuts: Collection[Node]) -> list[list[list[Node]]]:
        """For each run between barriers, the ops of each of its pieces."""
        found = []
        for ops in self._runs:
            starts = sorted({0, *(index for index, node in enumerate(ops) if node in cuts)})
            found.append([ops[a:b] for a, b in itertools.pairwise([*starts, len(ops)]) if b > a])
        return found

    def _keys(self, pieces: Sequence[Sequence[Node]]) -> list[Hashable]:
        lengths = Counter(map(len, pieces))
        for piece in pieces:
            if lengths[len(piece)] > 1 and (piece[0], piece[-1]) not in self._known:
                self._known[piece[0], piece[-1]] = hash(segment_of(piece).key)
        return [self._known.get((piece[0], piece[-1]), piece[0]) for piece in pieces]
