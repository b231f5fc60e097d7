"""A trace of the model, and whether it still serves."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph._compat.hooks import has_tensor_hooks, hooks_registered
from stepgraph._frontend.export import exported
from stepgraph._frontend.guards import Change, Subject
from stepgraph._frontend.tracer.fingerprints import identity
from stepgraph._frontend.tracer.python.places import is_a
from stepgraph._frontend.tracer.state import Held, held_by
from stepgraph._frontend.tracer.tracing import Trace, Tracer, named_outputs
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.printer import program_text
from stepgraph._ir.state.initializers import FromFunction
from stepgraph._ir.state.variables import Kind
from stepgraph._rewrite.program import Program
from stepgraph._runtime.feeds import checked_feeds

from .batches import Flat, rebuilt
from .deferred import Deferred
from .symbols import NeedsFeeds, Symbols, can_be_fed, is_plain

_MOST_SHAPES = 4096


class Moving:
    """The numbers and the unregistered tensors that have been seen to change."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, Change] = {}  # by their place
        self.counts = Counter[Hashable]()
        self.tensors: list[Tensor] = []
        self.own = weakref.WeakValueDictionary[int, Tensor]()  # the copies that runs write to

    def note(self, change: Change) -> None:
        if change.subject is Subject.TENSOR and is_a(change.new, Tensor):
            self.tensors = [x for x in self.tensors if x is not change.new] + [change.new]
        elif can_be_fed(change.old) and can_be_fed(change.new) and change.can_be_replaced():
            self.numbers[change.place] = change
            self.counts[change.place] += 1


class _FollowingTracer(Tracer):
    """It takes as state the modules that the code reaches outside the model, such as a teacher."""

    def __init__(self, model: nn.Module, fn: Callable[..., Any], tensors: list[Tensor]) -> None:
        super().__init__(model, fn)
        self._moving = set(map(id, tensors))
        self._take_in()

    def trace(self, *args: Any, **kwargs: Any) -> Trace:
        while True:  # what is outside shows only as the code runs
            try:
                trace = super().trace(*args, **kwargs)
            except StepgraphError:
                if not self._take_in():
                    raise
            else:
                if not self._take_in():
                    return trace

    def _take_in(self) -> bool:
        known, found = {id(held.tensor) for held in self.state}, list[Held]()
        covered = set(map(id, self.model.modules()))
        for value in self.around.objects():
            if is_a(value, nn.Module) and id(value) not in covered:
                covered.update(map(id, value.modules()))
                found += held_by(value)
            elif type(value) is nn.Parameter or _is_trained_leaf(value):
                found.append(Held(value, Kind.PARAMETER, ["parameter"]))
            elif id(value) in self._moving:
                found.append(Held(value, Kind.CONSTANT, ["tensor"]))
        before = len(self.state)
        for held in found:
            if id(held.tensor) not in known:
                known.add(id(held.tensor))
                name = f"outside{len(self.state)}.{held.name}"
                self.state.append(dataclasses.replace(held, names=[name], keys=[]))
        for held in self.state:
            if held.kind is Kind.CONSTANT and id(held.tensor) in self._moving:
                held.kind = Kind.BUFFER
        return len(self.state) > before


def _is_trained_leaf(value: Any) -> bool:
    return type(value) is Tensor and value.is_leaf and value.requires_grad


@dataclasses.dataclass(frozen=True)
class Source:
    """What a TrainStep traces."""

    model: nn.Module
    fn: Callable[..., Any] | None
    check: bool
    moving: Moving = dataclasses.field(default_factory=Moving)

    def call(self, model: nn.Module, batch: Any) -> Any:
        function = functools.partial(self.fn, model) if self.fn else model
        if is_a(batch, Mapping):
            return function(**batch)
        return function(*batch) if is_a(batch, list | tuple) else function(batch)


class Followed:
    """A forward program, whose state is the model's own tensors.

    With `symbolic`, numbers in the batch and those that have changed are traced as Symbols.
    """

    def __init__(
        self, source: Source, batch: Flat, dynamic: Any, device: torch.device, *, symbolic: bool
    ) -> None:
        self.structure, self.reason, self.replacements = batch.structure, "", 0
        self._moving, self._device, self._fitting = source.moving, device, set[Hashable]()
        places = {f"{c.name}#{i}": c for i, c in enumerate(source.moving.numbers.values())}
        places = {name: c for name, c in places.items() if symbolic and can_be_fed(c.current())}
        self.values = {name: change.current() for name, change in places.items()} | batch.values
        restless = {name for name, c in places.items() if source.moving.counts[c.place] > 1}
        self._symbols = symbols = Symbols(self.values, restless | batch.values.keys())
        given: dict[str, Any] = {name: symbols.source(name) for name in batch.values}
        given |= {n: x._pin() for n, x in given.items() if not symbolic and is_plain(x._now())}
        calls: list[Deferred] = []

        def fn(model: nn.Module, /, **feeds: Tensor) -> dict[str, Tensor]:
            deferred = Deferred(*calls)
            with symbols.reading(feeds), deferred.collecting(feeds) as more:
                result = source.call(model, rebuilt(batch.structure, feeds, given.__getitem__))
                outputs = named_outputs(result) | more
            calls[:] = calls or [deferred]
            return outputs

        vars(fn)["func"] = source.fn  # by which the tracer finds what that refers to
        with ExitStack() as replaced:
            for name, change in places.items():
                replaced.enter_context(change.replaced_by(symbols.source(name)))
            while True:
                inputs = {name: x.detach().to(device) for name, x in batch.tensors.items()}
                inputs |= symbols.feeds(self.values, device)
                tracer = functools.partial(_FollowingTracer, tensors=source.moving.tensors)
                try:
                    converted, self._guards, _ = exported(
                        source.model,
                        inputs,
                        fn,
                        dynamic,
                        source.check,
                        follow=True,
                        tracer_type=tracer,
                    )
                    break
                except NeedsFeeds:
                    continue
        self.deferred, self._hooks_seen = calls[0], hooks_registered()
        names = {change.place: name for name, change in places.items()}
        for change in self._guards.changes():  # the numbers are back in their places
            if change.place in names:
                self._guards.watch(change, functools.partial(self._receive, names[change.place]))
        self._take(converted.body, converted.held)

    def _receive(self, name: str, value: Any) -> bool:
        self.values[name] = value
        return type(value) in (float, int) or can_be_fed(value)

    def _take(self, body: Any, held: Mapping[str, Held]) -> None:
        """Keep the state that the graph uses, and no copy of it."""
        self._assigned = body.assigned()
        used = body.placeholders().keys() | self._assigned
        body.variables = {name: v for name, v in body.variables.items() if name in used}
        constants = [name for name, v in body.variables.items() if v.kind is Kind.CONSTANT]
        body.values = {name: body.values[name] for name in constants}
        self.tensors = {name: held[name].tensor for name in body.variables if name not in constants}
        moving = set(map(id, self._moving.tensors))
        self.unregistered = {n for n, x in self.tensors.items() if id(x) in moving} - self._assigned
        for name in self._assigned:
            if held[name].kind is Kind.CONSTANT and held[name].places:
                self._make_own(name, held[name])
        self._single = {name for name in self.tensors if len(held[name].names) == 1}
        tensors = self.tensors

        def read(name: str, *_: Any) -> Tensor:
            return tensors[name]

        for name, x in tensors.items():
            if x.device != self._device and name not in self.unregistered:
                cause = (
                    f"{name!r} is on {x.device}, but the optimizer's parameters on {self._device}."
                )
                raise StepgraphError(cause, "put all modules of the step on one device")
            shape, nothing = tuple(x.shape), torch.empty(0)
            body.initializers[name] = FromFunction(read, name, shape, x.dtype, 0, nothing)
        self.types = {name: (x.shape, x.dtype, x.device) for name, x in tensors.items()}
        self.program = Program(body)
        self.scalars = [name for name, x in self.program.outputs.items() if not x.shape]
        state = [(v.name, v.trainable) for v in body.variables.values()]
        text = program_text(body, comments=False)
        fixed = [identity(held[n]) if n in held else body.values[n].tolist() for n in constants]
        self.digest = text, state, fixed, self._device

    def _make_own(self, name: str, held: Held) -> None:
        """Runs write in place where the model assigns, as to a carried hidden state. The tensor
        that it starts from may be the user's, to start from again."""
        if self._moving.own.get(id(held.tensor)) is not held.tensor:
            own = self.tensors[name] = held.tensor.detach().clone()
            self._moving.own[id(own)] = own
            for table, key in held.places:
                table[key] = own
            for change in self._guards.changes():
                if change.new is own:
                    self._guards.accept(change)

    def training_only(self, names: Collection[str]) -> Program:
        """The program, with the parameters that the optimizer does not have frozen."""
        body = self.program._body
        variables = {
            name: dataclasses.replace(variable, trainable=name in names)
            for name, variable in body.variables.items()
        }
        return Program(dataclasses.replace(body, variables=variables))

    def feeds(self, batch: Flat) -> dict[str, Tensor]:
        return batch.tensors | self._symbols.feeds(self.values, self._device)

    def serves(self, batch: Flat) -> bool:
        """If not, `reason` says why."""
        if batch.structure != self.structure:
            self.reason = "the batch's keys, dtypes or flags"
        elif changes := [c for c in self._guards.changes() if not self._absorbs(c)]:
            for change in changes:
                self._moving.note(change)
            first = changes[0]
            is_same_tensor = first.subject is Subject.STATE and id(first.new) == first.old
            self.reason = f"{first.name}.requires_grad" if is_same_tensor else first.name
        elif self._has_new_gradient_hooks():
            self.reason = "a hook on a gradient"
        else:
            self.values |= batch.values
            self.reason = self._symbols.broken_pin(self.values) or self._misfit(batch)
        return not self.reason

    def retyped(self) -> bool:
        """Whether a tensor has changed its shape, dtype or device in place, as by `model.to`."""
        return any((x.shape, x.dtype, x.device) != self.types[n] for n, x in self.tensors.items())

    def _has_new_gradient_hooks(self) -> bool:
        if self._hooks_seen != (count := hooks_registered()):
            if any(map(has_tensor_hooks, self.tensors.values())):
                return True
            self._hooks_seen = count
        return False

    def _misfit(self, batch: Flat) -> str:
        shapes = tuple([x.shape for x in batch.tensors.values()])
        if shapes not in self._fitting:
            try:
                checked_feeds(self.program._body, self.feeds(batch))
            except StepgraphError:
                return "a size of the batch"
            if len(self._fitting) < _MOST_SHAPES:
                self._fitting.add(shapes)
        return ""

    def _absorbs(self, change: Change) -> bool:
        """Another tensor of the same type may take a buffer's place without a new trace."""
        new = change.new
        if change.subject is not Subject.STATE or type(new) is not Tensor or new.requires_grad:
            return False
        names = {id(x): name for name, x in self.tensors.items()}
        name = names.get(change.old)
        if name not in self._single or id(new) in names:
            return False
        old = self.tensors[name]
        if name in self.unregistered:
            self._moving.tensors = [x for x in self._moving.tensors if x is not old] + [new]
        if type(old) is not Tensor or (new.shape, new.dtype, new.device) != self.types[name]:
            return False
        if name in self._assigned:
            change.put(old.copy_(new))
            return True
        if name not in self.unregistered:
            old.data = old.clone()  # its memory is about to hold the new one's values
        self.tensors[name] = new
        self.replacements += 1
        self._guards.accept(change)
        return True
