"""Runs ops on tensors without data, and remembers the answers.

All fakes are on the CPU, whatever the model is told: a program names no device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.dispatch import takes
from stepgraph._compat.fakes import (
    expression_of,
    fake_dispatch,
    guards_of,
    new_symbol,
    stop_caching,
)
from stepgraph._compat.recording import (
    memory_of,
    new_count,
    new_fake,
    new_meta,
    strict_fake_mode,
    way_back,
)
from stepgraph._ir.symbolic import SYMBOLIC, call_on_fakes

from .python.source import current_line

CPU = torch.device("cpu")
_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, dict)


@dataclass(frozen=True)
class Result:
    """One tensor that an op returns."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    shares: int | None = None  # the tensor argument whose memory it shares
    is_argument: bool = False  # it is that very argument

    @functools.cached_property
    def meta(self) -> Tensor:
        return new_meta(self.dtype, self.shape, self.strides)


class Fakes:
    def __init__(self) -> None:
        self.fixed_at: dict[Any, str] = {}  # the line that made each symbol a number
        self.mode = strict_fake_mode(lambda s: self.fixed_at.setdefault(s, current_line()))
        self.guards_of_ops: list[Any] = []  # those that torch's shape rules have added
        self.symbols: dict[Any, Any] = {}  # the dynamic sizes, each as a SymInt
        self.counts: set[Any] = set()  # the symbols of sizes that depend on data
        self.bounds: dict[Any, Any] = {}  # what each of those is in the program
        self._known: dict[Hashable, Any] = {}
        self._outside_trace = way_back()

    def size(self, name: str, example: int) -> Any:
        stop_caching(self.mode)
        size = new_symbol(self.mode, name, example)
        self.symbols[expression_of(size)] = size
        return size

    def count(self, example: int) -> Any:
        """A size that depends on data."""
        size = new_count(self.mode, f"count{len(self.counts)}", example)
        self.counts.add(expression_of(size))
        return size

    def tensor(
        self, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any] | None = None
    ) -> Tensor:
        return new_fake(
            self.mode, new_meta(dtype, shape, _dense(shape) if strides is None else strides)
        )

    def standing_for(self, result: Result) -> Tensor:
        """Those of one result share memory, since symbolic strides take long to lay out."""
        return new_fake(self.mode, result.meta)

    def like(self, tensor: Tensor) -> Tensor:
        return self.tensor(tensor.dtype, tensor.shape, tensor.stride())

    def give_layout(self, tensor: Tensor, like: Tensor) -> None:
        """Change a fake's shape and strides in place."""
        requires_grad, tensor.requires_grad = tensor.requires_grad, False
        with self.faking():
            tensor.as_strided_(like.shape, like.stride())
        tensor.requires_grad = requires_grad

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What the op returns, with a Result for each tensor. Repeated layers cost a lookup."""
        key = (op, _key((args, tuple(kwargs.items()))), torch.is_inference_mode_enabled())
        if key not in self._known:
            # Each argument gets memory of its own, so that a result shows whose it shares.
            args, kwargs = map_tensors(self.like, (args, kwargs))
            given = tensors_in((args, kwargs))
            if takes(op, "device"):
                kwargs["device"] = CPU
            known = len(guards_of(self.mode))
            with self.faking():
                results = call_on_fakes(op, args, kwargs)
            self.guards_of_ops += guards_of(self.mode)[known:]
            self._known[key] = map_tensors(lambda x: _result(x, given), results)
        return self._known[key]

    @contextmanager
    def faking(self) -> Iterator[None]:
        """Step out of the trace, to run ops on fakes without recording them."""
        with self.for_real(), fake_dispatch(self.mode):
            yield

    @contextmanager
    def for_real(self) -> Iterator[None]:
        """Step out of the trace, to work on tensors that have data."""
        with self._outside_trace(), torch.no_grad():
            yield


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _SEQUENCES):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def as_number(tensor: Tensor) -> Tensor:
    """Marks a scalar that stands for a Python number of the model's."""
    vars(tensor)["stands_for_number"] = True
    return tensor


def is_number(value: object) -> bool:
    return isinstance(value, Tensor) and "stands_for_number" in vars(value)


def tensors_in(value: Any) -> list[Tensor]:
    found, pending = [], [value]
    while pending:
        if isinstance(item := pending.pop(), Tensor):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            pending += item.values() if isinstance(item, dict) else item
    return found[::-1]


def symbolic_sizes_in(value: Any, depth: int = 3) -> list[Any]:
    """The dynamic sizes in a Python value, and in the shapes of its tensors."""
    if isinstance(value, SYMBOLIC):
        return [value] if expression_of(value).free_symbols else []
    if isinstance(value, Tensor):
        parts: Any = value.shape
    elif isinstance(value, list | tuple):
        parts = value
    else:
        parts = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [size for part in parts for size in symbolic_sizes_in(part, depth - 1)] if depth else []


def spelling(size: Any) -> Any:
    """A size in a form that can be hashed and compared without assuming anything of it."""
    if type(size) not in SYMBOLIC:
        return size
    expression = expression_of(size)
    return int(expression) if expression.is_Integer else expression


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return list(map(spelling, a)) == list(map(spelling, b))


def _dense(shape: Sequence[Any]) -> list[Any]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return strides[::-1]


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, tuple(map(spelling, value.shape)), tuple(map(spelling, value.stride()))
    if isinstance(value, _SEQUENCES):
        return tuple(map(_key, value))
    return type(value), spelling(value)


def _result(tensor: Tensor, given: list[Tensor]) -> Result:
    if tensor.layout is not torch.strided or tensor.is_quantized:
        raise TypeError("a program holds only dense tensors, not sparse or quantized ones")
    memories = list(map(memory_of, given))
    memory = memory_of(tensor)
    shares = memories.index(memory) if memory in memories else None
    is_argument = shares is not None and given[shares] is tensor
    return Result(tensor.dtype, tuple(tensor.shape), tensor.stride(), shares, is_argument)
