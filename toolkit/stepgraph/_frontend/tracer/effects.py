"""The Python objects that a call of the model may change: to notice that, and to undo it.

It looks into modules, the closures of their code and hooks, and the globals, methods and class
attributes that this code names.
"""

from __future__ import annotations

import collections
import functools
import logging
import random
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
from torch import Tensor, nn

from stepgraph._ir.symbolic import SYMBOLIC

from . import places
from .places import GENERATORS, PLAIN, Entries, Place
from .source import is_users, is_users_class, refusal

_OPAQUE = (*PLAIN, Tensor, types.ModuleType, logging.Logger, random.SystemRandom, *SYMBOLIC)
_DEPTH = 3  # how many containers deep below a module or a function
_LARGEST_ARRAY = 2**16  # bytes; a larger one is data, and too costly to copy for each call


class Surroundings:
    def __init__(self, model: nn.Module, fn: Callable[..., Any] | None) -> None:
        self.places: list[Place] = []
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of the user's code
        self._seen: dict[int, object] = {}
        self._iterators: dict[int, _Untouchable] = {}
        self._names = {"__call__"}  # all that the code uses
        self._classes: dict[type, int] = {}  # with the depth of their attributes
        for path, module in model.named_modules():
            self._visit(module, f"model.{path}".removesuffix("."), 0, children=False)
        self._visit(fn, "fn", 0)
        self._visit_classes()

    def snapshot(self) -> list[Entries]:
        return [place.read() for place in self.places]

    def changes(self, snapshot: list[Entries]) -> Iterator[tuple[str, Place]]:
        """The name of each entry that has changed, and its place."""
        for place, old in zip(self.places, snapshot, strict=True):
            for key in place.changed_keys(old):
                yield place.label(key), place

    def restore(self, snapshot: list[Entries]) -> None:
        for place, old in zip(self.places, snapshot, strict=True):
            place.put(old)

    def substitute(self, fakes: Mapping[int, Tensor]) -> None:
        """Put each fake wherever the tensor with that id is, so that `p in table` still holds.

        Iterators are replaced too, since nothing could put back what they have given.
        """
        stand_ins = {**fakes, **self._iterators}

        def swapped(x: Any) -> Any:
            return id(fakes[x]) if type(x) is int and x in fakes else stand_ins.get(id(x), x)

        for place in self.places:
            if entries := place.read():
                place.put({swapped(key): swapped(x) for key, x in entries.items()})

    def _visit(self, value: Any, name: str, depth: int, children: bool = True) -> None:
        if isinstance(value, _OPAQUE) or id(value) in self._seen:
            return
        if isinstance(value, nn.Module):
            self._seen[id(value)] = value
            self._mapping(vars(value), lambda key: f"{name}.{key}", 0, skip="_modules")
            self._mapping(
                value._modules, lambda key: f"{name}.{key}", 0 if children else _DEPTH + 1
            )
            self._visit(type(value).forward, name, 0)
            self._note_class(type(value), 0)
        elif depth <= _DEPTH:
            self._seen[id(value)] = value
            if not self._visit_code(value, name, depth):
                self._visit_data(value, name, depth)

    def _visit_code(self, value: Any, name: str, depth: int) -> bool:
        """Returns whether it is code."""
        if isinstance(value, types.FunctionType):
            self._function(value, depth)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._visit(getattr(value, "__func__", None), name, depth)
            self._visit(value.__self__, "self", depth + 1)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, *value.keywords.values()), name, depth - 1)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__, name, depth)
        elif isinstance(value, type):
            self._note_class(value, depth + 1)
        else:
            return False
        return True

    def _visit_data(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, dict):
            registered = name.endswith(("._buffers", "._parameters"))
            owner = name.rpartition(".")[0]
            self._mapping(
                value, lambda key: f"{owner}.{key}" if registered else _item(name, key), depth
            )
        elif isinstance(value, list | set | collections.deque | tuple):
            if not isinstance(value, tuple):
                self.places.append(places.of_container(value, name))
            for item in value:
                self._visit(item, name, depth + 1)
        elif isinstance(value, GENERATORS):
            self.places.append(places.of_generator(value, name))
        elif isinstance(value, numpy.ndarray):
            if value.dtype.kind in "biufc" and value.nbytes <= _LARGEST_ARRAY:
                self.places.append(places.of_array(value, name))
        elif hasattr(type(value), "cache_clear"):
            self.places.append(places.of_cache(value, name))
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._mapping(vars(value), lambda key: f"{name}.{key}", max(depth, _DEPTH - 1))
            self._note_class(type(value), _DEPTH)
        elif isinstance(value, Iterator):
            self._iterators[id(value)] = _Untouchable(value, name)
        elif is_users_class(type(value)):
            members = (item for cls in type(value).__mro__ for item in vars(cls).items())
            slots = [key for key, x in members if isinstance(x, types.MemberDescriptorType)]
            get = functools.partial(getattr, value)
            self._add(places.of_attributes(value, slots, get, lambda key: f"{name}.{key}"), depth)

    def _function(self, function: types.FunctionType, depth: int) -> None:
        code, namespace, own = function.__code__, function.__globals__, function.__name__
        if not is_users(code.co_filename):
            self._visit(getattr(function, "__wrapped__", None), "", depth)
            return
        self.namespaces[id(namespace)] = namespace
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(places.of_cell(cell, name), depth)
        self._mapping(vars(function), lambda key: f"{own}.{key}", depth)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default, f"a default argument of {own}", depth + 1)
        used = dict.fromkeys(_names_in(code))
        self._names.update(used)
        names = [name for name in used if name in namespace]
        self._add(Place(str, lambda: {n: namespace.get(n) for n in names}, namespace.update), depth)

    def _note_class(self, cls: type, depth: int) -> None:
        for base in filter(is_users_class, cls.__mro__):
            self._classes[base] = min(depth, self._classes.get(base, depth))

    def _visit_classes(self) -> None:
        """Only the attributes that the code names; a method among them names more."""
        watched: dict[type, set[str]] = collections.defaultdict(set)
        while pending := [
            (cls, keys)
            for cls in self._classes
            if (keys := sorted(vars(cls).keys() & self._names - watched[cls]))
        ]:
            for cls, keys in pending:
                watched[cls].update(keys)
                label = f"{cls.__name__}.{{}}".format
                self._add(
                    places.of_attributes(cls, keys, vars(cls).get, label), self._classes[cls] - 1
                )

    def _mapping(
        self, mapping: dict[Any, Any], label: Callable[[Any], str], depth: int, skip: str = ""
    ) -> None:
        self._add(places.of_mapping(mapping, label), depth, skip)

    def _add(self, place: Place, depth: int, skip: str = "") -> None:
        """Watch the place, and visit what is in it."""
        self.places.append(place)
        for key, item in place.read().items() if depth <= _DEPTH else ():
            if not (isinstance(item, _OPAQUE) or (skip and key == skip)):
                self._visit(item, place.label(key), depth + 1)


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


def _item(name: str, key: Any) -> str:
    return f"{name}[{'...' if isinstance(key, Tensor) else repr(key)}]"


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that it uses, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
