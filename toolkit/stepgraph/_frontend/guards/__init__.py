"""What a trace took from Python and from tensors outside the model, and whether that still holds.

The guards are a tree of paths, from the model, `fn`, and the globals and classes of the code that
ran. They keep no module and no tensor alive. While nothing has changed, a test is one pass down
the tree, mostly inside Python's builtins.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stepgraph._compat import writes
from stepgraph._compat.hooks import hooks_registered
from stepgraph._compat.patches import ABSENT
from stepgraph._frontend.tracer.python.places import Access, is_a, itself
from stepgraph._frontend.tracer.state import Held, same_bits
from stepgraph._frontend.tracer.tracing import Tracer

from .builder import Builder
from .tree import Entry, passes, probe_of, quick_test, state_of
from .tree import Subject as Subject


@dataclass(frozen=True)
class Change:
    subject: Subject
    name: str  # as in `model.encoder.temperature`
    old: Any  # a plain value, a TENSOR's contents, the id of a STATE tensor, or ABSENT
    new: Any
    is_named: bool
    _at: tuple[Any, Access, Any] | None  # the holder, and the key in it
    _entry: Entry | None

    @property
    def place(self) -> Hashable:
        return self._at and (id(self._at[0]), self._at[2])

    def current(self) -> Any:
        """What lies in its place now."""
        assert self._at
        holder, access, key = self._at
        return access.view(holder).get(key, ABSENT)

    def can_be_replaced(self) -> bool:
        access = self._at and self._at[1]
        return bool(access and access.write and not access.holds_only_text)

    def can_be_undone(self) -> bool:
        """Whether `old` is what lay there, rather than a stand-in for an object."""
        return self.can_be_replaced() and (self._entry is None or self._entry.probe is itself)

    def put(self, value: Any) -> None:
        assert self._at
        holder, access, key = self._at
        assert access.write
        entries = {**access.view(holder), key: value}
        access.write(holder, {name: x for name, x in entries.items() if x is not ABSENT})

    @contextmanager
    def replaced_by(self, value: Any) -> Iterator[None]:
        """For a while, the model finds `value` in this place."""
        before = self.current()
        self.put(value)
        try:
            yield
        finally:
            self.put(before)


class Guards:
    def __init__(
        self,
        tracer: Tracer,
        constants: Sequence[Held],
        written: Collection[Held],
        *,
        follow: bool,
        ignored: Collection[str],
    ) -> None:
        """`constants` are the tensors that the trace read. Entries named in `ignored` are left."""
        self._names = frozenset(tracer.around.names)
        self._roots = Builder(tracer, constants, written, follow, ignored).roots()
        self._holds: Callable[[], bool] | None = None
        # Most entries are empty tables of hooks, which need a look only once a hook is new.
        self._hookless: Callable[[], bool] | None = None
        self._hooks_seen = -1

    def changes(self) -> list[Change]:
        """All that differs from what the trace saw, and has not been accepted."""
        if not (self._holds and self._hookless):
            self._holds, self._hookless = (quick_test(self._roots, hooks=x) for x in (True, False))
        count = hooks_registered()
        if (self._hookless if count == self._hooks_seen else self._holds)():
            self._hooks_seen = count
            return []
        self._holds = None
        self._roots = [(get, entry) for get, entry in self._roots if get() is not None]
        return [c for get, entry in self._roots for c in self._changes(entry, get(), None)]

    def accept(self, change: Change) -> None:
        """Take the new value for the right one. What lies within a new object is not guarded."""
        self._holds = None
        if (entry := change._entry) is None:
            self._names -= {change._at[2]} if change._at else set()
        elif entry.contents is not None and is_a(change.new, Tensor):
            entry.contents, entry.seen = change.new.detach().to("cpu", copy=True), None
        elif entry.subject is Subject.STATE and is_a(change.new, Tensor):
            entry.seen = entry.probe(change.new)
        else:
            entry.probe = probe_of(change.new)
            entry.seen, entry.contents, entry.branches = entry.probe(change.new), None, []

    def watch(self, change: Change, accepts: Callable[[Any], bool]) -> None:
        """From now on each test shows `accepts` the value in that place, and asks it."""
        assert change._entry
        self._holds, change._entry.probe, change._entry.seen = None, accepts, True

    def _changes(self, entry: Entry, value: Any, at: Any) -> Iterator[Change]:
        def change(subject: Subject = entry.subject) -> Change:
            old = entry.seen if entry.probe is itself else entry.contents
            old = ABSENT if old is None and entry.probe is not itself else old
            old = entry.seen[0] if entry.probe is state_of else old
            return Change(subject, entry.name, old, value, entry.is_named, at, entry)

        if not passes(entry, value):
            if is_a(value, Tensor) and value.shape == entry.shape:
                entry.seen = id(value)
            elif entry.contents is None or not is_a(value, Tensor):
                yield change()
            elif not value.is_meta and same_bits(value, entry.contents):
                entry.seen = writes.watch(value)
            else:
                yield change()
            return
        for branch in entry.branches:
            now = branch.access.view(value)
            if isinstance(branch.keys, range):
                added: list[Any] = list(range(abs(len(now) - len(branch.keys))))
            else:
                added = [k for k in now if k not in branch.keys and k not in branch.ignored]
            if branch.access.by_name:
                added = [key for key in added if key in self._names]
            if not (added and branch.additions):
                branch.keys = range(len(now)) if isinstance(branch.keys, range) else set(now)
            elif branch.access.by_name:
                for key in added:
                    place = (value, branch.access, key)
                    name = branch.label(key)
                    yield Change(branch.additions, name, ABSENT, now[key], True, place, None)
            else:
                yield change(branch.additions)
            for key, inner in list(branch.entries.items()):
                if key in now or not inner.is_optional:
                    item = now.get(key, ABSENT)
                    yield from self._changes(inner, item, (value, branch.access, key))
                else:
                    del branch.entries[key]
