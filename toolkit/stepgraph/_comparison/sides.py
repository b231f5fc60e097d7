"""One side of a comparison: an executor that shows all that it computes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph._ir.body import Body, Table
from stepgraph._ir.mesh import Mesh
from stepgraph._ir.program import Program
from stepgraph._ir.variables import LOSS_SCALE, Kind
from stepgraph._runtime import groups
from stepgraph._runtime.backends import ReferenceBackend
from stepgraph._runtime.executor import Executor
from stepgraph._runtime.interpreter import SeededInterpreter

from .variants import GIVEN, RAW


@dataclass(frozen=True)
class Observation:
    """What one run gave. Gradients are whole, in float64, and free of the loss scale."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    state: dict[str, Tensor]
    loss_scale: float | None

    @property
    def overflowed(self) -> bool:
        return not all(gradient.isfinite().all() for gradient in self.gradients.values())


class Side(Executor):
    """`axes` are the candidate's, so that every side gives each rank the same share of the data."""

    def __init__(
        self, body: Body, axes: Mapping[str, int], device: torch.device, backend: str = "reference"
    ) -> None:
        self._axes = {**axes, **body.axes}
        super().__init__(Program(body), device=device, backend=backend)
        if isinstance(self._backend, ReferenceBackend):
            self._backend = ReferenceBackend(self._storage, SeededInterpreter)
        self._gradient_names = list(body.table(Table.RAW))
        self._fetch = list(body.model_outputs())

    def _join(self) -> Mesh:
        return groups.join(self._axes, self._device)

    @property
    def backend_name(self) -> str:
        return self._backend.name

    @property
    def kernels(self) -> dict[str, str]:
        return dict(self._storage.context.kernels)

    def observe(self, feeds: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> Observation:
        """Run once. A program that takes `given` gradients updates from those."""
        scaled = LOSS_SCALE in self.scope and self._body.loss is not None
        loss_scale = float(self.scope[LOSS_SCALE]) if scaled else None
        parts = {
            n + GIVEN: self._storage.part_of(n, g) * (loss_scale or 1) for n, g in given.items()
        }
        available = {**feeds, **parts}
        results = self.run({name: available[name] for name in self._body.feeds}, self._fetch)
        gradients = {
            name: self._storage.whole_of(name, results.pop(name + RAW)).double() / (loss_scale or 1)
            for name in self._gradient_names
        }
        return Observation(results, gradients, self.state(), loss_scale)

    def state(self) -> dict[str, Tensor]:
        """All state but copies and constants, assigned or not: a pass may have lost an assignment."""
        private = (Kind.COPY, Kind.CONSTANT)
        return {n: self.scope[n] for n, v in self._body.variables.items() if v.kind not in private}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, value in state.items():
            if name in self.scope:
                self.scope[name] = value
