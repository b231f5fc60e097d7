"""An exported program's tie to its model: a run is an error once what the trace froze has changed.

A change need not matter, as when only a logging line reads the value. So the model is traced
again, and the run goes on if that gives the same program.
"""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from stepgraph._compat.patches import ABSENT
from stepgraph._ir.errors import StepgraphError, listing

from .guards import Change, Guards, Subject
from .tracer.python.places import CONTAINERS, PLAIN, is_a
from .tracer.state import extra_state

Sizes = Mapping[str, int]
# A digest in which all that is made of sizes alone is known by its value.
Folded = Callable[[Sizes], object]


@dataclass(frozen=True)
class Retraced:
    guards: Guards
    digest: object  # equal for traces of the same ops
    folded: Folded


@dataclass(frozen=True)
class _OtherWay:
    """Switches have picked another way to a mask. It may be the same only at some sizes."""

    before: Folded
    now: Folded
    error: StepgraphError
    same_at: set[Hashable] = field(default_factory=set)

    def check(self, sizes: Sizes) -> None:
        if (key := frozenset(sizes.items())) not in self.same_at:
            if self.before(sizes) != self.now(sizes):
                raise StepgraphError(self.error.cause, self.error.fix)
            self.same_at.add(key)


# Traces the model, unless it is refused. The guards leave out the named entries.
Retrace = Callable[[nn.Module, Collection[str]], Retraced | None]
_MOST_RETRACES = 3  # for a value that the model really reads; each takes as long as an export


class ModelOrigin:
    def __init__(self, model: nn.Module, guards: Guards, digest: object, retrace: Retrace) -> None:
        self._model, self._guards, self._retrace = weakref.ref(model), guards, retrace
        self._digests = [digest]  # of the traces that the program stands for
        self._other_ways: list[_OtherWay] = []
        self._modes = {path: module.training for path, module in model.named_modules()}
        self._trained = {name: x.requires_grad for name, x in model.named_parameters()}
        self._extra_state = copy.deepcopy(extra_state(model))
        self._retraces, self._unread = Counter[str](), set[str]()

    def extra_state(self) -> dict[str, Any]:
        """No run changes it, so the model's own is the latest."""
        model = self._model() if self._extra_state else None
        return copy.deepcopy(self._extra_state if model is None else extra_state(model))

    def check_unchanged(self, sizes: Callable[[], Sizes]) -> None:
        if changes := self._guards.changes():
            self._excuse(changes)
        for way in self._other_ways:
            way.check(sizes())

    def _excuse(self, changes: Sequence[Change]) -> None:
        if any(change.subject is Subject.TENSOR for change in changes):
            raise _stale(changes)  # another of them may be the array whose memory it shares
        if (model := self._model()) is not None:
            with self._as_exported(model):
                self._guards = self._new_guards(model, changes)
        elif named := [change for change in changes if change.is_named]:
            raise _stale(named)
        else:
            for change in changes:
                self._guards.accept(change)

    def _new_guards(self, model: nn.Module, changes: Sequence[Change]) -> Guards:
        again = [c for c in changes if self._retraces[c.name] and not is_a(c.new, bool | None)]
        for change in again:
            if change.can_be_replaced():
                with change.replaced_by(_Unreadable(change.new)):
                    blind = self._retrace(model, ())
                self._unread |= {change.name} if blind and blind.digest in self._digests else set()
            if self._retraces[change.name] >= _MOST_RETRACES and change.name not in self._unread:
                raise _stale([change])
        now = self._retrace(model, self._unread)
        if now and now.digest in self._digests:
            self._other_ways = []
        elif not (now and self._are_idle(model, changes, now)):
            raise _stale([c for c in changes if c.name not in self._unread] or changes)
        self._retraces.update(change.name for change in changes)
        if not self._other_ways and now.digest not in self._digests:
            self._digests.append(now.digest)
        return now.guards

    def _are_idle(self, model: nn.Module, changes: Sequence[Change], now: Retraced) -> bool:
        """Whether undoing them changes nothing. The model may have new hooks or another dtype."""
        if not all(change.can_be_undone() for change in changes):
            return False
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(change.replaced_by(change.old))
            before = self._retrace(model, ())
        if before is None or before.digest == now.digest:
            return before is not None
        are_switches = all(is_a(c.new, bool | None) or callable(c.new) for c in changes)
        are_switches &= all(is_a(c.old, bool | None) or c.old is ABSENT for c in changes)
        if are_switches:
            way = _OtherWay(before.folded, now.folded, _stale(changes))
            way.check({})  # at the example's sizes
            self._other_ways.append(way)
        return are_switches

    @contextmanager
    def _as_exported(self, model: nn.Module) -> Iterator[None]:
        """The modes and what is trained are part of the snapshot, and may have changed freely."""
        with ExitStack() as stack:
            for flag, parts, exported in (
                ("training", model.named_modules(), self._modes),
                ("requires_grad", model.named_parameters(), self._trained),
            ):
                for name, part in parts:
                    if (now := getattr(part, flag)) != exported.get(name, now):
                        stack.callback(setattr, part, flag, now)
                        setattr(part, flag, not now)
            yield


class _Unreadable:
    """Takes a value's place, to show that the model at most prints it or hands it on."""

    __slots__ = ("_kind",)

    def __init__(self, value: object) -> None:
        self._kind = type(value) if is_a(value, (*PLAIN, *CONTAINERS)) else _Unreadable

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else StepgraphError("It is read.", "")

    def __format__(self, form: str) -> str:
        return "?"

    def _refuse(self, *_: object) -> NoReturn:
        raise StepgraphError("It is read.", "")

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


def _stale(changes: Sequence[Change]) -> StepgraphError:
    def told(change: Change) -> str:
        shown = [is_a(x, (*PLAIN, tuple)) or x is ABSENT for x in (change.old, change.new)]
        is_known = shown[1] and shown[0] and (change.old is not ABSENT or change.new is not ABSENT)
        return f"{change.name} (from {change.old!r} to {change.new!r})" if is_known else change.name

    fix = "export again; or make it a feed, or a buffer that you assign through exe.scope"
    if changes[0].subject is Subject.TENSOR:
        fix = "export again; or put it in the model, frozen, and assign it through exe.scope"
    return StepgraphError(
        f"The program has frozen what has changed since export: {listing(map(told, changes))}.", fix
    )
