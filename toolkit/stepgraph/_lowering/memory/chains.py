"""Cuts a forward into blocks, each of which can run again from the little that enters it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch.fx import Node


class Chain:
    """`held` is what an op adds to its block's memory, and `passed` what its result costs to keep
    for a later block. `sources` are the ops whose results it reads."""

    def __init__(
        self,
        ops: Sequence[Node],
        held: Callable[[Node], int],
        passed: Callable[[Node], int],
        sources: Callable[[Node], Iterable[Node]],
    ) -> None:
        self._ops, position = ops, {op: index for index, op in enumerate(ops)}
        self._before = np.cumsum([0, *map(held, ops)])
        last = {position[s]: i for i, op in enumerate(ops) for s in sources(op) if s in position}
        changes = np.zeros(len(ops) + 1, dtype=np.int64)
        for maker, reader in last.items():
            changes[[maker + 1, reader + 1]] += np.array([1, -1]) * passed(ops[maker])
        self._crossing: NDArray[np.int64] = np.cumsum(changes)  # for a cut before each op

    @property
    def total(self) -> int:
        return int(self._before[-1])

    def blocks(self, most: float) -> tuple[list[Sequence[Node]], int]:
        """Runs of ops that each hold at most so much, or are one op, with the least that passes
        between them. Also returns that."""
        count = len(self._ops)
        earliest = np.searchsorted(self._before, self._before - most)
        costs, starts = np.zeros(count + 1), [0] * (count + 1)
        for end in range(1, count + 1):
            first = min(int(earliest[end]), end - 1)
            starts[end] = first + int(np.argmin(costs[first:end]))
            costs[end] = costs[starts[end]] + self._crossing[end] + 1
        found, end = list[Sequence[Node]](), count
        while end:
            found.append(self._ops[starts[end] : end])
            end = starts[end]
        return found[::-1], int(costs[count])
