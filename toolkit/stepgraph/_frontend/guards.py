"""What a trace took from Python and from tensors outside the model, and whether that still holds.

The guards are a tree of paths, from the model, `fn`, and the globals and classes of the code that
ran. They keep no module and no tensor alive. While nothing has changed, a test is one pass down
the tree, mostly inside Python's builtins.
"""

from __future__ import annotations

import collections
import enum
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from stepgraph._compat import writes
from stepgraph._compat.hooks import BUFFERS, CHILDREN, HOOK_TABLES, PARAMETERS, hooks_registered
from stepgraph._compat.patches import ABSENT
from stepgraph._ir.state.variables import Kind

from .tracer.python import places
from .tracer.python.effects import LARGEST_CONTAINER, names_in
from .tracer.python.places import PLAIN, Access, Place, is_a, itself
from .tracer.python.source import is_own
from .tracer.state import Held, same_bits
from .tracer.tracing import Tracer

_VALUES = (*PLAIN, torch.dtype, torch.device, torch.memory_format, enum.Enum, type, frozenset,
           range, slice, types.ModuleType)  # fmt: skip


class Subject(enum.Enum):
    """What has changed. The last three are guarded only for a caller that follows the model."""

    VALUE = "value"  # an attribute, a global, an entry of a container, a submodule
    TENSOR = "tensor"  # one that is neither a parameter nor a buffer of the model
    MODE = "mode"  # a module's `training`
    HOOKS = "hooks"
    STATE = "state"  # a parameter or a buffer: which tensor it is, and its requires_grad


@dataclass(eq=False)
class _Entry:
    """One value at the end of a path."""

    name: str
    subject: Subject
    probe: Callable[[Any], Any]  # what must stay equal
    seen: Any
    is_named: bool = True  # code names it; otherwise it may only have been read
    is_optional: bool = False  # it may go away
    contents: Tensor | None = None  # of a TENSOR
    shape: torch.Size | None = None  # of a parameter, which any other of that shape may replace
    branches: list[_Branch] = field(default_factory=list)


@dataclass(eq=False)
class _Branch:
    """The entries of one place."""

    access: Access
    label: Callable[[Any], str]
    entries: dict[Any, _Entry]
    keys: Collection[Any]  # all that it had; for a long container, a range of their number
    additions: Subject | None  # what a new key would be; for attributes, if code names it
    ignored: Collection[Any] = ()


@dataclass(frozen=True)
class Change:
    subject: Subject
    name: str  # as in `model.encoder.temperature`
    old: Any  # a plain value, a TENSOR's contents, the id of a STATE tensor, or ABSENT
    new: Any
    is_named: bool
    _at: tuple[Any, Access, Any] | None  # the holder, and the key in it
    _entry: _Entry | None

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
        self._roots = _Builder(tracer, constants, written, follow, ignored).roots()
        self._holds: Callable[[], bool] | None = None
        # Most entries are empty tables of hooks, which need a look only once a hook is new.
        self._hookless: Callable[[], bool] | None = None
        self._hooks_seen = -1

    def changes(self) -> list[Change]:
        """All that differs from what the trace saw, and has not been accepted."""
        if not (self._holds and self._hookless):
            self._holds, self._hookless = (_compiled(self._roots, hooks=x) for x in (True, False))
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
            entry.probe = _probe_of(change.new)
            entry.seen, entry.contents, entry.branches = entry.probe(change.new), None, []

    def watch(self, change: Change, accepts: Callable[[Any], bool]) -> None:
        """From now on each test shows `accepts` the value in that place, and asks it."""
        assert change._entry
        self._holds, change._entry.probe, change._entry.seen = None, accepts, True

    def _changes(self, entry: _Entry, value: Any, at: Any) -> Iterator[Change]:
        def change(subject: Subject = entry.subject) -> Change:
            old = entry.seen if entry.probe is itself else entry.contents
            old = ABSENT if old is None and entry.probe is not itself else old
            old = entry.seen[0] if entry.probe is _state_of else old
            return Change(subject, entry.name, old, value, entry.is_named, at, entry)

        if not _passes(entry, value):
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


def _passes(entry: _Entry, value: Any) -> bool:
    if entry.probe is itself:
        return value is entry.seen or (_is_value(value) and bool(value == entry.seen))
    try:
        return bool(entry.probe(value) == entry.seen)
    except (AttributeError, TypeError, RuntimeError):  # it is another kind of object now
        return False


def _compiled(
    roots: Sequence[tuple[Callable[[], Any], _Entry]], *, hooks: bool
) -> Callable[[], bool]:
    """A fast test that is true only if `_changes` would find none."""
    entries, steps, done = [entry for _, entry in roots], [], 0
    while done < len(entries):  # one level of the tree at a time
        by_view = collections.defaultdict(list)
        for index, entry in enumerate(entries[done:], done):
            for branch in entry.branches:
                by_view[branch.access.view].append((index, branch))
        done = len(entries)
        for view, pairs in by_view.items():
            indices, branches = zip(*pairs, strict=True)
            inner = [(i, k, e) for i, b in enumerate(branches) for k, e in b.entries.items()]
            inner = [item for item in inner if hooks or not _is_empty_hook_table(item[2])]
            counts, keys = [len(b.keys) for b in branches], [key for _, key, _ in inner]
            steps.append((view, _picker(indices), counts, _picker([i for i, *_ in inner]), keys))
            entries += (entry for _, _, entry in inner)
    by_probe = collections.defaultdict(list)
    for index, entry in enumerate(entries):
        if not (entry.branches and entry.probe is type and issubclass(entry.seen, dict)):
            by_probe[entry.probe].append(index)  # a dict has been tested as a holder
    probes = [
        (probe, _picker(indices), tuple(entries[index].seen for index in indices))
        for probe, indices in by_probe.items()
    ]
    getters = [get for get, _ in roots]

    def holds() -> bool:
        values = [get() for get in getters]
        try:
            for view, holders, counts, owners, keys in steps:
                views = holders(values) if view is itself else list(map(view, holders(values)))
                if list(map(len, views)) != counts:
                    return False
                values += map(operator.getitem, owners(views), keys)
            return all(
                (pick(values) if probe is itself else tuple(map(probe, pick(values)))) == seen
                for probe, pick, seen in probes
            )
        except Exception:  # whatever lies on a path now
            return False

    return holds


def _is_empty_hook_table(entry: _Entry) -> bool:
    return entry.subject is Subject.HOOKS and [len(b.keys) for b in entry.branches] == [0]


def _picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return (lambda found, key=keys[0]: (found[key],)) if keys else lambda found: ()  # type: ignore[misc]


def _state_of(tensor: Tensor) -> tuple[int, bool]:
    return id(tensor), tensor.requires_grad


def _array(values: Any) -> tuple[Any, bytes]:
    return values.shape, writes.sample(values)


_CODE_OF, _SHAPE_OF = operator.attrgetter("__code__"), operator.attrgetter("shape")


def _is_value(value: Any) -> bool:
    if is_a(value, tuple):
        return all(map(_is_value, value))
    is_function = type(value) is types.BuiltinFunctionType and _is_value(value.__self__)
    return is_function or value is ABSENT or is_a(value, _VALUES)


def _probe_of(value: Any) -> Callable[[Any], Any]:
    """Any other object may be replaced by one of its class whose entries are the same."""
    if _is_value(value):
        return itself
    if is_a(value, numpy.ndarray):
        return _array
    return (
        _SHAPE_OF if is_a(value, Tensor) else _CODE_OF if is_a(value, types.FunctionType) else type
    )


class _Builder:
    def __init__(
        self,
        tracer: Tracer,
        constants: Sequence[Held],
        written: Collection[Held],
        follow: bool,
        ignored: Collection[str],
    ) -> None:
        self._tracer, self._around = tracer, tracer.around
        self._follow, self._ignored = follow, ignored
        self._constants = {id(held.tensor): held for held in constants}
        self._state = {id(held.tensor) for held in tracer.state if held.kind is not Kind.CONSTANT}
        self._written = {id(held.tensor) for held in written if held.kind is Kind.CONSTANT}
        if follow:  # the caller may put another tensor in the place of one that the model writes
            self._state, self._written = self._state | self._written, set()
        self._modules = set(map(id, tracer.model.modules()))
        self._entered: set[int] = set()
        self._pending = collections.deque[tuple[_Entry, Any]]()

    def roots(self) -> list[tuple[Callable[[], Any], _Entry]]:
        model, fn = self._tracer.model, self._tracer.fn
        roots: list[tuple[Callable[[], Any], _Entry]] = []
        roots.append((weakref.ref(model), self._entry("model", model)))
        self._walk()
        roots += [(lambda: fn, self._entry("fn", fn))] if fn else []
        for place in self._around.roots:
            branch = self._branch(place)
            if branch and (branch.entries or _is_own_namespace(place)):
                entry = _Entry("", Subject.VALUE, type, type(place.holder), branches=[branch])
                roots.append((lambda holder=place.holder: holder, entry))  # type: ignore[misc]
        roots += [(weakref.ref(held.tensor), self._marks(held)) for held in self._tracer.state]
        self._walk()
        for identity, held in self._constants.items():
            if identity not in self._entered:
                name = f"the tensor that {held.used_at or 'the model'} uses"
                roots.append((weakref.ref(held.tensor), self._entry(name, held.tensor)))
        return roots

    def _marks(self, held: Held) -> _Entry:
        """The attributes of a tensor, such as `weight.scale`."""
        place = Place(held.tensor, places.ATTRIBUTES, f"model.{held.name}.".__add__)
        place.volatile.update(*(p.volatile for p in self._around.places_in(held.tensor)))
        branches = [branch] if (branch := self._branch(place)) else []
        return _Entry("", Subject.VALUE, type, type(held.tensor), branches=branches)

    def _walk(self) -> None:
        while self._pending:
            entry, value = self._pending.popleft()
            found = (self._branch(p, entry.subject) for p in self._around.places_in(value))
            entry.branches = [branch for branch in found if branch]

    def _entry(self, name: str, value: Any, subject: Subject = Subject.VALUE) -> _Entry:
        is_new, probe = id(value) not in self._entered, _probe_of(value)
        self._entered.add(id(value))
        if held := self._constants.get(id(value)):
            stamp = writes.watch(value)
            return _Entry(name, Subject.TENSOR, writes.stamp, stamp, contents=held.snapshot())
        if id(value) in self._state and not self._follow:
            return _Entry(name, subject, id, id(value), shape=value.shape)
        if id(value) in self._state:
            subject, probe = Subject.STATE, _state_of
        elif probe is type and not is_new and self._around.places_in(value):
            probe = id  # what is in it is guarded on another path
        entry = _Entry(name, subject, probe, probe(value))
        if is_new and probe is not itself and not is_a(value, Tensor):
            self._pending.append((entry, value))
        return entry

    def _branch(self, place: Place, within: Subject = Subject.VALUE) -> _Branch | None:
        access, holder, now = place.access, place.holder, place.read()
        if access.is_opaque:
            return None
        is_hooks = within is Subject.HOOKS
        additions = within if self._follow or within is Subject.VALUE else None
        if len(now) > LARGEST_CONTAINER or not all(map(_is_value, now)):
            return _Branch(access, place.label, {}, range(len(now)), additions)
        ignored = place.volatile | self._assigned_with_mode(holder)
        names = self._around.names if place.only is None else place.only
        has_named = any(key in names for key in now)
        entries = {}
        for key, value in now.items():
            subject, name = self._subject(holder, key), place.label(key)
            if name in self._ignored:
                ignored |= {key}
            if key in ignored or not self._is_guarded(place, key, value, subject):
                continue
            entries[key] = entry = self._entry(name, value, subject)
            entry.is_named = key in names or not (access.by_name or has_named)
            entry.is_optional = access in (places.GLOBALS, places.CELLS) or (
                not self._follow and (is_hooks or within is Subject.STATE)
            )
        if access is places.GLOBALS or access is places.CELLS:
            additions = None
        if not (entries or additions):
            return None
        return _Branch(access, place.label, entries, set(now), additions, ignored)

    def _is_guarded(self, place: Place, key: Any, value: Any, subject: Subject) -> bool:
        is_table = subject in (Subject.HOOKS, Subject.STATE) or key == CHILDREN
        if is_table and type(value) in (dict, collections.OrderedDict) and not value:
            return self._follow and subject is Subject.HOOKS
        is_buffer = id(value) in self._state and not is_a(value, nn.Parameter)
        if not self._follow and (subject is Subject.MODE or is_buffer):
            return False
        if not self._follow and key == BUFFERS and id(place.holder) in self._modules:
            return False
        if id(value) in self._written:
            return False
        if place.only is not None:  # of an installed library, only its global switches
            is_switch = is_a(value, int | float) and place.access is not places.CLASS
            return key in place.only and (is_switch or _is_own_namespace(place))
        if is_a(place.holder, nn.Module) and key in _MODULE_TABLES:
            return key in (CHILDREN, PARAMETERS, BUFFERS, "training", *HOOK_TABLES)
        return not place.access.by_name or key in self._around.names or self._around.computes_names

    def _subject(self, holder: Any, key: Any) -> Subject:
        if not is_a(holder, nn.Module):
            return Subject.VALUE
        if key in HOOK_TABLES:
            return Subject.HOOKS
        if key in (PARAMETERS, BUFFERS):
            return Subject.STATE
        return Subject.MODE if key == "training" and id(holder) in self._modules else Subject.VALUE

    def _assigned_with_mode(self, holder: Any) -> set[str]:
        """What a module's own `train` or `eval` sets belongs to its mode."""
        if self._follow or id(holder) not in self._modules:
            return set()
        methods = (
            vars(cls).get(name) for cls in type(holder).__mro__ for name in ("train", "eval")
        )
        codes = [method.__code__ for method in methods if isinstance(method, types.FunctionType)]
        return {name for code in codes for name in names_in(code).assigned}


_MODULE_TABLES = frozenset(vars(nn.Module()))


def _is_own_namespace(place: Place) -> bool:
    holder = place.holder
    if is_a(holder, type):
        return is_own(getattr(sys.modules.get(holder.__module__), "__file__", None) or "")
    return is_own(place.original.get("__file__") or "")
