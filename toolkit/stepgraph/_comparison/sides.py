"""One side of a comparison: an executor that shows all that it computes.

The leader's trained state is rounded to fp32 between runs, so the others can hold it in fp32, and
they share it where they can. What never changes stays in the
program's own dtypes, and is held once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from stepgraph._ir.body import Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import info, is_bind, items
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import EXPERT, Mesh
from stepgraph._ir.parallel.placement import Partial
from stepgraph._ir.state.variables import LOSS_SCALE, Kind, gradient_name, unflatten
from stepgraph._ir.types import at_least_fp32
from stepgraph._lowering.schedule import Write
from stepgraph._mixtures.regions import read_for_others
from stepgraph._ops.optim.fused import FUSED
from stepgraph._rewrite.program import Program
from stepgraph._runtime.backends import ReferenceBackend
from stepgraph._runtime.distributed import groups
from stepgraph._runtime.distributed.communicator import DistributedStorage
from stepgraph._runtime.executor import Executor

from .blocks import BlockBackend, Manner, Watcher
from .measures import Stage
from .variants import GIVEN, RAW

# It is given a run's outputs, its whole gradients with the loss scale in them, and the new state.
Show = Callable[[Stage, str, Tensor], None]
_CHUNK = 2**25
LARGE_STATE = 2**28  # elements


@dataclasses.dataclass(frozen=True)
class Setting:
    """What all sides have in common."""

    device: torch.device
    axes: Mapping[str, int]  # the candidate's, so that each rank has the same data on every side
    dealt_out: Collection[str]  # experts' tensors, whose gradients are means over the expert axis
    compared: Sequence[str]  # the state that followers take over from the leader after each run
    frozen: Collection[str]
    stored: Mapping[str, torch.dtype]  # for each variable, a dtype that holds it between runs

    @staticmethod
    def of(candidate: Body, baseline: Body, device: torch.device) -> Setting:
        """From the programs in their own precision."""
        assigned = candidate.assigned() | baseline.assigned()
        variables = [*candidate.variables.values(), *baseline.variables.values()]
        frozen = {v.name for v in variables if v.kind in (Kind.PARAMETER, Kind.BUFFER)} - assigned
        stored: dict[str, torch.dtype] = {}
        for variable in (v for v in variables if v.kind not in (Kind.CONSTANT, Kind.COPY)):
            name, dtype = variable.name, variable.type.dtype
            if dtype.is_floating_point:
                dtype = dtype if name in frozen else at_least_fp32(dtype)
                same = stored.setdefault(name, dtype) == dtype
                stored[name] = dtype if same else torch.promote_types(dtype, stored[name])
        for copy in (v for v in variables if v.kind is Kind.COPY and v.source in stored):
            stored[copy.name] = stored[copy.source or ""]
            frozen |= {copy.name} - assigned if copy.source in frozen else set()
        dealt_out = {n for b in (candidate, baseline) for n in b.dealt_out() | read_for_others(b)}

        def is_comparable(name: str) -> bool:
            """An expert's sum of gradients covers its whole group on one side, and one side may
            merge gradients after their reduction. The update then shows those sums."""
            pair = candidate.variables[name], baseline.variables[name]
            is_reduced_alike = len({bool(v.placements.find(Partial)) for v in pair}) == 1
            return is_reduced_alike and not (
                name.partition("@")[0] in dealt_out and pair[0].kind is Kind.WINDOW
            )

        ours = set(_public_state(candidate))
        compared = [
            name for name in _public_state(baseline) if name in ours and is_comparable(name)
        ]
        return Setting(device, candidate.axes, dealt_out, compared, frozen, stored)


class Side(Executor):
    """`earlier` are the other sides, the leader first. On the reference back end, `watcher` is
    shown every value."""

    _monitored = False  # a comparison forces skips, and reports them itself

    def __init__(
        self,
        body: Body,
        setting: Setting,
        backend: str,
        watcher: Watcher | None,
        earlier: Sequence[Side],
    ) -> None:
        self.body, self._setting = body, setting
        self._averaged = set(setting.dealt_out) - body.dealt_out()
        # Such a follower can show its new state without taking it on.
        laid_out = body.buffers or body.axes or any(v.order for v in body.variables.values())
        has_its_own = body.assigned().intersection(_public_state(body)) - set(setting.compared)
        is_plain = backend == "reference" and not (laid_out or has_its_own)
        self.assigns: bool = not (earlier and is_plain)
        self.rounded = set() if earlier else _rounded_as_written(body, setting)
        self.borrowed: dict[str, Tensor] = {}
        for lender in earlier:
            self.borrowed |= self._loans(lender)
        values = {name: x for name, x in body.values.items() if name not in self.borrowed}
        unfilled = Program(dataclasses.replace(body, values=values))
        super().__init__(unfilled, device=setting.device, backend=backend)
        self.manner = Manner(watcher, self.assigns)
        self.placed = self._body  # after the mesh passes: its nodes are those that are watched
        if isinstance(self._backend, ReferenceBackend):
            self._backend = BlockBackend(self._storage, self.manner)
        # The leader's gradients go straight to the back end, without a copy in another dtype.
        feeds = {name: type for name, type in body.feeds.items() if not name.endswith(GIVEN)}
        self._body = dataclasses.replace(self._body, feeds=feeds)
        self.mesh, self.backend_name = self._mesh, self._backend.name
        self._gradient_names = list(body.table(Table.RAW))
        self._fetch = list(body.model_outputs())

    @property
    def kernels(self) -> dict[str, str]:
        return dict(self._storage.context.kernels)

    @property
    def loss_scale(self) -> float:
        scaled = LOSS_SCALE in self.scope and self.body.loss is not None
        return float(self.peek(LOSS_SCALE)) if scaled else 1.0

    def doubt_indices(self) -> None:
        """From now on, feeds may be invalid: an index out of range is to raise, even on a GPU."""
        self.manner.doubts_indices = self._device.type != "cpu"

    def reading_state(self) -> AbstractContextManager[object]:
        """Ranks then meet once, and not for each sharded tensor."""
        return self._communicator.together("a comparison")

    def peek(self, name: str) -> Tensor:
        """The whole tensor, without a copy where that can be."""
        storage = self._storage
        held = None if storage.is_sharded(name) else storage.tensors.get(name)
        is_whole = held is not None and held.shape == storage.variables[name].whole_shape
        return held if held is not None and is_whole else storage.read(name)

    def put(self, name: str, value: Tensor) -> None:
        """Even what a wrong pass has put out of range."""
        self._storage.write(name, value)

    def round_state(self) -> None:
        """In place, so that a copy which has fallen behind its source stays behind."""
        packed, stored = self.body.homes(), self._setting.stored
        for name, held in self._storage.tensors.items():
            owner = self.body.buffers[name].members[0] if name in self.body.buffers else name
            if held.dtype == torch.float64 != stored.get(owner, held.dtype) and name not in packed:
                flat = held.as_strided([held.numel()], [1])
                for chunk in flat.split(_CHUNK):
                    chunk.copy_(chunk.to(stored[owner]))

    def follow(self, gradients: Mapping[str, Tensor], ratio: float) -> None:
        """The next run updates from these gradients, times `ratio`."""
        self.manner.given.clear()
        for name in self._gradient_names:
            names = self.body.logical_names([name])
            if len(names) > 1:
                part, factor = gradients[names[self.mesh.rank(EXPERT)]], ratio * len(names)
            else:
                is_cut = self.body.variables[name].split_axis == EXPERT
                part = self._storage.part_of(name, gradients[name])
                factor = ratio * self.mesh.size(EXPERT if is_cut else None)
            self.manner.given[name + GIVEN] = part if factor == 1 else part.double() * factor

    def observe(
        self, feeds: Mapping[str, Tensor] | None, show: Show, state: Sequence[str], *, fetched: bool
    ) -> None:
        """Run once, or without `feeds` flush. Of the state, `show` is given those names.

        With `fetched`, the outputs include what users fetch as `NAME@GRAD`.
        """
        unshown = dict.fromkeys(state)

        def found(what: str | Write, value: Tensor) -> None:
            if isinstance(what, str):
                self._show_output(what, value, show)
            elif what.name in unshown:
                del unshown[what.name]
                show(Stage.STATE, what.name, value)

        self.manner.show = found
        try:
            if feeds is None:
                self.flush()
            else:
                also = map(gradient_name, self._gradient_names if fetched else ())
                self.run({name: feeds[name] for name in self._body.feeds}, [*self._fetch, *also])
            with self.reading_state():
                for name in unshown:
                    show(Stage.STATE, name, self.peek(name))
        finally:
            self.manner.show = None  # a cycle would keep the memory until the collector comes

    def _join(self) -> Mesh:
        return groups.join({**self._setting.axes, **self.body.axes}, self._device)

    def _loans(self, lender: Side) -> dict[str, Tensor]:
        """The tensors of `lender` that can be ours too."""
        ours, theirs, held = self.body, lender.body, lender._storage.tensors
        wanted = self._setting.frozen if self.assigns or lender.assigns else ours.variables
        both = [v for n, v in ours.variables.items() if n in wanted and n in theirs.variables]
        both = [variable for variable in both if variable.graph_name in held]
        names = {v.name for v in both if _starts_alike(v.name, ours, theirs)}
        copies = (v for v in both if v.kind is Kind.COPY and v == theirs.variables[v.name])
        names |= {copy.name for copy in copies if copy.source in names}
        for name, buffer in ours.buffers.items():
            is_lent = buffer == theirs.buffers.get(name) and names.issuperset(buffer.members)
            names = names | {name} if is_lent else names.difference(buffer.members)
        return {n: held[ours.variables[n].graph_name if n in ours.variables else n] for n in names}

    def _allocate(self, body: Body, context: Context) -> DistributedStorage:
        stored, homes = self._setting.stored, body.homes()
        known = (*body.buffers, *(name for name, v in body.variables.items() if v.in_graph))
        given = {name: self.borrowed[name] for name in known if name in self.borrowed}

        def is_narrowed(name: str) -> bool:
            is_wide = body.variables[name].type.dtype == torch.float64 and name in stored
            return is_wide and (
                name in self._setting.frozen or name in self.rounded or not self.assigns
            )

        for name, buffer in body.buffers.items():
            dtypes = {stored.get(member) for member in buffer.members}
            if name not in given and len(dtypes) == 1 and all(map(is_narrowed, buffer.members)):
                size = context.layout(name, buffer.shard_axis).shard_size
                given[name] = torch.zeros(size, dtype=dtypes.pop(), device=context.device)
        for name, variable in body.variables.items():
            if name in given or name in homes or not (variable.in_graph and is_narrowed(name)):
                continue
            source = body.variables.get(variable.source or "")
            same = variable.kind is Kind.COPY and source and source.order == variable.order
            if same and variable.source in given and variable.source not in homes:
                given[name] = given[variable.source]
            else:
                flat = torch.zeros(variable.type.numel(), dtype=stored[name], device=context.device)
                given[name] = unflatten(flat, variable)
        return DistributedStorage(body, context, self._communicator, given)

    def _fetched(self, source: str, results: Mapping[str, Tensor]) -> Tensor:
        if source in results and self.manner.show:
            self.manner.show(source, results[source])
        return torch.empty(0)

    def _show_output(self, output: str, value: Tensor, show: Show) -> None:
        is_raw, parameter = output.endswith(RAW), output.rpartition("@")[0]
        if not (is_raw or output.endswith(gradient_name(""))):
            show(Stage.OUTPUT, output, value)
            return
        for name in self.body.logical_names([parameter]):
            whole = self._storage.whole_gradient(name, value)
            if name in self._averaged:
                share = whole.to(at_least_fp32(whole.dtype)) / self.mesh.size(EXPERT)
                whole = all_reduce(share, self.mesh, EXPERT)
            show(Stage.GRADIENT, name if is_raw else gradient_name(name), whole)


def _rounded_as_written(body: Body, setting: Setting) -> set[str]:
    """Large state that a fused update computes in float64 and can store in fp32 at once, since
    nothing else of the same run reads the new values."""
    found = set[str]()
    for update in (node for node in body.graph.nodes if node.target in FUSED.values()):
        buffers = [n for n in update.all_input_nodes if info(n).name in body.buffers]
        buffers = [node for node in buffers if node.op == "placeholder"]
        new_values = (item for index, item in items(update).items() if index > 1)
        is_private = all(len(node.users) == 1 for node in buffers)
        if is_private and all(is_bind(user) for item in new_values for user in item.users):
            found.update(*(body.buffers[info(node).name].members for node in buffers))
    types = {name: body.variables[name].type for name in found}
    narrowed = {
        n for n in found if types[n].dtype == torch.float64 != setting.stored.get(n, torch.float64)
    }
    return narrowed if sum(types[name].numel() for name in narrowed) > LARGE_STATE else set()


def _starts_alike(name: str, one: Body, other: Body) -> bool:
    """Whether a variable has one layout and one initial value in both, whatever its dtypes."""
    variables = one.variables[name], other.variables[name]
    forms = {
        (v.type.shape, v.order, v.placements, v.quantization, v.source, v.fill) for v in variables
    }
    if len(forms) > 1 or any(v.kind in (Kind.COPY, Kind.CONSTANT) for v in variables):
        return False
    a, b = one.values.get(name), other.values.get(name)
    return a is b or (a is not None and b is not None and a.dtype == b.dtype and torch.equal(a, b))


def _public_state(body: Body) -> list[str]:
    """All state but copies and constants, assigned or not: a pass may have lost an assignment."""
    return [n for n, v in body.variables.items() if v.kind not in (Kind.COPY, Kind.CONSTANT)]
