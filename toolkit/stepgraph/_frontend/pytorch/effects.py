"""The Python objects that a call of the model may change: to notice that, and to undo it.

It looks into modules, the closures of their code and hooks, and the globals that this code names.
"""

from __future__ import annotations

import collections
import functools
import logging
import random
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
from torch import Tensor, nn

from stepgraph._ir.symbolic import SYMBOLIC

from .fakes import spelling
from .source import is_users

_PLAIN = (int, float, complex, str, bytes, type(None), numpy.generic)
_OPAQUE = (*_PLAIN, Tensor, type, types.ModuleType, logging.Logger, *SYMBOLIC)
_DEPTH = 3  # how many containers deep below a module or a function
_ABSENT = object()


@dataclass(frozen=True)
class Place:
    """Something mutable: `read` copies its entries, and `write` puts such a copy back."""

    label: Callable[[Any], str]  # the name of the entry with this key
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object]


class Surroundings:
    def __init__(self, model: nn.Module, fn: Callable[..., Any] | None) -> None:
        self.places: list[Place] = []
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of the user's code
        self._seen: dict[int, object] = {}
        for path, module in model.named_modules():
            self._visit(module, f"model.{path}".removesuffix("."), 0, children=False)
        self._visit(fn, "fn", 0)

    def snapshot(self) -> list[dict[Any, Any]]:
        return [place.read() for place in self.places]

    def changes(self, snapshot: list[dict[Any, Any]]) -> Iterator[tuple[str, Place]]:
        """The name of each entry that differs by more than which tensor it is, and its place."""
        for place, old in zip(self.places, snapshot, strict=True):
            new = place.read()
            for key in {**old, **new}:
                if not alike(old.get(key, _ABSENT), new.get(key, _ABSENT)):
                    yield place.label(key), place

    def restore(self, snapshot: list[dict[Any, Any]]) -> None:
        for place, old in zip(self.places, snapshot, strict=True):
            new = place.read()
            if len(new) != len(old) or any(new.get(k, _ABSENT) is not x for k, x in old.items()):
                place.write(old)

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
        elif depth <= _DEPTH:
            self._seen[id(value)] = value
            self._visit_object(value, name, depth)

    def _visit_object(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, dict):
            registered = name.endswith(("._buffers", "._parameters"))
            form = f"{name.rpartition('.')[0]}.{{}}" if registered else f"{name}[{{!r}}]"
            self._mapping(
                value, lambda key: form.replace("{!r}", repr(key)).replace("{}", str(key)), depth
            )
        elif isinstance(value, list | set | collections.deque | tuple):
            if not isinstance(value, tuple):
                self._add(name, lambda: dict(enumerate(value)), functools.partial(_refill, value))
            for item in value:
                self._visit(item, name, depth + 1)
        elif isinstance(value, types.FunctionType):
            self._function(value, depth)
        elif isinstance(value, types.MethodType):
            self._visit(value.__func__, name, depth)
            self._visit(value.__self__, "self", depth + 1)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, *value.keywords.values()), name, depth - 1)
        elif hasattr(value, "cache_clear"):  # it must not keep tensors without data
            self._add(name, lambda: {0: _misses(value)}, lambda _: value.cache_clear())
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._mapping(vars(value), lambda key: f"{name}.{key}", max(depth, _DEPTH - 1))

    def _function(self, function: types.FunctionType, depth: int) -> None:
        code, namespace = function.__code__, function.__globals__
        if not is_users(code.co_filename):
            self._visit(getattr(function, "__wrapped__", None), "", depth)
            return
        self.namespaces[id(namespace)] = namespace
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(name, functools.partial(_contents, cell), functools.partial(_fill, cell))
            self._visit(_contents(cell).get(0), name, depth + 1)
        names = [name for name in code.co_names if name in namespace]
        self.places.append(
            Place(str, lambda: {n: namespace.get(n) for n in names}, namespace.update)
        )
        for name in names:
            self._visit(namespace[name], name, depth + 1)

    def _mapping(
        self, mapping: dict[Any, Any], label: Callable[[Any], str], depth: int, skip: str = ""
    ) -> None:
        self.places.append(Place(label, lambda: dict(mapping), functools.partial(_reset, mapping)))
        for key, item in list(mapping.items()) if depth <= _DEPTH else ():
            if key != skip and not isinstance(item, _OPAQUE):
                self._visit(item, label(key), depth + 1)

    def _add(self, name: str, read: Any, write: Any) -> None:
        self.places.append(Place(lambda _: name, read, write))


def alike(old: Any, new: Any) -> bool:
    """Equal, if any tensor counts as equal to any other: the graph shows what tensors hold."""
    if old is new or (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return True
    if isinstance(old, (*_PLAIN, *SYMBOLIC)) and isinstance(new, (*_PLAIN, *SYMBOLIC)):
        return bool(spelling(old) == spelling(new))
    if type(old) is not type(new):
        return False
    if isinstance(old, dict):
        return alike(list(old.items()), list(new.items()))
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(alike, old, new))
    return True


def random_state() -> tuple[Any, ...]:
    kind, keys, *rest = numpy.random.get_state()
    return random.getstate(), (kind, tuple(keys), *rest)


def set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    numpy.random.set_state(state[1])


def _misses(cache: Any) -> Any:
    return cache.cache_info().misses


def _reset(mapping: dict[Any, Any], entries: dict[Any, Any]) -> None:
    for key in mapping.keys() - entries.keys():
        del mapping[key]
    for key, value in entries.items():
        mapping[key] = value


def _refill(container: Any, entries: dict[Any, Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(entries.values())


def _contents(cell: types.CellType) -> dict[Any, Any]:
    try:
        return {0: cell.cell_contents}
    except ValueError:  # not assigned yet
        return {}


def _fill(cell: types.CellType, entries: dict[Any, Any]) -> None:
    if entries:
        cell.cell_contents = entries[0]
    else:
        del cell.cell_contents
