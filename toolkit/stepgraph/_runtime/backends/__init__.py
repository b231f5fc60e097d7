"""The back ends by name, and the simplest one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph._lowering.gathers import with_whole_members
from stepgraph._lowering.schedule import Schedule
from stepgraph._runtime.interpreter import Interpreter
from stepgraph._runtime.storage import Storage

NAMES = ("auto", "reference", "lowered", "compiled", "onnxruntime")
# A digest of the run of each rank that shares its collectives; None if one will not capture it.
Peers = tuple[int, ...] | None


class Backend(Protocol):
    name: str

    def captures(self, schedule: Schedule) -> bool:
        """Whether it may run this as a CUDA graph."""
        return False

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        """Run it on the storage's state, and return fetches that belong to the caller."""


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, storage: Storage, interpreter: type[Interpreter] = Interpreter) -> None:
        self._storage, self._interpreter = storage, interpreter
        self._prepared: dict[Schedule, tuple[Interpreter, list[str]]] = {}

    def run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
        peers: Peers = (),
    ) -> dict[str, Tensor]:
        if schedule not in self._prepared:
            self._prepared[schedule] = self._interpreter(schedule), schedule.input_names
        interpreter, names = self._prepared[schedule]
        state = with_whole_members(self._storage.tensors, names, self._storage.context)
        inputs = {name: feeds[name] if name in feeds else state[name] for name in names}
        with self._storage.guard.running(schedule):
            return interpreter.run(inputs, dataclasses.replace(self._storage.context, dims=dims))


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
