"""Chooses, for each run, the compiled code and the CUDA graph that fit its sizes."""

from __future__ import annotations

import dataclasses
import logging
import warnings
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from stepgraph._compat import inductor
from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.sizes import evaluate
from stepgraph._lowering.passes.checks import PASSED
from stepgraph._lowering.schedule import Schedule
from stepgraph._runtime.backends import Backend, Peers
from stepgraph._runtime.distributed.groups import can_be_captured
from stepgraph._runtime.failures import shortage_behind
from stepgraph._runtime.state_guard import Progress
from stepgraph._runtime.storage import Storage

from .capture import NotCapturable
from .compiling import executable_for, fits
from .cuda_graphs import GraphCache, drop_all_graphs
from .executable import Executable

_log = logging.getLogger("stepgraph")


class CompiledBackend(Backend):
    """Compiles for exact sizes. With `generalize`, a size that has changed becomes a symbol."""

    name = "compiled"

    def __init__(self, body: Body, storage: Storage, *, generalize: bool) -> None:
        self._body, self._storage, self._generalize = body, storage, generalize
        self.lowered: dict[Schedule, list[Executable]] = {}
        self._first_dims: Mapping[str, int] = {}
        self._varying: set[str] = set()
        self._limits = body.size_limits()
        self._uncapturable: set[Schedule] = set()
        context = storage.context
        on_gpu = context.device.type == "cuda"
        self.graphs = (
            GraphCache(storage.guard.begin_writing, self._limits)
            if on_gpu and can_be_captured(context.mesh)
            else None
        )
        if on_gpu:
            inductor.warm_up(context.device)
            context.kernels["CUDA graph"] = "yes" if self.graphs else "no (gloo cannot be captured)"

    def captures(self, schedule: Schedule) -> bool:
        return bool(self.graphs) and schedule not in self._uncapturable

    def kind_of_graph(self, schedule: Schedule, dims: Mapping[str, int]) -> Sequence[Hashable]:
        for number, code in enumerate(self.lowered.get(schedule, ())):
            if fits(code.assumptions, dims):
                return number, *sorted(x for x in dims.items() if x[0] not in code.uncaptured_dims)
        return len(self.lowered.get(schedule, ())), *sorted(dims.items())

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        try:
            return self._run(schedule, feeds, dims, peers)
        except Exception as error:
            # Graphs keep their memory between replays, so a new shape may not fit beside them.
            alone = self._storage.context.mesh.world_size == 1
            untouched = self._storage.guard.progress is Progress.UNTOUCHED
            if not (alone and untouched and shortage_behind(error) and drop_all_graphs()):
                raise
        message = "The GPU's memory ran out, so the CUDA graphs were dropped, to be captured again."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
        return self._run(schedule, feeds, dims, peers)

    def _run(
        self, schedule: Schedule, feeds: Mapping[str, Tensor], dims: Mapping[str, int], peers: Peers
    ) -> dict[str, Tensor]:
        context = dataclasses.replace(self._storage.context, dims=dims)
        code, inputs = (
            self._code_for(schedule, context),
            ChainMap(dict(feeds), self._storage.tensors),
        )

        def run_lowered() -> list[Tensor]:
            with self._storage.guard.running(schedule, assigns_early=True):
                return code.run(inputs, context)

        results = None
        if self.graphs and self.captures(schedule) and peers is not None:
            key = peers, schedule, *self.kind_of_graph(schedule, dims)
            try:
                results = self.graphs.run(key, code, inputs, context, run_lowered)
            except NotCapturable as error:
                if self._storage.context.mesh.world_size > 1:  # it may hold half of a collective
                    raise StepgraphError(
                        f"The step cannot be captured as a CUDA graph: {error}",
                        "replace the op that waits for the GPU, or use backend='reference'",
                    ) from error
                self._give_up_graphs(schedule, f'its capture failed with "{error}"')
        results = run_lowered() if results is None else results
        return dict(zip(schedule.fetches, results, strict=True))

    def _give_up_graphs(self, schedule: Schedule, reason: str) -> None:
        self._uncapturable.add(schedule)
        self._storage.context.kernels["CUDA graph"] = f"no ({reason})"
        message = f"This step runs without a CUDA graph, and so more slowly, because {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _code_for(self, schedule: Schedule, context: Context) -> Executable:
        dims, known = context.dims, self.lowered.get(schedule, [])
        if found := next((code for code in known if fits(code.assumptions, dims)), None):
            return found
        self._first_dims = self._first_dims or dims
        if self._generalize:
            self._varying |= {name for name, size in dims.items() if size != self._first_dims[name]}
        # Padding differs from batch to batch, so the first padded one gets code for all.
        limits = self._limits.items() if dims else ()
        if self._varying or any(dims[name] != evaluate(limit, dims) for name, limit in limits):
            self._varying |= self._limits.keys()
            self._varying |= self._body.padded_dims() if self._generalize else set()
        symbols = sorted(name for name in self._varying & dims.keys() if dims[name] > 1)
        if cause := self._why_again(schedule, dims):
            varying = f" The new code takes {listing(symbols)} as variable." if symbols else ""
            _log.warning("stepgraph compiles the step again, because %s.%s", cause, varying)
        code = executable_for(self._body, schedule, self._storage.tensors, symbols, context)
        code.first_dims = dims
        self.lowered[schedule] = [*known, code]
        context.kernels.update(code.kernels)
        if self.graphs and code.uncapturable_reason and schedule not in self._uncapturable:
            self._give_up_graphs(schedule, code.uncapturable_reason)
        return code

    def _why_again(self, schedule: Schedule, dims: Mapping[str, int]) -> str:
        """Empty for the first code of a step, of an update, and of both."""
        if schedule in self.lowered:
            latest = self.lowered[schedule][-1]
            unmet = (a for a in latest.assumptions if not a.evaluate(dims))
            before = latest.first_dims
            changed = [
                f"{n} is {dims[n]} and was {size}" for n, size in before.items() if dims[n] != size
            ]
            return f"{listing(changed)}, and its code holds only where {next(unmet)}"
        for other in reversed(self.lowered):
            if other.blocks is schedule.blocks:
                new, old = (listing(sorted(s.fetches.keys() - {PASSED})) for s in (schedule, other))
                return f"this run fetches {new}, and an earlier one fetched {old}"
        return ""
