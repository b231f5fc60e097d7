"""One side of a comparison: an executor that shows all that it computes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import Role, info, is_computation, tensor_type
from stepgraph._ir.op import is_random
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import EXPERT, Mesh
from stepgraph._ir.state.variables import LOSS_SCALE, Kind, gradient_name
from stepgraph._ir.types import at_least_fp32
from stepgraph._lowering.schedule import Schedule
from stepgraph._rewrite.program import Program
from stepgraph._runtime.backends import ReferenceBackend
from stepgraph._runtime.distributed import groups
from stepgraph._runtime.executor import Executor
from stepgraph._runtime.interpreter import Interpreter
from stepgraph._runtime.randomness import derived_seed, generator_of, seeded

from .variants import GIVEN, RAW

Watcher = Callable[[Node, Any], None]


@dataclass(frozen=True)
class Observation:
    """What one run gave. Gradients are whole, and still carry the loss scale."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    loss_scale: float


class Side(Executor):
    """`axes` are the candidate's, so that every side gives each rank the same share of the data.

    On the reference back end, `watcher` is shown every value. `dealt_out` are the experts' tensors
    that some side deals out: their gradients are compared as means over the expert axis.
    """

    _monitored = False  # a comparison forces skips, and reports them itself

    def __init__(
        self,
        body: Body,
        axes: Mapping[str, int],
        device: torch.device,
        backend: str,
        watcher: Watcher | None,
        dealt_out: Collection[str] = (),
    ) -> None:
        self._averaged = set(dealt_out) - body.on_one_rank()
        self._axes = {**axes, **body.axes}
        super().__init__(Program(body), device=device, backend=backend)
        self._manner = _Manner(watcher)
        if isinstance(self._backend, ReferenceBackend):
            interpreter: Any = functools.partial(_SeededInterpreter, manner=self._manner)
            self._backend = ReferenceBackend(self._storage, interpreter)
        self.body, self.mesh, self.backend_name = body, self._mesh, self._backend.name
        self._gradient_names = list(body.table(Table.RAW))
        self._fetch = list(body.model_outputs())

    def _join(self) -> Mesh:
        return groups.join(self._axes, self._device)

    @property
    def placed(self) -> Body:
        """The body whose nodes run and are watched: `body` after the mesh passes."""
        return self._body

    @property
    def kernels(self) -> dict[str, str]:
        return dict(self._storage.context.kernels)

    def doubt_indices(self) -> None:
        """From now on, feeds may be invalid: an index out of range is to raise, even on a GPU."""
        self._manner.doubts_indices = self._device.type != "cpu"

    def reading_state(self) -> AbstractContextManager[object]:
        """Ranks then meet once, and not for each sharded tensor."""
        return self._communicator.together("a comparison")

    def observe(
        self, feeds: Mapping[str, Tensor], leader: Observation | None, also: Sequence[str] = ()
    ) -> Observation:
        """Run once. A follower updates from its `leader`'s gradients."""
        scaled = LOSS_SCALE in self.scope and self.body.loss is not None
        loss_scale = float(self.scope[LOSS_SCALE]) if scaled else 1.0
        available = dict(feeds)
        for name in self._gradient_names if leader else ():
            assert leader is not None
            names, ratio = self.body.logical_names([name]), loss_scale / leader.loss_scale
            if len(names) > 1:
                part, ratio = leader.gradients[names[self.mesh.rank(EXPERT)]], ratio * len(names)
            else:
                part = self._storage.part_of(name, leader.gradients[name])
            available[name + GIVEN] = part if ratio == 1 else part.double() * ratio
        results = self.run({n: available[n] for n in self.body.feeds}, [*self._fetch, *also])
        gradients = {}
        for graph_name in self._gradient_names:
            raw = results.pop(graph_name + RAW)
            for name in self.body.logical_names([graph_name]):
                gradients[name] = self._storage.whole_gradient(name, raw)
            for found, key in ((gradients, graph_name), (results, gradient_name(graph_name))):
                if graph_name in self._averaged and key in found:
                    share = found[key].to(at_least_fp32(raw.dtype)) / self.mesh.size(EXPERT)
                    found[key] = all_reduce(share, self.mesh, EXPERT)
        return Observation(results, gradients, loss_scale)


def public_state(body: Body) -> list[str]:
    """All state but copies and constants, assigned or not: a pass may have lost an assignment."""
    return [n for n, v in body.variables.items() if v.kind not in (Kind.COPY, Kind.CONSTANT)]


@dataclass
class _Manner:
    watcher: Watcher | None
    doubts_indices: bool = False


class _SeededInterpreter(Interpreter):
    """Seeds each random op by its site, so that two forms of a program draw the same numbers."""

    def __init__(self, schedule: Schedule, manner: _Manner) -> None:
        super().__init__(schedule)
        self._manner = manner

    def evaluate(
        self, node: Node, values: dict[Node, Any], tapes: dict[Node, Any], context: Context
    ) -> Any:
        value = super().evaluate(node, values, tapes, context)
        if self._manner.watcher:
            self._manner.watcher(node, value)
        return value

    def call(self, node: Node, value_of: Callable[[Node], Any], context: Context) -> Any:
        if self._manner.doubts_indices and _may_index(node):
            # On a GPU, a failed check of an index would end all of this process's work there.
            on_host = dataclasses.replace(
                context, device=torch.device("cpu"), kernels={}, scratch={}
            )
            super().call(node, lambda n: value_of(n).detach().cpu(), on_host)
        if not is_random(node):
            return super().call(node, value_of, context)

        def afresh(argument: Node) -> Tensor:
            # Draws follow the input's strides and alignment, which a harmless pass may change.
            value: Tensor = value_of(argument)
            return value.clone(memory_format=torch.contiguous_format)

        seed = derived_seed(generator_of(context.device).initial_seed(), info(node).site)
        with seeded(context.device, seed):
            return super().call(node, afresh, context)


def _may_index(node: Node) -> bool:
    if not is_computation(node) or info(node).role is not Role.FORWARD:
        return False
    return any(tensor_type(n).dtype in (torch.int32, torch.int64) for n in node.all_input_nodes)
