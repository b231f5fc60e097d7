"""A batch as named tensors and other values, and which of its sizes vary."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from stepgraph._frontend.tracer.python.places import PLAIN

Shapes = Mapping[str, Sequence[int]]
_TENSOR, _VALUE, _FLAG = "tensor", "value", "flag"


class Flat:
    """Nested mappings, sequences and dataclasses, taken apart. `structure` is hashable."""

    def __init__(self, nested: Any) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Any] = {}  # the other leaves, but for None, True and False
        self.structure = self._take(nested, "")

    def _take(self, x: Any, path: str) -> tuple[Any, ...]:
        if type(x) is numpy.ndarray and x.dtype.kind in "biufc":
            x = torch.from_numpy(x.copy())
        if isinstance(x, Tensor):
            self.tensors[path or "batch"] = x
            return _TENSOR, path or "batch", x.dtype, x.dim()
        if x is None or x is True or x is False:
            return _FLAG, x
        if (items := _items(x)) is None:
            self.values[path] = x
            return _VALUE, path
        prefix = f"{path}." if path else ""
        return type(x), *[(key, self._take(item, f"{prefix}{key}")) for key, item in items]


def _items(x: Any) -> Iterable[tuple[Any, Any]] | None:
    kind = type(x)
    if issubclass(kind, Mapping):
        return x.items()
    if issubclass(kind, list | tuple):
        # A list of file names or lengths is one value, however long it is.
        return None if x and all(issubclass(type(item), PLAIN) for item in x) else enumerate(x)
    if dataclasses.is_dataclass(kind):
        return ((field.name, getattr(x, field.name)) for field in dataclasses.fields(x))
    return None


def rebuilt(structure: Any, tensors: Mapping[str, Tensor], value: Callable[[str], Any]) -> Any:
    """The inverse of `Flat`."""
    kind, *parts = structure
    if isinstance(kind, str):
        return (
            tensors[parts[0]] if kind == _TENSOR else value(*parts) if kind == _VALUE else parts[0]
        )
    items = {key: rebuilt(part, tensors, value) for key, part in parts}
    if issubclass(kind, Mapping):
        return kind(items) if issubclass(kind, UserDict) else items
    if hasattr(kind, "_make"):
        return kind._make(items.values())
    if issubclass(kind, list | tuple):
        return kind(items.values())
    instance = object.__new__(kind)
    for key, item in items.items():
        object.__setattr__(instance, key, item)
    return instance


class SizeHistory:
    """The shapes that have needed a trace, for the batches of one structure."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[str, int], list[int]] = {}
        self._refused: list[dict[str, list[str | None]]] = []

    def add(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            for dim, size in enumerate(shape):
                self._sizes.setdefault((name, dim), []).append(size)

    def choices(self, example: Mapping[str, Tensor]) -> Iterator[dict[str, list[str | None]]]:
        """Values of export's `dynamic` to try. One that the caller passes over is not tried again.

        Matrices of integers are most often tokens, whose length will vary. To expect that saves
        the second trace.
        """
        tokens = {n for n, x in example.items() if x.dim() == 2 and not x.is_floating_point()}
        varied = {axis for axis, sizes in self._sizes.items() if len(set(sizes)) > 1}
        for axes in (varied | {(name, 1) for name in tokens}, varied):
            dynamic = self._named(axes, example)
            if dynamic and dynamic not in self._refused:
                yield dynamic
                self._refused.append(dynamic)
        yield {}

    def _named(
        self, axes: set[tuple[str, int]], example: Mapping[str, Tensor]
    ) -> dict[str, list[str | None]]:
        """Axes share a name for as long as they have been equal."""
        names: dict[tuple[int, ...], str] = {}
        dynamic: dict[str, list[str | None]] = {}
        for (feed, dim), sizes in self._sizes.items():
            if (feed, dim) in axes and min(sizes):
                word = "size" if dim else "rows"
                name = names.setdefault((bool(dim), *sizes), f"{word}{len(names) or ''}")
                dynamic.setdefault(feed, [None] * example[feed].dim())[dim] = name
        return dynamic
