"""The back ends by name, and the simplest one."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph._lowering.gathers import with_whole_members
from stepgraph._lowering.schedule import Schedule
from stepgraph._runtime.interpreter import Interpreter
from stepgraph._runtime.storage import Storage

NAMES = ("auto", "reference", "lowered", "compiled", "onnxruntime")
# A digest of the run of each rank that shares its collectives; None if one will not capture it.
Peers = tuple[int, ...] | None
Prepared = Callable[[Mapping[str, Tensor], Context], dict[str, Tensor]]


class Backend(Protocol):
    name: str

    def captures(self, schedule: Schedule) -> bool:
        """Whether it may run this as a CUDA graph."""
        return False

    def kind_of_graph(self, schedule: Schedule, dims: Mapping[str, int]) -> Sequence[Hashable]:
        """Runs of a schedule share their CUDA graphs if this is equal."""
        return ()

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        """Run it on the storage's state, and return fetches that belong to the caller."""


class InterpretingBackend(Backend):
    """Prepares a function of the inputs for each kind of run, the first time that it comes."""

    assigns_early = False  # whether state may be written before the last op has run
    for_all_sizes = False  # whether one function serves a schedule at any size

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._prepared: dict[Hashable, Prepared] = {}

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        state, context = self.state(schedule), dataclasses.replace(self._storage.context, dims=dims)
        key = schedule if self.for_all_sizes else (schedule, *sorted(dims.items()))
        if key not in self._prepared:
            self._prepared[key] = self.prepare(schedule, state, context)
        with self._storage.guard.running(schedule, assigns_early=self.assigns_early):
            return self._prepared[key]({**state, **feeds}, context)

    def state(self, schedule: Schedule) -> Mapping[str, Tensor]:
        """The state, with the sharded weights that the run reads gathered."""
        return with_whole_members(
            self._storage.tensors, schedule.input_names, self._storage.context
        )

    @abstractmethod
    def prepare(
        self, schedule: Schedule, state: Mapping[str, Tensor], context: Context
    ) -> Prepared: ...


class ReferenceBackend(InterpretingBackend):
    name = "reference"
    for_all_sizes = True

    def __init__(self, storage: Storage, interpreter: type[Interpreter] = Interpreter) -> None:
        super().__init__(storage)
        self._interpreter = interpreter

    def prepare(
        self, schedule: Schedule, state: Mapping[str, Tensor], context: Context
    ) -> Prepared:
        return self._interpreter(schedule).run


def check_backend(name: str) -> None:
    if name not in NAMES:
        raise StepgraphError(f"There is no back end {name!r}.", suggest(name, NAMES))


def lowers(name: str, device: torch.device) -> bool:
    """Whether this back end runs the lowered graph."""
    return name in ("lowered", "compiled") or (name == "auto" and device.type == "cuda")


def make_backend(name: str, body: Body, storage: Storage) -> Backend:
    if name == "reference" or (name == "auto" and storage.context.device.type == "cpu"):
        return ReferenceBackend(storage)
    if name == "lowered":
        from .lowered import LoweredBackend

        return LoweredBackend(body, storage)
    if name == "onnxruntime":
        from stepgraph._onnx.backend import OnnxRuntimeBackend

        return OnnxRuntimeBackend(body, storage)
    from .compiled.backend import CompiledBackend  # imports Inductor, which takes seconds

    return CompiledBackend(body, storage, generalize=name == "auto")
