"""Tests the passes of the lowering: the graph after them against the graph before, in float64.

Both are lowered in the program's own precision, so they have the kernels that will really run.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Collection, Hashable
from typing import Any

import torch

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.parallel.mesh import DATA
from stepgraph._ir.state.variables import LOSS_SCALE
from stepgraph._lowering.float64 import Float64Interpreter
from stepgraph._lowering.pipeline import expand, run_passes
from stepgraph._lowering.placing import place
from stepgraph._lowering.registry import LOWERED_PASSES, in_order, skipped_passes
from stepgraph._lowering.schedule import Schedule, make_schedule
from stepgraph._runtime.backends.lowered import LoweredBackend
from stepgraph._runtime.storage import Storage, state_layouts

from . import variants
from .jobs import Job, Outcome
from .measures import Stage
from .tolerances import Logic
from .trials import Trial


class Lowering(Logic):
    name = "lowering"


def examine_lowering(job: Job, device: torch.device, outcome: Outcome) -> None:
    """If the graphs differ, the first pass after which they do is the culprit. Collective."""
    own = [variants.leading(job.candidate, None), variants.following(job.candidate, ())]
    wide = list(map(variants.in_float64, own))
    skipped = skipped_passes()
    passes = [name for name in in_order(LOWERED_PASSES) if name not in skipped]
    outcomes: dict[int, Outcome] = {}

    def diverges(count: int) -> bool:
        trial = _LoweringTrial(job, Lowering(), wide, device, "reference", {})
        outcomes[count] = trial.run_with(own, passes[:count])
        return outcomes[count].diverged

    count = len(passes)
    if diverges(count):
        count = bisect.bisect_left(range(count), True, key=diverges)
        outcome.culprit = passes[count - 1] if count else None
        outcome.test, outcome.divergence = Lowering.name, outcomes[count].divergence
    outcome.findings += outcomes[count].findings
    outcome.faults += outcomes[count].faults


class _LoweringTrial(Trial):
    def run_with(self, own: list[Body], passes: Collection[str]) -> Outcome:
        """One merge window, in which only the leader has the `passes`."""
        calls: dict[Hashable, Any] = {}
        for side, body, wanted in zip(self._sides, own, (passes, ()), strict=True):
            side._backend = _Float64Backend(body, side._storage, wanted, calls)
            if LOSS_SCALE in body.variables:  # an overflow in a kernel would hide the gradients
                side.scope[LOSS_SCALE] = 1.0
        self._disturb_state()
        for _ in range(own[0].every):
            if not self._failed:
                self._run_once(self._next_batch(), Stage.STATE)
            calls.clear()
        self._conclude(outcome := Outcome())
        return outcome


class _Float64Backend(LoweredBackend):
    """Lowers `body`, and runs that on the storage of its float64 form."""

    def __init__(
        self, body: Body, storage: Storage, passes: Collection[str], calls: dict[Hashable, Any]
    ) -> None:
        super().__init__(body, storage)
        self._skip, self._calls = LOWERED_PASSES.keys() - passes, calls

    def prepare(self, schedule: Schedule, context: Context) -> Float64Interpreter:
        tables = {"variables": self._body.variables, "buffers": self._body.buffers, "scratch": {}}
        context = dataclasses.replace(context, **tables)  # type: ignore[arg-type]
        body, overlap = place(self._body, context)[0], context.mesh.size(DATA) > 1
        own = make_schedule(body, schedule.blocks, list(schedule.fetches), overlap=overlap)
        lowered = run_passes(expand(body, own, state_layouts(body, context), context), self._skip)
        return Float64Interpreter(lowered.graph, self._calls)
