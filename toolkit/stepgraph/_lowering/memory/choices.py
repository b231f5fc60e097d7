"""Chooses the ops of the forward that run again in the backward.

The forward is cut into blocks, and what passes between those is never computed again, which bounds
what comes back at once. For a block, the least of `time + price * kept bytes` is a minimum cut, and
the cuts at all prices are its choices; equal blocks share them. Then, as long as the peak is too
high, the block that lowers it most cheaply moves on to a leaner choice. Of several sizes of
blocks, the fastest wins.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx
import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node

from stepgraph._ir.nodes import Role, info, is_item, items, value_type
from stepgraph._ir.op import is_foreign
from stepgraph._lowering.gathers import Unit, start_gather
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.passes.gathered_weights import gathered_forms
from stepgraph._lowering.values import (
    base,
    draws,
    is_alias,
    is_barrier,
    is_tensor,
    producer,
    readers,
    strided_type,
    written_by,
)

from . import Allocation, allocations, inlined_values, profile_of
from .chains import Chain
from .costs import seconds

_MOST_OPS, _FEWEST_OPS = 512, 4  # in a block, on average
_FINEST_STEP = 0.02  # between a block's choices, as a share of what it keeps
_NEGLIGIBLE = 1 / 512  # of a block's largest value; such a one is not worth an op

Profile = NDArray[np.int64]  # the bytes in use during each op of the finished graph


@dataclass(frozen=True)
class Plan:
    again: frozenset[Node]  # the calls that run again, and those of their results that are used
    seconds: float
    peak: int


class _Value(NamedTuple):
    nbytes: int
    maker: int | None  # among the block's ops; None if it cannot be computed again
    wanted: bool  # by the backward
    readers: tuple[int, ...]


class Planner:
    """`finished` is the graph after all passes if nothing runs again, and `place` gives a node's
    position in it."""

    def __init__(
        self, graph: LoweredGraph, finished: LoweredGraph, place: Callable[[Node], int]
    ) -> None:
        self._graph, self._place = graph, place
        self._profile = profile = profile_of(finished)
        self._gathers = _gathers_by_reader(graph, finished)
        calls = (node for node in graph.nodes if node.op == "call_function")
        ops = [n for n in calls if info(n).role is Role.FORWARD and not (is_alias(n) or is_item(n))]
        self._inlined = inlined_values(graph)
        self._seconds = seconds(graph, ops, self._inlined)
        self._results = {op: [n for n in (op, *items(op).values()) if is_tensor(n)] for op in ops}
        self._readers = {v: readers(v) for values in self._results.values() for v in values}
        self._inputs = {
            op: {base(n) for n in op.all_input_nodes} & self._readers.keys() for op in ops
        }
        writers = (node for node in graph.nodes if node.meta.get("origin") and written_by(node))
        written = {v for n in writers if n.meta["origin"].op != "assign" for v in written_by(n)}
        self._repeatable = {op for op in ops if _is_repeatable(op, self._results[op], written)}
        chain = Chain(
            [node for op in ops for node in (op, *items(op).values())],
            held=lambda node: 0 if node in self._inlined else graph.nbytes(node),
            passed=lambda node: graph.nbytes(node) if is_tensor(node) else int(profile.max()),
            sources=lambda node: map(base, node.all_input_nodes),
        )
        self._choices: list[_Choices] = []
        # Gathers start about a layer ahead, so a block of one layer must not be stepped over.
        for halvings in np.arange(1, len(ops).bit_length(), 0.5 if self._gathers else 1):
            cut, _ = chain.blocks(chain.total / 2**halvings)
            blocks = [[node for node in block if node in self._results] for block in cut]
            if len(ops) <= _MOST_OPS * len(blocks):
                self._choices.append(_Choices([list(self._choices_of(b)) for b in blocks], profile))
            if len(ops) <= _FEWEST_OPS * len(blocks):
                break

    def plan(self, target: int) -> Plan:
        """The fastest with a peak of at most `target`; or else the one with the lowest peak."""
        nothing = Plan(frozenset(), 0.0, int(self._profile.max()))
        plans = [nothing, *(choices.plan(target) for choices in reversed(self._choices))]
        return min(plans, key=lambda plan: (max(plan.peak, target), round(plan.seconds, 9)))

    def _choices_of(
        self, block: Sequence[Node]
    ) -> Iterator[tuple[frozenset[Node], float, Profile]]:
        index = {op: number for number, op in enumerate(block)}
        values = dict.fromkeys(
            v for op in block for v in (*sorted(self._inputs[op]), *self._results[op])
        )
        described, least = {}, _NEGLIGIBLE * max(map(self._graph.nbytes, values), default=0)
        for value in values:
            roles = {info(reader).role for reader in self._readers[value]}
            outside = [r for r in self._readers[value] if r not in index]
            stays = producer(value) not in index or any(
                info(reader).role is not Role.BACKWARD for reader in outside
            )
            is_kept_anyway = stays and roles - {Role.FORWARD}
            if not (is_kept_anyway or self._graph.nbytes(value) < least):
                can_come_back = not stays and producer(value) in self._repeatable
                described[value] = _Value(
                    self._graph.nbytes(value),
                    index[producer(value)] if can_come_back else None,
                    Role.BACKWARD in roles,
                    tuple(sorted(index[r] for r in self._readers[value] if r in index)),
                )
        nanoseconds = tuple(math.ceil(1e9 * self._seconds[op]) for op in block)
        for numbers in _best_cuts(nanoseconds, tuple(described.values())):
            ops = [block[number] for number in sorted(numbers)]
            again = {value for value, about in described.items() if about.maker in numbers}
            taken = sum(map(self._seconds.__getitem__, ops))
            yield frozenset({*ops, *again}), taken, self._change(ops, again)

    def _change(self, ops: Sequence[Node], again: set[Node]) -> Profile:
        """What it does to the profile if these ops run again, each just before it is needed."""
        steps, place = np.zeros(len(self._profile) + 1, dtype=np.int64), self._place
        runs_at, kept_until = dict[Node, int](), dict[Allocation, int]()

        def hold(value: Node, first: int, last: int, sign: int = 1) -> None:
            if first <= last:
                steps[[first, last + 1]] += np.array([sign, -sign]) * self._graph.nbytes(value)

        def reads(value: Node) -> list[int]:
            late = (r for r in self._readers[value] if info(r).role is Role.BACKWARD)
            return [*map(place, late), *(runs_at[r] for r in self._readers[value] if r in runs_at)]

        for op in reversed(ops):
            runs_at[op] = min(at for v in self._results[op] if v in again for at in reads(v))
            for gathers in self._gathers.get(op, ()):  # it reads the latest, which must wait for it
                latest = next((g for g in reversed(gathers) if g.first <= runs_at[op]), gathers[0])
                kept_until[latest] = max(kept_until.get(latest, 0), runs_at[op])
        for gather, last in kept_until.items():
            hold(gather.value, gather.last + 1, last)
        for value in {v for op in ops for v in (*self._inputs[op], *self._results[op])}:
            users, is_inlined = self._readers[value], value in self._inlined
            lasted = max(map(place, (value, *users)))
            if value not in again:
                made = place(value) if is_inlined else lasted + 1
                hold(value, made, max(reads(value), default=-1))
            elif not is_inlined:
                early = (user for user in users if info(user).role is Role.FORWARD)
                hold(value, max(map(place, (value, *early))) + 1, lasted, -1)
                start = runs_at[producer(value)]
                hold(value, start, max(reads(value), default=start))
        return np.cumsum(steps[:-1])


class _Choices:
    """For each block its choices, from the fastest to the leanest."""

    def __init__(
        self, blocks: Sequence[Sequence[tuple[frozenset[Node], float, Profile]]], profile: Profile
    ) -> None:
        self._profile = profile
        self._again, taken, changes = zip(*(c for block in blocks for c in block), strict=True)
        self._seconds, self._changes = np.array(taken), np.stack(changes)
        self._block = np.repeat(np.arange(len(blocks)), list(map(len, blocks)))

    def plan(self, target: int) -> Plan:
        chosen = np.flatnonzero(np.diff(self._block, prepend=-1))
        profile, best = self._profile.copy(), (int(self._profile.max()), chosen.copy())
        while (excess := profile.max() - target) > 0:
            now, at_peak = chosen[self._block], self._changes[:, profile.argmax()]
            gains = np.minimum(at_peak[now] - at_peak, excess)
            moves = np.flatnonzero((np.arange(len(now)) > now) & (gains > 0))
            if not len(moves):
                break
            # Rounded, so that of equal blocks the first is taken, whose saving lasts the longest.
            prices = (self._seconds - self._seconds[now])[moves] / gains[moves]
            move = moves[prices.astype(np.float32).argmin()]
            profile += self._changes[move] - self._changes[now[move]]
            chosen[self._block[move]] = move
            if profile.max() < best[0]:
                best = int(profile.max()), chosen.copy()
        again = frozenset[Node]().union(*(self._again[choice] for choice in best[1]))
        return Plan(again, float(self._seconds[best[1]].sum()), best[0])


@functools.lru_cache(256)
def _best_cuts(nanoseconds: tuple[int, ...], values: tuple[_Value, ...]) -> list[frozenset[int]]:
    """The sets of ops that are best at some price of memory, by Eisner and Severance's method."""

    def cut(of_time: int, of_memory: int) -> frozenset[int]:
        network = networkx.DiGraph()
        network.add_nodes_from(["forward", "backward"])
        for op in {value.maker for value in values} - {None}:
            network.add_edge("forward", op, capacity=of_time * nanoseconds[op])  # type: ignore[index]
        for number, value in enumerate(values):
            maker = "forward" if value.maker is None else value.maker
            network.add_edge(maker, ~number, capacity=of_memory * value.nbytes)
        for number, value in enumerate(values):
            late = [op for op in value.readers if op in network] + ["backward"] * value.wanted
            network.add_edges_from((~number, reader) for reader in late)
        _, (_, behind) = networkx.minimum_cut(network, "forward", "backward")
        return frozenset(op for op in behind if op != "backward" and op >= 0)

    def costs(ops: frozenset[int]) -> tuple[int, int]:
        needed = (v for v in values if v.wanted or not ops.isdisjoint(v.readers))
        return sum(nanoseconds[op] for op in ops), sum(
            v.nbytes for v in needed if v.maker not in ops
        )

    found = [frozenset[int]()]
    pending, all_kept = [cut(1, sum(nanoseconds) + 1)], costs(found[0])[1]
    while pending:
        (fast, large), (slow, small) = costs(found[-1]), costs(pending[-1])
        if large - small > _FINEST_STEP * all_kept:
            between = cut(large - small, slow - fast)
            time, kept = costs(between)
            if (large - small) * (time - fast) < (slow - fast) * (large - kept):
                pending.append(between)
                continue
        leaner = pending.pop()
        found += [leaner] if small < large else []
    return found


def _gathers_by_reader(
    graph: LoweredGraph, finished: LoweredGraph
) -> dict[Node, list[list[Allocation]]]:
    """For each op that reads sharded weights, the gathers of each in the `finished` graph."""
    gathers, forms = defaultdict[Unit, list[Allocation]](list), gathered_forms(graph)
    for each in allocations(finished) if forms else ():
        if each.value.target is start_gather:
            gathers[Unit(*list[Any](each.value.args[1:]))].append(each)
    return {
        reader: [gathers[u] for source in reader.all_input_nodes for u in forms.get(source, ())]
        for form in forms
        for reader in form.users
    }


def _is_repeatable(op: Node, results: Sequence[Node], written: set[Node]) -> bool:
    tensors = (*results, *map(base, op.all_input_nodes))
    if is_barrier(op) or draws(op) or is_foreign(op.target) or written.intersection(tensors):
        return False
    if not all(is_tensor(node) for node in (*items(op).values(), *op.all_input_nodes)):
        return False
    # Indices that came out otherwise, after a sum in another order, would not fit what was kept.
    picks = any(strided_type(v).dtype in (torch.int32, torch.int64) for v in results)
    reads_floats = any(strided_type(n).dtype.is_floating_point for n in op.all_input_nodes)
    return value_type(op) is not None and not written_by(op) and not (picks and reads_floats)
