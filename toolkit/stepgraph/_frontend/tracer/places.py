"""Mutable Python objects of every kind, each as entries that can be copied and put back."""

from __future__ import annotations

import functools
import pickle
import random
import types
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy
from torch import Tensor

from stepgraph._ir.symbolic import SYMBOLIC

from .fakes import spelling

PLAIN = (int, float, complex, str, bytes, type(None), numpy.generic)
GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
DRAW_FIX = "draw with torch, or make the draw a feed"
Entries = dict[Any, Any]
_ABSENT = object()


@dataclass(frozen=True)
class Place:
    label: Callable[[Any], str]  # the name of the entry with this key
    read: Callable[[], Entries]
    write: Callable[[Entries], object]
    is_sequence: bool = False
    fix: str = "keep counters and statistics in buffers, and return what is to be collected"

    def changed_keys(self, old: Entries) -> list[Any]:
        """The entries that differ by more than which tensor they are, or whose tensor has moved."""
        new = self.read()
        # Tensors that move along a queue reach a later call than the two that are compared.
        queued = {id(x) for x in old.values() if self.is_sequence and isinstance(x, Tensor)}
        pairs = {key: (old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in {**old, **new}}
        return [
            k for k, (a, b) in pairs.items() if a is not b and (id(b) in queued or not _alike(a, b))
        ]

    def put(self, entries: Entries) -> None:
        """Write `entries`, unless it holds these very ones."""
        now = self.read()
        if len(now) != len(entries) or not all(
            _same(now.get(k, _ABSENT), x) for k, x in entries.items()
        ):
            self.write(entries)


def of_mapping(mapping: Entries, label: Callable[[Any], str]) -> Place:
    # A subclass's own methods may refuse a write, or import and build what they are asked for.
    kind: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict

    def read() -> Entries:
        return dict(kind.items(mapping))

    def write(entries: Entries) -> None:
        for key in read().keys() - entries.keys():
            kind.__delitem__(mapping, key)
        if any(a is not b for a, b in zip(read(), entries, strict=False)):  # keep their order
            kind.clear(mapping)
        for key, value in entries.items():
            kind.__setitem__(mapping, key, value)

    return Place(label, read, write)


def of_container(container: Any, name: str) -> Place:
    """A list, a deque or a set."""
    is_set = isinstance(container, set)

    def write(entries: Entries) -> None:
        container.clear()
        (container.update if is_set else container.extend)(entries.values())

    return Place(lambda _: name, lambda: dict(enumerate(container)), write, not is_set)


def of_attributes(
    owner: Any, keys: Collection[str], get: Callable[[str, Any], Any], label: Callable[[Any], str]
) -> Place:
    """Those attributes of a class, a cell or an object with slots. `get` takes a default."""

    def read() -> Entries:
        return {key: x for key in keys if (x := get(key, _ABSENT)) is not _ABSENT}

    def write(entries: Entries) -> None:
        now = read()
        kind: Any = type if isinstance(owner, type) else object  # a frozen dataclass would object
        for key in now.keys() - entries.keys():
            kind.__delattr__(owner, key)
        for key, value in entries.items():
            if now.get(key, _ABSENT) is not value:
                kind.__setattr__(owner, key, value)

    return Place(label, read, write)


def of_cell(cell: types.CellType, name: str) -> Place:
    def get(key: str, default: Any) -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # not assigned yet
            return default

    return of_attributes(cell, ["cell_contents"], get, lambda _: name)


def of_cache(cache: Any, name: str) -> Place:
    """A `functools.cache` is emptied, since it must not keep tensors without data."""
    return Place(
        lambda _: name, lambda: {0: cache.cache_info().misses}, lambda _: cache.cache_clear()
    )


def of_array(array: Any, name: str) -> Place:
    def write(entries: Entries) -> None:
        array[...] = numpy.frombuffer(entries[0], array.dtype).reshape(array.shape)

    return Place(lambda _: name, lambda: {0: array.tobytes()}, write)


def of_generator(generator: Any, name: str) -> Place:
    """One of the GENERATORS."""
    read: Callable[[], Any]
    write: Callable[[Any], None]
    if isinstance(generator, random.Random):
        read, write = generator.getstate, generator.setstate
    elif isinstance(generator, numpy.random.RandomState):
        read, write = functools.partial(generator.get_state, legacy=False), generator.set_state
    else:
        bits = generator.bit_generator
        read, write = lambda: bits.state, functools.partial(setattr, bits, "state")
    return Place(
        lambda _: f"the random generator {name}",
        lambda: {0: pickle.dumps(read())},
        lambda entries: write(pickle.loads(entries[0])),
        fix=DRAW_FIX,
    )


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is bytes and a == b)


def _alike(old: Any, new: Any) -> bool:
    """Equal, if any tensor counts as equal to any other: the graph shows what tensors hold."""
    if old is new or (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return True
    if isinstance(old, (*PLAIN, *SYMBOLIC)) and isinstance(new, (*PLAIN, *SYMBOLIC)):
        return bool(spelling(old) == spelling(new))
    if type(old) is not type(new):
        return False
    if isinstance(old, dict):
        return _alike(list(old.items()), list(new.items()))
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_alike, old, new))
    if isinstance(old, numpy.ndarray):
        return bool(old.tobytes() == new.tobytes())
    return True
