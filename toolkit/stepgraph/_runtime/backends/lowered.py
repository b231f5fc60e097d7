"""The "lowered" back end: the graph that the compiled one compiles, run op by op."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._lowering.interpreter import GraphInterpreter
from stepgraph._lowering.memory.budget import check_budget
from stepgraph._lowering.pipeline import expand, run_passes
from stepgraph._lowering.registry import skipped_passes
from stepgraph._lowering.schedule import Schedule
from stepgraph._runtime.storage import Storage

from . import Backend, Peers


class LoweredBackend(Backend):
    name = "lowered"

    def __init__(self, body: Body, storage: Storage) -> None:
        self._body, self._storage = body, storage
        self._prepared: dict[Hashable, GraphInterpreter] = {}

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        storage, key = self._storage, (schedule, *sorted(dims.items()))
        context = dataclasses.replace(storage.context, dims=dims)
        if key not in self._prepared:
            self._prepared[key] = self.prepare(schedule, context)
        with storage.guard.running(schedule, assigns_early=True):
            results = self._prepared[key].run({**storage.tensors, **feeds}, context)
        return dict(zip(schedule.fetches, results, strict=True))

    def prepare(self, schedule: Schedule, context: Context) -> GraphInterpreter:
        lowered = expand(self._body, schedule, self._storage.tensors, context)
        context.kernels.update(lowered.context.kernels)
        check_budget(run_passes(lowered, skipped_passes()))
        return GraphInterpreter(lowered.graph)
