"""An executor whose state lies in the same memory as the model's own tensors."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph._compat.writes import WriteWatch
from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import WORLD
from stepgraph._ir.state.variables import Kind
from stepgraph._rewrite.program import Program
from stepgraph._runtime.backends.compiled.cuda_graphs import drop_all_graphs
from stepgraph._runtime.distributed.communicator import DistributedStorage
from stepgraph._runtime.executor import Executor

_FLAT_BUFFERS: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # of all such executors


class SharingExecutor(Executor):
    """A tensor that the program only reads stays where it is. The others move into its storage.

    The `unregistered` tensors, which may be views of anything, are copied before each run instead.
    From the `previous` executor of the same step, it takes over the buffers that it lays out alike.
    """

    def __init__(
        self,
        program: Program,
        tensors: Mapping[str, Tensor],
        unregistered: Collection[str],
        previous: SharingExecutor | None,
        **options: Any,
    ) -> None:
        self._starting: Any = tensors, previous
        self._unregistered = unregistered
        own = {name: x for name, x in program._body.initializers.items() if name not in tensors}
        super().__init__(Program(dataclasses.replace(program._body, initializers=own)), **options)
        self._program, self._starting = program, None

    def _allocate(self, body: Body, context: Context) -> DistributedStorage:
        tensors, previous = self._starting
        self._only_read = tensors.keys() - body.assigned() - body.homes().keys()
        given = previous._reusable(body) if previous and previous.device == self._device else {}
        given |= {name: x.data for name, x in tensors.items() if self._can_read_in_place(name, x)}
        self._storage = storage = DistributedStorage(body, context, self._communicator, given)
        if sharded := [name for name in body.variables if storage.is_sharded(name)]:
            raise StepgraphError(
                f"A pass has sharded {listing(sharded, 3)}, but a TrainStep keeps the model and "
                "the optimizer whole on every rank.",
                "leave that pass or option out, or train with sg.Executor",
            )
        _FLAT_BUFFERS.update(storage.tensors[name].untyped_storage() for name in body.buffers)
        copies = [v for v in body.variables.values() if v.kind is Kind.COPY and v.source]
        self._twinned = {v.source for v in copies}
        # The model sees a half-precision parameter's copy, and not its master.
        self._shown = {name: name for name in tensors} | {
            str(v.source): v.name
            for v in copies
            if v.type.dtype == body.variables[str(v.source)].model_dtype
        }
        if previous is None and context.mesh.world_size > 1:
            for x in (x for name, x in tensors.items() if name not in self._unregistered):
                x.data.copy_(collectives.broadcast(x.detach(), context.mesh, WORLD))
        if previous:
            self._carry(previous, [v.name for v in body.variables.values() if v.model_dtype])
        self.link(tensors)  # now, since a pass's state may start as a copy of a parameter
        return storage

    def _can_read_in_place(self, name: str, x: Tensor) -> bool:
        variable = self._body.variables[name]
        is_alike = (x.dtype, x.device) == (variable.type.dtype, self._device) and not variable.order
        is_dense = x.is_contiguous() and not x.storage_offset() * x.element_size() % 16
        is_ours = (
            isinstance(x, nn.Parameter) and x.untyped_storage().resizable()
        )  # not a mapped file
        return name in self._only_read and is_alike and is_dense and is_ours

    def _reusable(self, other: Body) -> dict[str, Tensor]:
        body = self._body

        def is_alike(name: str) -> bool:
            return name in other.variables and body.variables[name] == other.variables[name]

        buffers = [n for n, b in body.buffers.items() if b == other.buffers.get(n)]
        names = [name for name in buffers if all(map(is_alike, body.buffers[name].members))]
        copies = (n for n, v in body.variables.items() if v.kind is Kind.COPY and is_alike(n))
        names += set(copies) - body.homes().keys() - other.homes().keys()
        return {name: self._storage.tensors[name] for name in names}

    def shares_buffers_with(self, other: SharingExecutor) -> bool:
        ours, theirs = self._storage.tensors, other._storage.tensors
        return all(ours[name] is theirs.get(name) for name in self._body.buffers)

    def check_can_follow(self, previous: SharingExecutor) -> None:
        if previous.scope._merged_runs and previous._window != self._window:
            raise StepgraphError(
                "The parameters that get gradients have changed part-way through an accumulation.",
                "change them only after an update, or call flush() first",
            )

    def take_over(self, previous: SharingExecutor) -> None:
        """Go on from the state that neither the model nor the optimizer holds."""
        kinds = (Kind.STATE, Kind.WINDOW, Kind.REPORT)
        variables = self._body.variables.values()
        self._carry(previous, [v.name for v in variables if v.kind in kinds or v.model_dtype])
        self.scope._merged_runs, self.scope._window = previous.scope._merged_runs, self._window

    def _carry(self, previous: SharingExecutor, names: Collection[str]) -> None:
        for name in names:
            ours, theirs = self._storage.tensors[name], previous._storage.tensors.get(name)
            if theirs is not None and theirs.shape == ours.shape and not _is_at(theirs, ours):
                ours.copy_(theirs)

    def is_intact(self) -> bool:
        """Whether the tensors are still where `link` has put them."""
        try:
            return all(map(Tensor.is_set_to, self._linked, self._views))
        except RuntimeError:  # one is on another device
            return False

    def link(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the model's values, and make its tensors views of the storage."""
        state = self._storage.tensors
        linked = {name: x for name, x in tensors.items() if name not in self._unregistered}
        for name, x in linked.items():
            if _is_at(x, state[self._shown[name]]):
                continue
            if x.untyped_storage() in _FLAT_BUFFERS and self._can_read_in_place(name, x):
                drop_all_graphs()  # another step trains it, and has moved it
                state[name] = x.data
            else:
                x.data = state[self._shown[name]].copy_(x.detach())
        self._linked = list(linked.values())
        self._views = [state[self._shown[name]] for name in linked]
        self._copied = {name: tensors[name] for name in self._unregistered}
        self._watched = [name for name in linked if name in self._twinned]
        self._watch = WriteWatch([state[self._shown[name]] for name in self._watched])
        self.refresh()

    def refresh(self) -> None:
        """Before a run: bring a tensor's other precision up to date with what was written to it."""
        storage = self._storage
        for name in map(self._watched.__getitem__, self._watch.written()):
            value, master = storage.tensors[self._shown[name]], storage.tensors[name]
            if value is not master:  # where nothing has changed, the master keeps its lower bits
                value = torch.where(master.to(value.dtype) == value, master, value)
            storage.write(name, value)
        for name, x in self._copied.items():
            storage.write(name, x.detach())

    def after_run(self) -> None:
        self._watch.start()


def _is_at(x: Tensor, view: Tensor) -> bool:
    return x.device == view.device and x.is_set_to(view)
