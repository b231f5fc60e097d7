"""Python calls that a traced function leaves for after each run, such as the logging of a value."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgraph._frontend.tracer.fakes import is_number
from stepgraph._frontend.tracer.python.places import is_a

from .batches import Flat, rebuilt
from .symbols import Symbol, evaluate

_tracing = threading.local()


@dataclass(frozen=True, eq=False)
class _Call:
    function: Callable[..., Any]
    structure: Any
    outputs: dict[str, str]  # the program's output for each tensor among the arguments
    values: dict[str, Any]
    numbers: dict[str, torch.dtype]  # the tensors that stand for the result of an `item()`


class Pending:
    """What a deferred call will return. It can only be an argument of a later one."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(frozen=True)
class _Size:
    """A number computed from dynamic sizes."""

    formula: Any  # of sympy
    axes: dict[Any, tuple[str, int]]  # a feed's dimension for each symbol

    def at(self, feeds: Mapping[str, Tensor]) -> int:
        sizes = {symbol: feeds[name].shape[dim] for symbol, (name, dim) in self.axes.items()}
        return int(self.formula.xreplace(sizes))


def defer(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Pending:
    """In a TrainStep's `fn`: call `function` after each run, with that run's tensors."""
    return _tracing.current.add(function, args, kwargs)


class Deferred:
    """The deferred calls of one call of the model. `traced` has those of its first call."""

    def __init__(self, traced: Deferred | None = None) -> None:
        self._traced = iter(traced._calls if traced else ())
        self._calls: list[_Call] = []
        self._sizes: list[tuple[Any, tuple[str, int]]] = []
        self._outputs: dict[str, Tensor] = {}

    @property
    def fetch(self) -> list[str]:
        return [name for call in self._calls for name in call.outputs.values()]

    @contextmanager
    def collecting(self, feeds: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Gives the outputs that the calls need."""
        sizes = (
            (size, (name, dim)) for name, x in feeds.items() for dim, size in enumerate(x.shape)
        )
        self._sizes = [(size, axis) for size, axis in sizes if is_a(size, torch.SymInt)]
        _tracing.current = self
        try:
            yield self._outputs
        finally:
            _tracing.current, self._outputs, self._sizes = None, {}, []

    def add(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Pending:
        flat = Flat((dict(enumerate(args)), kwargs))
        tensors = flat.tensors | self._real_numbers(flat)
        outputs = {p: f"deferred{len(self._outputs) + i}" for i, p in enumerate(sorted(tensors))}
        self._outputs |= {name: torch.detach(tensors[path]) for path, name in outputs.items()}
        axes = {size.node.expr: axis for size, axis in self._sizes}
        values = {
            path: _Size(x.node.expr, axes) if is_a(x, torch.SymInt) else x
            for path, x in flat.values.items()
        }
        numbers = {path: x.dtype for path, x in flat.tensors.items() if is_number(x)}
        self._calls.append(_Call(function, flat.structure, outputs, values, numbers))
        return Pending(len(self._calls) - 1)

    def _real_numbers(self, flat: Flat) -> dict[str, Tensor]:
        """Export's check also calls the model for real, where `item()` gives a Python number."""
        traced = next(self._traced, None)
        lists = ((path, x) for path, x in flat.values.items() if is_a(x, list | tuple))
        found = flat.values | {f"{path}.{i}": y for path, x in lists for i, y in enumerate(x)}
        numbers = traced.numbers if traced else {}
        return {p: torch.tensor(found[p], dtype=d) for p, d in numbers.items() if p in found}

    def run(
        self, results: dict[str, Tensor], feeds: Mapping[str, Tensor], values: Mapping[str, Any]
    ) -> None:
        """It takes the calls' tensors out of `results`."""
        returned: list[Any] = []

        def real(x: Any) -> Any:
            if is_a(x, Symbol):
                return evaluate(x._formula, values)
            return returned[x.index] if is_a(x, Pending) else x.at(feeds) if is_a(x, _Size) else x

        for call in self._calls:
            tensors: dict[str, Any] = {p: results.pop(name) for p, name in call.outputs.items()}
            tensors |= {path: tensors[path].item() for path in call.numbers}
            given = {path: real(x) for path, x in call.values.items()}
            args, kwargs = rebuilt(call.structure, tensors, given.__getitem__)
            returned.append(call.function(*args.values(), **kwargs))
