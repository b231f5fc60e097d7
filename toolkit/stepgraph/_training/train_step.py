"""`sg.TrainStep`: forward, backward and update, on the user's own model and optimizer."""

from __future__ import annotations

import functools
import inspect
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stepgraph import passes as P
from stepgraph._ir.body import Table
from stepgraph._ir.errors import StepgraphError, a_kind, suggest
from stepgraph._rewrite.passes import Pass
from stepgraph._rewrite.program import Program
from stepgraph._runtime.backends import check_backend
from stepgraph._runtime.devices import choose_device
from stepgraph._runtime.distributed import groups
from stepgraph._runtime.distributed.communicator import Communicator
from stepgraph._runtime.executor import Executor
from stepgraph._runtime.nonfinite import Nonfinite

from .batches import Flat, SizeHistory
from .memory import SharingExecutor
from .optimizers import SharedState, StockOptimizers
from .pipeline import pipeline
from .traces import Followed, Source

MOST_TRACES = 8  # that are kept
_TRACES_UNTIL_WARNING = 5  # for one reason
_log = logging.getLogger("stepgraph")


@dataclass(eq=False)
class _Built:
    """A trace's program with the passes applied. Traces that give the same program share one."""

    key: Any
    executor: SharingExecutor
    state: SharedState
    is_kept: bool


class TrainStep:
    """Each call does to the model and the optimizer what one round of an eager loop does.

    `step(batch, fetch=None)` returns the loss and the other scalars that `fn` returns, or the
    fetches that you list, as for `Executor.run`. The model's tensors and the optimizer's state are
    the executor's own memory. What changes between calls, in them or in the Python that `fn` reads,
    takes effect at the next call.

    Args:
        model: The module to train, without `DistributedDataParallel` around it.
        optimizer: An Adam, AdamW, SGD or Muon of `torch.optim`, or a list of those. The step runs
            on the device of its parameters, and trains those that require a gradient.
        fn: Called as `fn(model, **batch)`, or by position for a tuple; by default the model itself
            is. It returns the loss, or a mapping that has a `loss`.
        passes: Your own. A forward pass goes first, a gradient pass just before the clip, and any
            other at the end of its phase. One of a built-in kind, such as Amp, replaces that one.
        backend: As for Executor.
        check: As for `export`.
        timeout: As for Executor.
        **options: Those of `passes.training`, but for `shard_parameters`. The precision is by
            default "fp32", which leaves the model's dtypes as they are.

    Example:
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> step = sg.TrainStep(model, optimizer, fn=loss_fn, precision="bf16", max_norm=1.0)
        >>> step(batch)["loss"].shape
        torch.Size([])
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        fn: Callable[..., Any] | None = None,
        passes: Iterable[Pass] = (),
        *,
        backend: str = "auto",
        check: bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module) or not (fn is None or callable(fn)):
            cause = (
                f"TrainStep takes a module and a function, not {a_kind(model)} and {a_kind(fn)}."
            )
            raise StepgraphError(cause, "write TrainStep(model, optimizer, fn=loss_fn)")
        known = list(inspect.signature(P.training).parameters)[1:]
        if unknown := [name for name in options if name not in known]:
            cause = f"TrainStep has no option {unknown[0]!r}."
            raise StepgraphError(cause, suggest(unknown[0], known))
        check_backend(backend)
        self._source, self._optimizer = Source(model, fn, check), StockOptimizers(optimizer)
        self._passes = [passes] if isinstance(passes, Pass) else list(passes)
        self._options = {"precision": "fp32", **options}
        pipeline(P.Sgd(0.0), self._passes, self._options, {})  # refuses now what it would later
        self._backend, self._timeout = backend, timeout
        self._traces: list[Followed] = []  # the latest first
        self._sizes: defaultdict[Hashable, SizeHistory] = defaultdict(SizeHistory)
        self._reasons, self._cause = Counter[str](), ""  # the latter is the latest trace's
        self._built: list[_Built] = []  # likewise
        self._dropped: list[Any] = []
        self._linked: Hashable = None  # what the first of those was last linked to
        self._latest: Followed
        self._batch: Flat | None = None  # the latest call's

    @property
    def executor(self) -> Executor:
        """The one that the latest call ran on."""
        if not self._built:
            cause = "A TrainStep has no program before its first call."
            raise StepgraphError(cause, "call it on a batch first")
        return self._built[0].executor

    @property
    def program(self) -> Program:
        """What the latest call ran. Its initial weights are the model's, as they are when read."""
        return self.executor.program

    def __call__(self, batch: Any, fetch: Sequence[str] | None = None) -> dict[str, Tensor]:
        """Run forward and backward, and the update if it is due.

        The results are the loss and the other scalars that `fn` returns, or else what `fetch`
        lists, as in `Executor.run`.
        """
        flat = self._batch = Flat(batch)
        with torch.inference_mode(False), torch.no_grad():
            self._notice_moves()
            trace = self._trace_for(flat)
            built = self._prepare(trace)
            names = trace.scalars if fetch is None else [fetch] if isinstance(fetch, str) else fetch
            feeds, wanted = trace.feeds(flat), [*names, *trace.deferred.fetch]
            results = self._run(built, functools.partial(built.executor.run, feeds, wanted))
        trace.deferred.run(results, feeds, trace.values)
        return results

    def flush(self) -> None:
        """Apply the gradients merged since the last update, if there are any. Collective."""
        if self._built and self.executor.scope._merged_runs:
            with torch.inference_mode(False), torch.no_grad():
                self._notice_moves()
                built = self._prepare(self._latest)
                self._run(built, built.executor.flush)

    def find_nonfinite(self, batch: Any = None) -> Nonfinite | None:
        """As `Executor.find_nonfinite`, for a batch as a call takes it: by default the latest."""
        flat = self._batch if batch is None else Flat(batch)
        if flat is None:
            raise StepgraphError("A TrainStep has no batch before its first call.", "pass one")
        with torch.inference_mode(False), torch.no_grad():
            self._notice_moves()
            trace = self._trace_for(flat)
            return self._prepare(trace).executor.find_nonfinite(trace.feeds(flat))

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        fix = "copy the model and the optimizer, and make a TrainStep of those"
        raise StepgraphError("A TrainStep cannot be copied.", fix)

    def _run(self, built: _Built, run: Callable[[], Any]) -> Any:
        built.state.before_update()
        results = run()
        built.executor.after_run()
        if not built.executor.scope._merged_runs:
            built.state.after_update()
            self._finish_update()
        return results

    def _finish_update(self) -> None:
        self._optimizer.finish_step()

    def _notice_moves(self) -> None:
        """As by `model.to`, an assignment to `.data`, or another step that trains the tensor."""
        if self._linked and not self._built[0].executor.is_intact():
            self._linked = None
        if not self._linked:
            self._traces = [trace for trace in self._traces if not trace.retyped()]

    def _trace_for(self, batch: Flat) -> Followed:
        """On several ranks, all keep to the same trace, and make a new one together."""
        traces, device = self._traces, self._optimizer.device
        serves = bool(traces) and traces[0].serves(batch)
        world = self._built[0].executor._world if self._built else None
        if world:
            ranks = list(range(torch.distributed.get_world_size()))
            with self.executor._communicator.explained("a TrainStep's call"):
                serves = bool(
                    world.gather_on_hosts(ranks, torch.tensor([serves], device="cpu")).all()
                )
        if serves:
            return traces[0]
        world = world or groups.join_world(choose_device(device), self._timeout)
        own: dict[str, Any] = {
            "serving": [i for i, trace in enumerate(traces) if i and trace.serves(batch)],
            "shapes": {name: list(x.shape) for name, x in batch.tensors.items()},
        }
        reports = Communicator(world).agree("a TrainStep's call", lambda: own, lambda all_: all_)
        if serving := [i for i in own["serving"] if all(i in r["serving"] for r in reports)]:
            traces.insert(0, traces.pop(serving[0]))
        else:
            for report in reports:
                self._sizes[batch.structure].add(report["shapes"])
            self._cause = traces[0].reason if traces else ""
            self._warn_if_restless(self._cause)
            traces[:] = self._new_trace(batch, device), *traces[: MOST_TRACES - 1]
        return traces[0]

    def _new_trace(self, batch: Flat, device: torch.device) -> Followed:
        """The most general one that the model allows."""
        if not batch.tensors and not batch.values:
            raise StepgraphError("The batch is empty.", "pass a dict or a tuple of tensors")
        sizes, error = self._sizes[batch.structure], None
        has_numbers = bool(batch.values or self._source.moving.numbers)
        for dynamic in sizes.choices(batch.tensors):
            for symbolic in (True, False) if has_numbers else (True,):
                try:
                    return Followed(self._source, batch, dynamic, device, symbolic=symbolic)
                except StepgraphError as refusal:
                    error = refusal
        del self._sizes[batch.structure]  # the sizes were not the reason
        assert error
        raise error

    def _warn_if_restless(self, reason: str) -> None:
        self._reasons[reason] += 1
        if reason and self._reasons[reason] == _TRACES_UNTIL_WARNING:
            warnings.warn(
                f"The model has been traced {_TRACES_UNTIL_WARNING} times for changes of {reason}, "
                "and each may cost a compilation. Pad sizes that the model needs fixed, and let "
                "numbers that change meet tensors only in arithmetic.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _prepare(self, trace: Followed) -> _Built:
        """The executor for this trace, with the latest values of the model and the optimizer."""
        linked = trace, self._optimizer.structure(), trace.replacements
        if linked == self._linked and self._built[0].state.is_intact():
            self._built[0].executor.refresh()
            return self._built[0]
        self._optimizer.check()
        self._linked = None
        previous = self._built[0].executor if self._built else None
        members = self._optimizer.members(trace.tensors)
        flags = [each[:2] for each in linked[1][1:]]
        key = trace.digest, sorted(trace.unregistered), members, flags
        found = (b for b in self._built if b.key == key and b.state.accepts(trace.tensors))
        built = next(found, None) or self._build(trace, key, members, previous)
        if previous and previous is not built.executor:
            built.executor.check_can_follow(previous)
            built.executor.take_over(previous)
        others = (other for other in self._built if other is not built)
        self._built = [built, *filter(functools.partial(self._keeps, built), others)][:MOST_TRACES]
        built.executor.link(trace.tensors)
        if not (built.executor is previous and built.state.holds(trace.tensors)):
            built.state.link(trace.tensors)
        for name in built.executor.program._body.table(Table.RAW):
            if name in trace.tensors:
                trace.tensors[name].grad = None
        self._linked, self._latest = linked, trace
        return built

    def _keeps(self, current: _Built, other: _Built) -> bool:
        """One with memory of its own is given up, unless it has been needed again before."""
        if other.is_kept or other.executor.shares_buffers_with(current.executor):
            return True
        self._dropped = [other.key, *self._dropped[:MOST_TRACES]]
        return False

    def _build(
        self,
        trace: Followed,
        key: Any,
        members: dict[int, list[str]],
        previous: SharingExecutor | None,
    ) -> _Built:
        trained = {name: trace.tensors[name] for names in members.values() for name in names}
        if not trained:
            raise StepgraphError(
                "The loss depends on none of the optimizer's parameters that require a gradient.",
                "give the optimizer this model's parameters, after any change of their device",
            )
        if previous:
            is_retraced = trace.digest != self._built[0].key[0]
            cause = self._cause if is_retraced else "the optimizer's groups, options or state"
            _log.warning(
                "stepgraph builds the step again, after a change of %s.",
                cause or "another rank's batch",
            )
        program = trace.training_only(trained)
        places = program._body.flag_places()
        always = {name: x for name, x in trained.items() if name not in places}
        cohorts = list(self._optimizer.cohorts(always).values())
        update = self._optimizer.as_pass(members, cohorts)
        passes = pipeline(update, self._passes, self._options, trace.tensors)
        executor = SharingExecutor(
            program.apply(*passes),
            trace.tensors,
            trace.unregistered,
            previous,
            device=self._optimizer.device,
            backend=self._backend,
            timeout=self._timeout,
        )
        state = SharedState(self._optimizer, executor._storage.tensors, members, cohorts, places)
        return _Built(key, executor, state, is_kept=key in self._dropped)
