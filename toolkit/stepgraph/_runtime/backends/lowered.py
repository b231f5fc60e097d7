"""The "lowered" back end: the graph that the compiled one compiles, run op by op."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.interpreter import GraphInterpreter
from stepgraph._lowering.memory.budget import check_budget
from stepgraph._lowering.pipeline import expand, run_passes
from stepgraph._lowering.registry import skipped_passes
from stepgraph._lowering.schedule import Schedule
from stepgraph._runtime.storage import Storage

from . import InterpretingBackend, Prepared


class LoweredBackend(InterpretingBackend):
    name = "lowered"
    assigns_early = True

    def __init__(self, body: Body, storage: Storage) -> None:
        super().__init__(storage)
        self._body = body

    def state(self, schedule: Schedule) -> Mapping[str, Tensor]:
        return self._storage.tensors  # a lowered graph gathers its weights itself

    def prepare(
        self, schedule: Schedule, state: Mapping[str, Tensor], context: Context
    ) -> Prepared:
        run = self.interpreter(expand(self._body, schedule, state, context)).run
        return lambda *given: dict(zip(schedule.fetches, run(*given), strict=True))

    def interpreter(self, lowered: LoweredGraph) -> GraphInterpreter:
        self._storage.context.kernels.update(lowered.context.kernels)
        check_budget(run_passes(lowered, skipped_passes()))
        return GraphInterpreter(lowered.graph)
