"""The Python objects that a call of the model can reach: to notice changes, and to undo them.

Code reaches an attribute or a global by its name. So just before a function first runs, the names
in it are followed, from the model, `fn` and the function's globals, to any depth. What no running
code names, such as most of a Trainer that the model points to, is never entered.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import gc
import logging
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from stepgraph._compat.calls import listening
from stepgraph._compat.hooks import BUFFERS, CHILDREN, HOOK_TABLES, PARAMETERS
from stepgraph._ir.symbolic import SYMBOLIC

from . import places
from .places import CONTAINERS, PLAIN, Entries, Place, is_a
from .source import (
    file_of,
    is_incidental,
    is_own,
    is_users,
    is_users_class,
    is_users_module,
    refusal,
)

LARGEST_CONTAINER = 10_000  # a longer one is data: it is watched, but not entered
_OPAQUE = (*PLAIN, *SYMBOLIC, enum.Enum, logging.Logger, random.SystemRandom)
_COMPUTED_NAMES = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_FINDS_MODULES = {"modules", "import_module", "__import__"}
Snapshot = dict[Place, Entries]


@dataclass(frozen=True)
class Names:
    """What one function names."""

    attributes: frozenset[str]  # with its strings, which `getattr` may be given
    globals: frozenset[str]
    assigned: frozenset[str]
    imported: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    found = collections.defaultdict(set)
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        for name in value if isinstance(value, tuple | frozenset) else [value]:
            if isinstance(name, str) and name.isidentifier():
                found[instruction.opname].add(name)
        if instruction.opname == "IMPORT_NAME":
            found["IMPORT_NAME"].add(value)

    def of(*kinds: str) -> frozenset[str]:
        return frozenset().union(*(found[op] for op in list(found) if op.endswith(kinds)))

    attributes = of("_ATTR", "_METHOD", "_CONST", "IMPORT_FROM")
    return Names(attributes, of("_GLOBAL"), of("STORE_ATTR"), of("IMPORT_NAME"))


@contextmanager
def without_collections() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Surroundings:
    def __init__(self, model: nn.Module, fn: Callable[..., Any] | None) -> None:
        self.names = {CHILDREN, PARAMETERS, BUFFERS, *HOOK_TABLES, "forward", "__call__"}
        self._assigned: set[str] = set()  # the attributes that the user's own code assigns
        self.computes_names = False  # the user's own code may read any attribute
        self.roots: list[Place] = []  # of globals, classes and Python modules
        self._places: list[Place] = []
        self._by_name: list[Place] = []
        self._seen: dict[int, tuple[object, list[Place]]] = {}
        self._globals: dict[int, set[str]] = {}
        self._ran: dict[int, types.CodeType] = {}
        self._iterators: dict[int, _Untouchable] = {}
        self._stand_ins: dict[int, Any] | None = None
        self._unswapped: dict[Place, None] = {}
        self._swapped: Snapshot = {}
        self._pending = collections.deque[tuple[Any, str]]([(model, "model")])
        self._walk()
        self._pending.append((fn, "fn"))
        self._walk()

    def places_in(self, value: object) -> list[Place]:
        return self._seen.get(id(value), (None, []))[1]

    def objects(self) -> list[Any]:
        """All that it has entered so far."""
        return [value for value, _ in self._seen.values()]

    def namespaces(self) -> list[dict[str, Any]]:
        """The globals of the user's code that has run."""
        return [place.holder for place in self.roots if place.access is places.GLOBALS]

    def note_variable(self, name: str) -> None:
        """The user's code is about to read this environment variable."""
        if not any(p.access is places.ENVIRONMENT and p.holder == name for p in self.roots):
            self.roots.append(Place(name, places.ENVIRONMENT, lambda _: f"os.environ[{name!r}]"))
            self._places.append(self.roots[-1])

    def snapshot(self) -> Snapshot:
        return {place: place.read() for place in self._places}

    def changes(self, snapshot: Snapshot | None = None) -> Iterator[tuple[Place, Any]]:
        """The entries that have changed since then, or since they were borrowed."""
        for place in list(self._places):
            old = (snapshot or {}).get(place, self._swapped.get(place, place.original))
            yield from ((place, key) for key in place.changed_keys(old))

    def enter_new_objects(self) -> None:
        """Also watch what the model has made and kept."""
        for identity, stand_in in (self._stand_ins or {}).items():
            if is_a(stand_in, Tensor):
                self._pending += (
                    (stand_in, p.label("")[:-1]) for p in self._seen.get(identity, (0, []))[1]
                )
        for place, key in self.changes():
            self._follow(place, {key: place.read().get(key)})
        self._walk()

    @contextmanager
    def borrowed(self, stand_ins: Mapping[int, Any]) -> Iterator[None]:
        """Put each stand-in wherever the object with that id is, and everything back afterwards.

        Iterators are replaced too, since nothing could put back what they have given.
        """
        self._stand_ins = {**stand_ins, **self._iterators}
        try:
            for place in self._places:
                self._swap(place, self._stand_ins)
            yield
        finally:
            for place in reversed(self._places):
                swapped = self._swapped.get(place)
                own = None if swapped is None else place.replaced_keys(swapped, place.read())
                undone = place.put(place.original)
                place.volatile.update(undone if own is None else own)
            self._stand_ins, self._swapped = None, {}

    @contextmanager
    def following_code(
        self, on_new: Callable[[types.FrameType], None] = lambda frame: None
    ) -> Iterator[None]:
        """Around a call of the model. `on_new` sees each new function's frame, and ENTROPY's."""

        def on_call(frame: types.FrameType) -> bool:
            code = frame.f_code
            if id(code) in self._ran:
                return True
            if (is_users(code.co_filename) or code in ENTROPY) and is_incidental(frame):
                return False
            if code not in ENTROPY:
                self._before_first_run(frame)
            on_new(frame)
            return code not in ENTROPY

        with without_collections(), listening(on_call):  # finalizers are not the model's code
            yield

    def _before_first_run(self, frame: types.FrameType) -> None:
        code, file = frame.f_code, file_of(frame)
        self._ran[id(code)] = code
        is_method = code.co_argcount and code.co_varnames[0] == "self"
        if is_users(file):
            self._note_globals(frame.f_globals, names_in(code))
        elif not (is_method and self._is_reached(frame.f_locals.get("self"))):
            return
        names = names_in(code)
        if is_own(file):
            self.computes_names |= bool(_COMPUTED_NAMES & (names.attributes | names.globals))
            self._assigned |= names.assigned
            if _FINDS_MODULES & (names.attributes | names.globals):
                found = sorted({str(frame.f_globals.get("__name__")), *names.attributes})
                self._pending += ((sys.modules.get(name), name) for name in found)
        if new := names.attributes - self.names:
            self.names |= new
            for place in self._by_name:
                if keys := new.intersection(place.original):
                    self._follow(place, {key: place.original[key] for key in sorted(keys)})
        self._walk()

    def _is_reached(self, value: object) -> bool:
        return is_a(value, nn.Module) or id(value) in self._seen

    def _note_globals(self, namespace: dict[str, Any], names: Names) -> None:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = set()
            self.roots.append(Place(namespace, places.GLOBALS, str, self._globals[id(namespace)]))
            self._places.append(self.roots[-1])
        place = next(place for place in self.roots if place.holder is namespace)
        used = names.globals | (names.attributes if "globals" in names.globals else set())
        new = sorted(used - self._globals[id(namespace)])
        self._globals[id(namespace)].update(new)
        self._follow(place, {key: place.original[key] for key in new if key in place.original})
        self._pending += ((sys.modules.get(name), name) for name in sorted(names.imported))

    def _follow(self, place: Place, entries: Entries) -> None:
        if not place.access.is_opaque and len(entries) <= LARGEST_CONTAINER:
            inside = ((value, key) for key, value in entries.items() if not is_a(value, _OPAQUE))
            self._pending += ((value, place.label(key)) for value, key in inside)
        self._unswapped[place] = None

    def _walk(self) -> None:
        """Breadth first, so that each object gets its shortest name."""
        while self._pending:
            value, name = self._pending.popleft()
            if id(value) not in self._seen and not is_a(value, _OPAQUE):
                self._visit(value, name)
        if self._stand_ins is not None:
            self._stand_ins |= self._iterators
            for place in self._unswapped:
                self._swap(place, self._stand_ins)
        self._unswapped.clear()

    def _visit(self, value: Any, name: str) -> None:
        if is_a(value, (type, types.ModuleType)):
            found = self._namespace_of(value)
            self.roots += found
        elif is_a(value, Tensor):  # with marks such as `weight.no_decay = True`
            found = [Place(value, places.ATTRIBUTES, lambda key: f"{name}.{key}", self._assigned)]
        else:
            found = places.of(value, name)
            self._pending.append((type(value), ""))
            if not found and is_a(value, Iterator):
                self._iterators[id(value)] = _Untouchable(value, name)
        self._seen[id(value)] = value, found
        self._places += found
        # The methods of Python's own classes, such as a Queue's, run without our reading them.
        has_containers = is_a(value, nn.Module) or type(value).__module__ in sys.stdlib_module_names
        for place in found:
            entries = place.original
            if place.only is self._assigned:
                continue
            if place.access.by_name:
                self._by_name.append(place)
                entries = {
                    key: item
                    for key, item in entries.items()
                    if key in self.names
                    or (has_containers and place.only is None and _is_own_container(key, item))
                }
            self._follow(place, entries)

    def _namespace_of(self, owner: Any) -> list[Place]:
        def label(key: str) -> str:
            return f"{name}.{key}"

        name = owner.__name__
        if not is_a(owner, type):  # torch's and Python's modules are watched, but not entered
            only = self.names if is_users_module(owner) else self._assigned
            return [Place(owner, places.ATTRIBUTES, label, only)]
        if not is_users_class(owner):
            return []
        self._pending += ((base, "") for base in owner.__bases__)
        return [Place(owner, places.CLASS, label, self.names)]

    def _swap(self, place: Place, stand_ins: Mapping[int, Any]) -> None:
        def swapped(x: Any) -> Any:  # a set of ids stays one, too
            return (
                id(stand_ins[x]) if type(x) is int and x in stand_ins else stand_ins.get(id(x), x)
            )

        if place.access.is_opaque or len(place.original) > LARGEST_CONTAINER:
            return
        now = place.read()
        items = [*now, *now.values()]
        if stand_ins.keys().isdisjoint([*map(id, items), *(x for x in items if type(x) is int)]):
            return
        if place.put({swapped(key): swapped(value) for key, value in now.items()}):
            self._swapped[place] = {swapped(k): swapped(x) for k, x in place.original.items()}


_MODULE_TABLES = frozenset(vars(nn.Module()))
# What draws from the operating system. NumPy seeds a new generator through the second.
ENTROPY = tuple(
    method.__code__
    for method in (
        random.SystemRandom.random,
        random.SystemRandom.getrandbits,
        random.SystemRandom.randbytes,
        random.Random.seed,
    )
)


def _is_own_container(key: str, value: Any) -> bool:
    return is_a(value, CONTAINERS) and key not in _MODULE_TABLES


class _Untouchable:
    """Stands in for an iterator that outlives the call."""

    def __init__(self, iterator: Iterator[Any], name: str) -> None:
        self._iterator, self._name, self._thread = iterator, name, threading.get_ident()

    def __iter__(self) -> _Untouchable:
        return self

    def __next__(self) -> Any:
        if threading.get_ident() != self._thread:
            return next(self._iterator)
        raise refusal(
            f"takes a value from the iterator {self._name}, and a program runs no Python",
            "make the value a feed, or compute it from a counter in a buffer",
        )
