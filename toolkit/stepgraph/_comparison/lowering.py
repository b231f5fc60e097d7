"""Tests the passes of the lowering: the graph after them against the graph before, in float64.

Both are lowered in the program's own precision, so they have the kernels that will really run.
Their state stays in it too: from the same gradients, their updates must give the same bits.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body, Budget, Table
from stepgraph._ir.state.variables import LOSS_SCALE
from stepgraph._lowering.float64 import Float64Interpreter
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.pipeline import run_passes
from stepgraph._lowering.registry import LOWERED_PASSES, in_order, skipped_passes
from stepgraph._lowering.schedule import Schedule
from stepgraph._runtime.backends import Peers
from stepgraph._runtime.backends.lowered import LoweredBackend

from . import variants
from .batches import most_rows
from .blocks import Watcher
from .jobs import Job, Outcome
from .measures import Stage
from .sides import Setting, Side
from .tolerances import Logic
from .trials import Trial

_MOST_FORWARD_BYTES = 2**33  # a lowered graph cannot run block by block


class Lowering(Logic):
    name = "lowering"


def examine_lowering(job: Job, device: torch.device, outcome: Outcome) -> None:
    """If the graphs differ, the first pass after which they do is the culprit. Collective."""
    job = dataclasses.replace(job, baseline=job.candidate)
    bodies = (
        variants.leading(job.candidate, None),
        variants.following(job.candidate, (), widening=False),
    )
    skipped = skipped_passes()
    passes = [name for name in in_order(LOWERED_PASSES) if name not in skipped]
    outcomes: dict[int, Outcome] = {}

    def diverges(count: int) -> bool:
        test = Lowering(job.candidate.table(Table.WRITES))
        trial = _LoweringTrial(job, test, bodies, device, "lowered", {})
        outcomes[count] = trial.run_with(passes[:count])
        return outcomes[count].diverged

    count = len(passes)
    if diverges(count):
        count = bisect.bisect_left(range(count), True, key=diverges)
        outcome.culprit = passes[count - 1] if count else None
        outcome.test, outcome.divergence = Lowering.name, outcomes[count].divergence
    outcome.findings += outcomes[count].findings
    outcome.faults += outcomes[count].faults
    outcome.notes += outcomes[count].notes


class _LoweringTrial(Trial):
    def run_with(self, passes: Collection[str]) -> Outcome:
        """One merge window, in which only the leader has the `passes`."""
        calls: dict[Hashable, Any] = {}
        for side, wanted in zip(self._sides, (passes, ()), strict=True):
            side._backend = _Float64Backend(side, wanted, calls)
            if LOSS_SCALE in side.scope:  # an overflow in a kernel would hide the gradients
                side.scope[LOSS_SCALE] = 1.0
        self._disturb_state()
        for _ in range(self._bodies[0].every):
            if not self._tally.failed:
                self._run_once(self._next_batch(), Stage.STATE)
            calls.clear()
        self._conclude(outcome := Outcome())
        return outcome

    def _side(self, body: Body, setting: Setting, backend: str, watcher: Watcher | None) -> Side:
        if body.budget and self._batches.most_rows:  # or fewer rows would need no plan
            body = dataclasses.replace(body, budget=Budget(0, binding=False))
        return Side(body, setting, backend, watcher, self._sides)

    def _most_rows(self) -> int | None:
        return most_rows(self._job.candidate, self._job.batches, sum, _MOST_FORWARD_BYTES)


class _Float64Backend(LoweredBackend):
    def __init__(self, side: Side, passes: Collection[str], calls: dict[Hashable, Any]) -> None:
        super().__init__(side.placed, side._storage)
        self._skip, self._calls, self._manner = LOWERED_PASSES.keys() - passes, calls, side.manner

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        given = {name: x.contiguous() for name, x in self._manner.given.items()}
        self._manner.given.clear()
        return super().run(schedule, {**feeds, **given}, dims)

    def interpreter(self, lowered: LoweredGraph) -> Float64Interpreter:
        return Float64Interpreter(run_passes(lowered, self._skip).graph, self._calls)
