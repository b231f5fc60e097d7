"""Python objects of every kind, each as entries that can be copied, compared and put back."""

from __future__ import annotations

import array
import collections
import contextvars
import ctypes
import functools
import numbers
import operator
import os
import pickle
import random
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from stepgraph._compat.hooks import BUFFERS, CHILDREN, PARAMETERS
from stepgraph._compat.overloads import OP_HANDLES
from stepgraph._compat.patches import ABSENT, unpatched
from stepgraph._compat.recording import without_modes
from stepgraph._frontend.tracer.fakes import is_number, spelling
from stepgraph._frontend.tracer.generators import generator_states
from stepgraph._ir.symbolic import SYMBOLIC

from .source import is_users, is_users_class

PLAIN = (numbers.Number, str, bytes, type(None), numpy.generic)
GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_TORCH_GENERATOR = torch.Generator
BUFFERS_OF_BYTES = (bytearray, array.array, ctypes.Array, ctypes.c_int.__base__)
CONTAINERS: Any = (dict, list, tuple, set, collections.deque, numpy.ndarray, *BUFFERS_OF_BYTES)
DRAW_FIX = "draw with torch, or make the draw a feed"
Entries = dict[Any, Any]
_LARGEST_COPY = 2**26  # bytes; a write into a larger array is noticed, but not undone


@dataclass(frozen=True)
class Access:
    """How to get at the entries of one kind of object. It holds no object alive."""

    view: Callable[[Any], Mapping[Any, Any]]
    write: Callable[[Any, Entries], object] | None = None
    by_name: bool = False  # its entries are attributes, which code reaches by naming them
    is_sequence: bool = False
    is_opaque: bool = False  # its one entry is a copy of the whole
    holds_only_text: bool = False
    fix: str = "keep counters and statistics in buffers, and return what is to be collected"


@dataclass(eq=False)
class Place:
    holder: Any
    access: Access
    label: Callable[[Any], str]  # the name of the entry with this key
    only: set[str] | None = None  # if given, the other entries are none of our business
    original: Entries = field(init=False)
    volatile: set[Any] = field(default_factory=set)  # the entries that the model itself assigns

    def __post_init__(self) -> None:
        found = ((key, unpatched(value)) for key, value in self.read().items())
        self.original = {key: value for key, value in found if value is not ABSENT}

    def read(self) -> Entries:
        return dict(self.access.view(self.holder))

    def replaced_keys(self, old: Entries, new: Entries) -> list[Any]:
        """The entries that are not the very same in both."""
        is_same = len(old) == len(new) and all(map(operator.is_, old.values(), new.values()))
        if is_same and all(map(operator.is_, old, new)):  # as in nearly every place
            return []
        keys: Collection[Any] = {**old, **new}
        if self.only is not None:  # an import is not undone
            named = sorted(self.only.intersection(keys))
            keys = [key for key in named if type(new.get(key)) is not types.ModuleType]
        return [key for key in keys if not _same(old.get(key, ABSENT), new.get(key, ABSENT))]

    def changed_keys(self, old: Entries) -> list[Any]:
        """The entries that differ by more than which tensor they are, or whose tensor has moved."""
        new = self.read()
        if not (replaced := self.replaced_keys(old, new)):
            return []
        # Tensors that move along a queue reach a later call than the two that are compared.
        queued = {id(x) for x in old.values() if self.access.is_sequence and is_a(x, Tensor)}
        pairs = ((k, old.get(k, ABSENT), new.get(k, ABSENT)) for k in replaced)
        return [key for key, a, b in pairs if id(b) in queued or not _alike(a, b)]

    def put(self, entries: Entries) -> list[Any]:
        """Write `entries`, unless it holds these very ones. Returns the keys of the others."""
        if self.access.write is None:
            return []
        now = self.read()
        keys = self.replaced_keys(entries, now)
        if keys and self.only is not None:
            now |= {key: entries.get(key, ABSENT) for key in keys}
            entries = {key: value for key, value in now.items() if value is not ABSENT}
        if keys:
            self.access.write(self.holder, entries)
        return keys


def is_a(value: object, kinds: Any) -> bool:
    """Unlike `isinstance`, this does not take a proxy for what it stands for."""
    return issubclass(type(value), kinds)


def of(value: Any, name: str) -> list[Place]:
    """The places in any object but a class or a Python module."""

    def whole(access: Access, label: str = name) -> list[Place]:
        return [Place(value, access, lambda _: label)]

    def attributes(access: Access, owner: str = name) -> list[Place]:
        return [Place(value, access, lambda key: f"{owner}.{key}")]

    kind = type(value)
    if is_a(value, OP_HANDLES):
        return []
    if kind is types.FunctionType:
        own = attributes(ATTRIBUTES, value.__name__)
        if not is_users(value.__code__.co_filename):
            return whole(_WRAPPED)
        defaults = whole(_DEFAULTS, f"a default argument of {value.__name__}")
        return [*own, *defaults, Place(value, CELLS, str)]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return whole(_BOUND, "self")
    if is_a(value, (functools.partial, staticmethod, classmethod, property)):
        return whole(_WRAPPED)
    if kind in (weakref.ref, *weakref.ProxyTypes):
        return whole(_REFERENT)
    if is_a(value, GENERATORS):
        return whole(_GENERATOR, f"the random generator {name}")
    if is_a(value, _TORCH_GENERATOR) and value not in generator_states():
        return whole(_TORCH_STATE, f"the random generator {name}")
    if is_a(value, numpy.ndarray):
        return whole(ARRAY) if value.dtype.kind in "biufc" else []
    if is_a(value, BUFFERS_OF_BYTES):
        return whole(_BYTES)
    if kind is contextvars.ContextVar:
        return whole(_CONTEXT_VARIABLE)
    found = []
    if hasattr(kind, "cache_clear"):
        found += whole(_CACHE) + whole(_WRAPPED)
    elif is_a(value, dict):
        owner, _, table = name.rpartition(".")
        access = _DICT if kind in (dict, collections.OrderedDict) else _DICT_SUBCLASS
        if table in (CHILDREN, PARAMETERS, BUFFERS):
            return attributes(access, owner)
        found.append(Place(value, access, lambda key: f"{name}[{_spelled(key)}]"))
    elif is_a(value, (list, collections.deque, set, tuple)):
        found += whole(_SET if is_a(value, set) else _TUPLE if is_a(value, tuple) else _LIST)
    if kind is not collections.OrderedDict and isinstance(getattr(value, "__dict__", None), dict):
        found += attributes(ATTRIBUTES) if vars(value) is not value else []
    if _slots(kind):  # type: ignore[arg-type]
        found += attributes(_SLOTS)
    return found


def itself(value: Any) -> Any:
    return value


def _spelled(key: Any) -> str:
    return repr(key) if is_a(key, PLAIN) else "..."


def _write_mapping(mapping: Entries, entries: Entries) -> None:
    # A subclass's own methods may refuse a write, or import and build what they are asked for.
    kind: Any = collections.OrderedDict if is_a(mapping, collections.OrderedDict) else dict
    for key in set(kind.keys(mapping)) - entries.keys():
        kind.__delitem__(mapping, key)
    if any(a is not b for a, b in zip(kind.keys(mapping), entries, strict=False)):
        kind.clear(mapping)  # to keep their order
    for key, value in entries.items():
        kind.__setitem__(mapping, key, value)


def _entry_by_entry(
    view: Callable[[Any], Mapping[Any, Any]],
    assign: Callable[[Any, Any, Any], object],
    delete: Callable[[Any, Any], object],
    *,
    by_name: bool = True,
) -> Access:
    def write(holder: Any, entries: Entries) -> None:
        now = dict(view(holder))
        for key in now.keys() - entries.keys():
            delete(holder, key)
        for key, value in entries.items():
            if now.get(key, ABSENT) is not value:
                assign(holder, key, value)

    return Access(view, write, by_name)


def _refill(container: Any, entries: Entries) -> None:
    container.clear()
    (container.update if is_a(container, set) else container.extend)(entries.values())


def _numbered(items: Any) -> Entries:
    return dict(enumerate(items))


@functools.cache
def _slots(kind: type) -> list[str]:
    members = (item for cls in filter(is_users_class, kind.__mro__) for item in vars(cls).items())
    return [key for key, member in members if isinstance(member, types.MemberDescriptorType)]


def _filled_slots(holder: Any) -> Entries:
    found = ((key, getattr(holder, key, ABSENT)) for key in _slots(type(holder)))  # type: ignore[arg-type]
    return {key: value for key, value in found if value is not ABSENT}


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def _filled_cells(function: Any) -> Entries:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return found


def _members(*names: str) -> Access:
    return Access(lambda holder: {n: getattr(holder, n) for n in names if hasattr(holder, n)})


def _referent(reference: Any) -> Entries:
    try:
        return {0: reference() if type(reference) is weakref.ref else reference.__repr__.__self__}
    except (ReferenceError, AttributeError):
        return {0: None}


def _array_contents(values: Any) -> Entries:
    if not values.flags.writeable or is_a(values, numpy.memmap):
        return {0: b""}
    if values.nbytes > _LARGEST_COPY:
        return {0: zlib.crc32(numpy.ascontiguousarray(values).data).to_bytes(4, "big")}
    return {0: values.tobytes()}


def _write_array(values: Any, entries: Entries) -> None:
    if len(entries[0]) == values.nbytes:
        values[...] = numpy.frombuffer(entries[0], values.dtype).reshape(values.shape)


def _write_bytes(buffer: Any, entries: Entries) -> None:
    if is_a(buffer, (bytearray, array.array)):
        del buffer[:]
        (buffer.extend if is_a(buffer, bytearray) else buffer.frombytes)(entries[0])
    else:
        ctypes.memmove(ctypes.addressof(buffer), entries[0], len(entries[0]))


def _generator_state(generator: Any) -> Entries:
    if is_a(generator, random.Random):
        return {0: pickle.dumps(generator.getstate())}
    if is_a(generator, numpy.random.RandomState):
        return {0: pickle.dumps(generator.get_state(legacy=False))}
    return {0: pickle.dumps(generator.bit_generator.state)}


def _set_generator_state(generator: Any, entries: Entries) -> None:
    state = pickle.loads(entries[0])
    if is_a(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if is_a(generator, random.Random) else generator.set_state)(state)


@without_modes()
def _torch_state(generator: torch.Generator) -> Entries:
    return {0: generator.get_state().numpy().tobytes()}


@without_modes()
def _set_torch_state(generator: torch.Generator, entries: Entries) -> None:
    generator.set_state(torch.frombuffer(bytearray(entries[0]), dtype=torch.uint8))


def _variable(name: str) -> Entries:
    value = os.environ.get(name)
    return {0: value and sys.intern(value)}  # each read makes a new string


def _set_variable(name: str, entries: Entries) -> None:
    if entries[0] is None:
        del os.environ[name]
    else:
        os.environ[name] = entries[0]


ATTRIBUTES = _entry_by_entry(
    vars, lambda x, key, value: vars(x).update({key: value}), lambda x, key: vars(x).pop(key)
)
GLOBALS = _entry_by_entry(itself, dict.__setitem__, dict.__delitem__)
CLASS = _entry_by_entry(vars, type.__setattr__, type.__delattr__)
CELLS = _entry_by_entry(
    _filled_cells,
    lambda function, name, value: setattr(_cell(function, name), "cell_contents", value),
    lambda function, name: delattr(_cell(function, name), "cell_contents"),
    by_name=False,
)
ENVIRONMENT = Access(_variable, _set_variable, holds_only_text=True)
ARRAY = Access(_array_contents, _write_array, is_opaque=True)
# Not setattr, since a frozen dataclass would object.
_SLOTS = _entry_by_entry(_filled_slots, object.__setattr__, object.__delattr__)
_DICT = Access(itself, _write_mapping)
_DICT_SUBCLASS = Access(lambda mapping: dict(dict.items(mapping)), _write_mapping)
_LIST = Access(_numbered, _refill, is_sequence=True)
_SET = Access(_numbered, _refill)
_TUPLE = Access(_numbered)
_DEFAULTS = _members("__defaults__", "__kwdefaults__")
_BOUND = _members("__func__", "__self__")
_WRAPPED = _members("__wrapped__", "fget", "func", "args", "keywords")
_REFERENT = Access(_referent)
_BYTES = Access(lambda buffer: {0: bytes(buffer)}, _write_bytes, is_opaque=True)
_GENERATOR = Access(_generator_state, _set_generator_state, is_opaque=True, fix=DRAW_FIX)
_TORCH_STATE = Access(_torch_state, _set_torch_state, is_opaque=True, fix=DRAW_FIX)
_CONTEXT_VARIABLE = Access(
    lambda variable: {0: variable.get(None)}, lambda variable, entries: variable.set(entries[0])
)
# A `functools.cache` is emptied, since it must not keep tensors without data.
_CACHE = Access(
    lambda cache: {0: str(cache.cache_info().misses).encode()},
    lambda cache, _: cache.cache_clear(),
    is_opaque=True,
)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is bytes and a == b)


def _alike(old: Any, new: Any, depth: int = 8) -> bool:
    """Equal, if any tensor counts as equal to any other: the graph shows what tensors hold."""
    if old is new or not depth:
        return True
    if is_a(old, Tensor) and is_a(new, Tensor):
        return not is_number(new)
    if is_a(old, (*PLAIN, *SYMBOLIC)) and is_a(new, (*PLAIN, *SYMBOLIC)):
        return bool(spelling(old) == spelling(new))
    if type(old) is not type(new):
        return False
    parts = ([list(place.read().items()) for place in of(x, "")] for x in (old, new))
    return all(
        len(before) == len(after)
        and all(
            _alike(a, b, depth - 1)
            for pair in zip(before, after, strict=True)
            for a, b in zip(*pair, strict=True)
        )
        for before, after in zip(*parts, strict=False)
    )
