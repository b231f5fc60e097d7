"""Makes the tree of guards from the record of what the traced code could reach."""

from __future__ import annotations

import collections
import sys
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn

from stepgraph._compat import writes
from stepgraph._compat.hooks import BUFFERS, CHILDREN, HOOK_TABLES, PARAMETERS
from stepgraph._frontend.tracer.python import places
from stepgraph._frontend.tracer.python.effects import LARGEST_CONTAINER, names_in
from stepgraph._frontend.tracer.python.places import Place, is_a, itself
from stepgraph._frontend.tracer.python.source import is_own
from stepgraph._frontend.tracer.state import Held
from stepgraph._frontend.tracer.tracing import Tracer
from stepgraph._ir.state.variables import Kind

from .tree import Branch, Entry, Subject, is_value, probe_of, state_of


class Builder:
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
        self._pending = collections.deque[tuple[Entry, Any]]()

    def roots(self) -> list[tuple[Callable[[], Any], Entry]]:
        model, fn = self._tracer.model, self._tracer.fn
        roots: list[tuple[Callable[[], Any], Entry]] = []
        roots.append((weakref.ref(model), self._entry("model", model)))
        self._walk()
        roots += [(lambda: fn, self._entry("fn", fn))] if fn else []
        for place in self._around.roots:
            branch = self._branch(place)
            if branch and (branch.entries or _is_own_namespace(place)):
                entry = Entry("", Subject.VALUE, type, type(place.holder), branches=[branch])
                roots.append((lambda holder=place.holder: holder, entry))  # type: ignore[misc]
        roots += [(weakref.ref(held.tensor), self._marks(held)) for held in self._tracer.state]
        self._walk()
        for identity, held in self._constants.items():
            if identity not in self._entered:
                name = f"the tensor that {held.used_at or 'the model'} uses"
                roots.append((weakref.ref(held.tensor), self._entry(name, held.tensor)))
        return roots

    def _marks(self, held: Held) -> Entry:
        """The attributes of a tensor, such as `weight.scale`."""
        place = Place(held.tensor, places.ATTRIBUTES, f"model.{held.name}.".__add__)
        place.volatile.update(*(p.volatile for p in self._around.places_in(held.tensor)))
        branches = [branch] if (branch := self._branch(place)) else []
        return Entry("", Subject.VALUE, type, type(held.tensor), branches=branches)

    def _walk(self) -> None:
        while self._pending:
            entry, value = self._pending.popleft()
            found = (self._branch(p, entry.subject) for p in self._around.places_in(value))
            entry.branches = [branch for branch in found if branch]

    def _entry(self, name: str, value: Any, subject: Subject = Subject.VALUE) -> Entry:
        is_new, probe = id(value) not in self._entered, probe_of(value)
        self._entered.add(id(value))
        if held := self._constants.get(id(value)):
            stamp = writes.watch(value)
            return Entry(name, Subject.TENSOR, writes.stamp, stamp, contents=held.snapshot())
        if id(value) in self._state and not self._follow:
            return Entry(name, subject, id, id(value), shape=value.shape)
        if id(value) in self._state:
            subject, probe = Subject.STATE, state_of
        elif probe is type and not is_new and self._around.places_in(value):
            probe = id  # what is in it is guarded on another path
        entry = Entry(name, subject, probe, probe(value))
        if is_new and probe is not itself and not is_a(value, Tensor):
            self._pending.append((entry, value))
        return entry

    def _branch(self, place: Place, within: Subject = Subject.VALUE) -> Branch | None:
        access, holder, now = place.access, place.holder, place.read()
        if access.is_opaque:
            return None
        is_hooks = within is Subject.HOOKS
        additions = within if self._follow or within is Subject.VALUE else None
        if len(now) > LARGEST_CONTAINER or not all(map(is_value, now)):
            return Branch(access, place.label, {}, range(len(now)), additions)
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
        return Branch(access, place.label, entries, set(now), additions, ignored)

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
