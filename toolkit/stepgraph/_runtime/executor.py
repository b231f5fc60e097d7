"""`sg.Executor`: runs a program on a device."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from stepgraph._ir.body import Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.evaluation import plain_torch
from stepgraph._ir.op import is_repeatable
from stepgraph._ir.parallel.mesh import DATA, TENSOR, Mesh
from stepgraph._ir.state.variables import Kind
from stepgraph._lowering.passes.checks import PASSED
from stepgraph._lowering.placing import place
from stepgraph._lowering.schedule import Blocks, Schedule, make_schedule
from stepgraph._rewrite.program import Program

from . import failures
from .backends import ReferenceBackend, check_backend, make_backend
from .checkpoints import contents, loading, saving
from .checkpoints.reader import as_folder
from .devices import check_float8, choose_device, usable_backend
from .distributed import groups, initial_state, startup
from .distributed.collective_check import CollectiveCheck
from .distributed.communicator import Communicator, DistributedStorage
from .feeds import checked_feeds, on_device
from .fetches import Fetches
from .module_outputs import fetch_modules
from .monitor import Monitor
from .nonfinite import Nonfinite, find_nonfinite
from .out_of_memory import Adviser
from .randomness import generator_kept, rank_stream
from .scope import Scope
from .sizing import Sizer
from .state_guard import Progress
from .storage import Storage


class Executor:
    """Runs a program, on the GPU if there is one, and as one rank of many under torchrun.

    A method that is called *collective* must be called by every rank, in the same order.

    Args:
        program: What to run.
        device: "cpu", "cuda" or "cuda:N"; by default the GPU if there is one, and under torchrun
            the local rank's.
        backend: "reference" (op by op), "lowered" (the lowered graph, op by op), "compiled"
            (generated kernels in a CUDA graph, for each shape), "onnxruntime", or "auto": the
            reference on a CPU, and on a GPU compiled code that all shapes share.
        scope: State to use and to share. The names that it lacks get the program's initial values.
        timeout: How many seconds a rank waits for the others before it raises. It becomes the
            process group's. By default it is the group's own, or 600 if the executor starts it.

    Example:
        >>> exe = sg.Executor(program)
        >>> losses = [exe.run(batch)["loss"].item() for _ in range(3)]
        >>> model.load_state_dict(exe.state_dict())
        <All keys matched successfully>
    """

    _monitored = True  # whether skipped updates and failed checks are errors

    def __init__(
        self,
        program: Program,
        *,
        device: torch.device | str | None = None,
        backend: str = "auto",
        scope: Scope | None = None,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(program, Program):
            cause = f"Executor runs a Program, not a {type(program).__name__}."
            raise StepgraphError(cause, "make one with sg.export(model, inputs)")
        if not isinstance(scope, Scope | None):
            cause = f"scope must be a Scope, not a {type(scope).__name__}."
            raise StepgraphError(cause, "pass another executor's .scope, or use program.with_state")
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            cause = f"timeout must be a positive number of seconds, not {timeout!r}."
            raise StepgraphError(cause, "pass one, such as timeout=1800, or leave it out")
        check_backend(backend)
        self._program, self._body = program, program._body
        self._device = choose_device(device)
        check_float8(self._body, self._device)
        backend = usable_backend(backend, self._body, self._device)
        self._scope = Scope() if scope is None else scope
        self._adviser = Adviser(self._body, self._device)
        with (
            failures.reading("Executor()", lambda: self._advise(None)),
            self._running(),
            self._scope._admitting(),
        ):
            self._world = groups.join_world(self._device, timeout)
            self._communicator = Communicator(self._world)
            with self._communicator.explained("Executor()"):
                self._start(backend)
        body = self._body
        self._communicator.runs = 0 if body.trains() or body.gathers_weights() else None
        self._assigned = [n for n in body.assigned() if body.variables[n].kind is not Kind.COPY]
        self._window = frozenset(n for n, v in body.variables.items() if v.kind is Kind.WINDOW)
        self._sizer = Sizer(body, self._storage.tensors)
        self._monitor = Monitor(body, self._storage.tensors, self._scope._checks)
        self._fetches = Fetches(program, body, self._storage, self._scope)
        self._collective_check = CollectiveCheck(body, self._mesh, self._world, self._scope)
        self._schedules: dict[tuple[Blocks, tuple[str, ...]], Schedule] = {}

    @property
    def program(self) -> Program:
        return self._program

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def scope(self) -> Scope:
        """The state by name: parameters, `NAME@m`, `NAME@v`, `@lr`, `@loss_scale`, `@step`."""
        return self._scope

    @property
    def data_rank(self) -> int:
        """Which share of the data this process should read."""
        return self._mesh.rank(DATA)

    @property
    def data_size(self) -> int:
        """How many shares of the data there are."""
        return self._mesh.size(DATA)

    def run(self, feed: Mapping[str, Any], fetch: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Run one step, and the update if it is due. The results belong to the caller.

        `fetch` lists outputs, `NAME@GRAD`, `@grad_norm` and `@skipped`; and modules, for what
        they return, and `MODULE@GRAD`. By default it is the loss of a training program, and all
        outputs of any other.
        """
        body, scope = self._body, self._scope
        if self._program._model:
            self._program._model.check_unchanged(lambda: checked_feeds(body, feed)[1])
        request, of_modules = self._fetches.request(fetch), {}
        if modules := request.modules:
            with self._rehearsing("run()", feed) as (feeds, context):
                of_modules = fetch_modules(self._program._baseline, modules, feeds, scope, context)
        with (
            self._changing("run()", lambda: self._advise(feed)),
            self._communicator.explained("run()"),
        ):
            tensors, dims = checked_feeds(body, feed)
            due = body.every == 1 or scope._merged_runs + 1 >= body.every
            blocks = Blocks.BOTH if due else Blocks.STEP
            results = self._execute(blocks, request.outputs, tensors, dims)
            fetched = {n: self._fetched(source, results) for n, source in request.sources.items()}
            if self._device.type == "cpu":
                self._collective_check.after_run()
            return fetched | of_modules

    def flush(self) -> None:
        """Apply the gradients merged since the last update, if there are any. Collective."""
        if self._body.every == 1:
            return
        with self._changing("flush()"), self._communicator.together("flush()"):
            if self._scope._merged_runs:
                self._execute(Blocks.UPDATE, (), {}, {})

    def find_nonfinite(self, feed: Mapping[str, Any]) -> Nonfinite | None:
        """The op that first makes an inf or NaN which reaches the loss or a gradient, or None.

        It runs the forward and the backward op by op, with the draws that the next run would make
        on the reference back end, and changes no state. Collective.
        """
        with self._rehearsing("find_nonfinite()", feed) as (feeds, context):
            return find_nonfinite(self._body, {**self._storage.tensors, **feeds}, context)

    def state_dict(self, *, frozen: bool = True) -> dict[str, Tensor]:
        """A copy of the weights and buffers, as `model.load_state_dict` takes them. Collective.

        `frozen=False` leaves out those that training does not change. After ShardParameters all
        come on the CPU, since together they may not fit the GPU; so do quantized ones, as floats.
        """
        state, left_out = {}, set() if frozen else contents.frozen(self._body)
        is_large = self._body.gathers_weights()
        with self._reading("state_dict()"), self._communicator.together("state_dict()"):
            self._collective_check.between_runs(wait=True)
            for name, variable in self._body.variables.items():
                if variable.keys and name not in left_out:
                    value = self._scope[name].to(variable.model_dtype or variable.type.dtype)
                    value = value.cpu() if is_large or variable.quantization else value
                    state.update(dict.fromkeys(variable.keys, value))
        return state | self._program._extra_state()

    def save(
        self,
        folder: str | os.PathLike[str],
        extra: Any = None,
        *,
        frozen: bool = True,
        background: bool = False,
    ) -> None:
        """Write all state, with the random generators' and rank 0's `extra`, a JSON value.

        If this fails or is killed, or the state has turned to NaN, the folder's previous checkpoint
        stays whole. With `frozen=False`, what training does not change is left out, and `load`
        checks by a digest that its executor has the same values. Collective.

        With `background`, it returns once the state is copied to the host. If the writing then
        fails, a later `run`, `save`, `load` or `wait_for_save` raises.
        """
        path, saves = as_folder(folder), self._scope._checks.saves
        with self._reading("save()"):
            futures.wait(saves)  # its failure is raised below, and does not stop this one
            self._join_window()
            self._refresh()
            with self._communicator.together(f"save({str(path)!r})"):
                self._collective_check.between_runs(wait=False)
                pending = self._scope._merged_runs if self._body.every > 1 else 0
                writing = saving.save(
                    path,
                    extra,
                    self._body,
                    self._storage,
                    self._communicator,
                    pending,
                    frozen=frozen,
                    background=background,
                )
                try:
                    self._collective_check.between_runs(wait=True)  # only now: the work is safe
                finally:  # however soon it fails, that is for a later call
                    saves.extend([writing] if writing else [])

    def wait_for_save(self) -> None:
        """Return once a save in the background is on disk, or raise its failure. Collective."""
        with self._running():
            self._communicator.agree("wait_for_save()", self._scope._checks.finish_saves)

    def load(self, folder: str | os.PathLike[str]) -> Any:
        """Resume from what `save` wrote, on any number of ranks, and return its `extra`.

        If it raises because of the checkpoint, no state has changed on any rank. Collective.
        """
        path, storage = as_folder(folder), self._storage
        with self._changing("load()"):
            with storage.guard.writing(storage.tensors):
                extra = loading.load(path, self._body, storage, self._scope, self._communicator)
            self._scope._spoiled -= self._body.variables.keys()
            for name in self._body.variables:
                self._scope._unconfirmed.pop(name, None)
            storage.guard.progress = Progress.DONE
        return extra

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        fix = "write sg.Executor(exe.program, scope=copy.deepcopy(exe.scope))"
        raise StepgraphError("An executor cannot be copied.", fix)

    def _start(self, backend: str) -> None:
        if self._world:
            startup.check_same_program(self._body, self._communicator)
        self._communicator.agree(
            "Executor()", lambda: initial_state.check_values(self._body, self._scope)
        )
        self._mesh = mesh = self._join()
        startup.check_ranks(self._body, mesh)
        body, device = self._body, self._device
        guards = self._monitored and (device.type == "cuda" or backend == "compiled")
        context = Context(device, {}, mesh, body.variables, body.buffers, guards_indices=guards)
        self._body = body = place(body, context)[0]
        self._storage = self._allocate(body, context)
        self._backend = make_backend(backend, body, self._storage)
        with self._communicator.together("Executor()"):
            initial_state.fill(body, self._storage, self._scope, self._communicator)
        if self._world:
            self._world.users.add(self)
        self._shares_draws = mesh.size(TENSOR) > 1 and any(
            node.op == "call_function" and not is_repeatable(node) for node in body.graph.nodes
        )

    def _allocate(self, body: Body, context: Context) -> DistributedStorage:
        return DistributedStorage(body, context, self._communicator)

    def _advise(self, feed: Mapping[str, Any] | None) -> str:
        own_bytes = self._storage.nbytes if hasattr(self, "_storage") else 0
        return self._adviser.advise(feed, self._mesh.world_size, own_bytes)

    def _release(self) -> None:
        """The process group is about to end."""
        self._backend = ReferenceBackend(self._storage)

    def _refresh(self) -> None:
        """Take over what the scope's other executors have written."""
        failures.check_usable(self._scope)
        latest, stale = self._scope._latest, self._scope._stale[self._storage]
        holders = ((name, latest[name]) for name in stale) if self._world else ()
        sharded = any(isinstance(held, Storage) and held.is_sharded(n) for n, held in holders)
        doing = "a read of another executor's sharded state"
        with self._communicator.together(doing) if sharded else nullcontext():
            self._scope._refresh(self._storage)

    def _join(self) -> Mesh:
        return groups.join(self._body.axes, self._device)

    @contextmanager
    def _running(self) -> Iterator[None]:
        on_gpu = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with on_gpu, self._scope._exclusive(), plain_torch(self._device):
            yield

    def _join_window(self) -> None:
        if self._body.every > 1:
            self._scope._join_window(self._window)

    @contextmanager
    def _reading(self, doing: str) -> Iterator[None]:
        with failures.reading(doing), self._running():
            failures.check_not_nested(self._scope)
            yield

    @contextmanager
    def _rehearsing(
        self, doing: str, feed: Mapping[str, Any]
    ) -> Iterator[tuple[dict[str, Tensor], Context]]:
        """For computing as the next run will, without a change to the state or the generator."""
        body = self._body
        with self._reading(doing), self._communicator.together(doing):
            tensors, dims = checked_feeds(body, feed)
            self._refresh()
            feeds = on_device(body, tensors, self._device)
            with generator_kept(self._device), self._drawing(), failures.computing_on_feeds():
                yield feeds, dataclasses.replace(self._storage.context, dims=dims)

    @contextmanager
    def _changing(self, doing: str, advice: failures.Advice | None = None) -> Iterator[None]:
        communicates = bool(self._world) and (
            self._communicator.runs is not None or bool(self._body.axes)
        )
        storage, scope = self._storage, self._scope
        with self._running():
            failures.check_not_nested(scope)
            self._join_window()
            with failures.changing(doing, storage, scope, advice, communicates=communicates):
                yield

    def _drawing(self) -> AbstractContextManager[None]:
        gather = self._world.gather_on_hosts if self._world and self._shares_draws else None
        return rank_stream(self._device, self._mesh, gather)

    def _schedule(self, blocks: Blocks, outputs: tuple[str, ...]) -> Schedule:
        if (blocks, outputs) not in self._schedules:
            checks = blocks is not Blocks.UPDATE and PASSED in self._body.binds(Table.OUTPUTS)
            fetch = (*outputs, PASSED) if checks else outputs
            made = make_schedule(self._body, blocks, fetch, overlap=self.data_size > 1)
            self._schedules[blocks, outputs] = made
        return self._schedules[blocks, outputs]

    def _execute(
        self,
        blocks: Blocks,
        fetch: Sequence[str],
        feeds: Mapping[str, Tensor],
        dims: Mapping[str, int],
    ) -> dict[str, Tensor]:
        body, scope, world = self._body, self._scope, self._world
        schedule = self._schedule(blocks, self._fetches.in_graph(fetch))
        self._communicator.check_alive()
        self._refresh()
        captures = self._backend.captures(schedule)
        with failures.computing_on_feeds():
            counted = self._sizer.sizes(schedule, feeds, dims, for_graphs=captures)
        peers, dims = self._collective_check.before_run(
            schedule, feeds, dims, counted, fetch, self._backend.kind_of_graph if captures else None
        )
        feeds = on_device(body, feeds, self._device)
        with self._drawing(), failures.computing_on_feeds():
            results = self._backend.run(schedule, feeds, dims, peers)
        scope._wrote(self._storage, self._assigned)
        if body.every > 1:
            scope._merged_runs = scope._merged_runs + 1 if blocks is Blocks.STEP else 0
        if self._communicator.runs is not None and blocks is not Blocks.UPDATE:
            self._communicator.runs += 1
        self._storage.guard.progress = Progress.DONE
        if world and self._device.type == "cuda":
            done = torch.cuda.Event()
            done.record()
            world.watchdog.expect(done, world.timeout)
        if self._monitored and blocks is not Blocks.UPDATE:
            self._monitor.after_step(results)
        if self._monitored and blocks is not Blocks.STEP:
            self._monitor.after_update(results)
        return results

    def _fetched(self, source: str, results: Mapping[str, Tensor]) -> Tensor:
        return self._fetches.value(source, results)
