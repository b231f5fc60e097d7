"""Python values that change between calls, such as an annealed weight or a step count.

In a trace a Symbol stands for each. Python's arithmetic on it makes a formula, which the host
evaluates before every run. Where a formula meets a tensor, it becomes a feed. Any other use, such
as a branch, *pins* it: the trace then serves only while that formula keeps its value.
"""

from __future__ import annotations

import copy
import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._compat.patches import Patches
from stepgraph._frontend.tracer.python.places import PLAIN, is_a
from stepgraph._frontend.tracer.python.source import current_line, refusal

Formula = tuple[Any, ...]  # (function, *formulas), (_SOURCE, name) or (_LITERAL, type, value)
_SOURCE, _LITERAL = "source", "literal"
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MATH = ("cos", "sin", "tanh", "exp", "log", "log2", "log10", "log1p", "sqrt", "pow")
# The functions of torch that take a scalar tensor wherever they take a number.
_TAKE_TENSORS = frozenset({
    *_ARITHMETIC, *_COMPARISONS, "div", "rsub", "rdiv", "rtruediv", "rpow", "remainder", "where",
    "lerp", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill", "fill",
})  # fmt: skip


class NeedsFeeds(BaseException):
    """The call has found formulas to feed, so the trace must start again with those."""


def is_number(value: Any) -> bool:
    return is_a(value, numbers.Real) and not is_a(value, bool)


def can_be_fed(value: Any) -> bool:
    """A number, or a tuple of them, whose items cannot be replaced one by one as a list's are."""
    return all(map(is_number, value)) if is_a(value, tuple) else is_number(value)


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if is_a(value, list | tuple) else is_a(value, PLAIN)


def evaluate(formula: Formula, values: Mapping[str, Any]) -> Any:
    head = formula[0]
    if isinstance(head, str):
        return values[formula[1]] if head == _SOURCE else formula[2]
    return head(*[evaluate(part, values) for part in formula[1:]])


def _sources(formula: Formula) -> set[str]:
    if isinstance(formula[0], str):
        return {formula[1]} if formula[0] == _SOURCE else set()
    return set().union(*map(_sources, formula[1:]))


class Symbols:
    """What one trace has done with such values."""

    def __init__(self, values: Mapping[str, Any], restless: set[str]) -> None:
        self.values = dict(values)
        self.restless = restless  # those that have changed more than once
        self.fed: dict[Formula, str] = {}
        self._pinned: dict[Formula, tuple[Any, str]] = {}  # with its value, and the line
        self._feeds: Mapping[str, Tensor] = {}

    def source(self, name: str) -> Symbol:
        return Symbol(self, (_SOURCE, name))

    def feeds(self, values: Mapping[str, Any], device: torch.device) -> dict[str, Tensor]:
        found = {name: evaluate(formula, values) for formula, name in self.fed.items()}
        return {n: torch.full((), x, dtype=_dtype(x), device=device) for n, x in found.items()}

    def broken_pin(self, values: Mapping[str, Any]) -> str:
        """Why the trace does not serve these values, if it does not."""
        for formula, (value, line) in self._pinned.items():
            if not numpy.array_equal(evaluate(formula, values), value):
                names = ", ".join(sorted(_sources(formula)))
                what = f"the type of {names}" if formula[0] is type else names
                return f"{what}, which {line or 'the model'} reads"
        return ""

    def pin(self, formula: Formula) -> Any:
        value = evaluate(formula, self.values)
        if not (is_plain(value) or is_a(value, type)):
            raise refusal(
                f"uses {', '.join(_sources(formula))} of the batch, a {type(value).__name__}",
                "make the batch of tensors and numbers, in dicts, tuples, lists or dataclasses",
            )
        self._pinned.setdefault(formula, (copy.deepcopy(value), current_line()))
        return value

    def tensor(self, formula: Formula, beside: Any = None) -> Tensor:
        value = evaluate(formula, self.values)
        self.pin((type, formula))
        name = self.fed.setdefault(formula, f"number{len(self.fed)}")
        fed = self._feeds[name] if name in self._feeds else torch.tensor(value, dtype=_dtype(value))
        # Unlike a Python float, a float64 scalar would widen other scalars, such as the loss.
        is_wide = getattr(beside, "dtype", None) == torch.float64
        return fed.float() if fed.is_floating_point() and not is_wide else fed

    @contextmanager
    def reading(self, feeds: Mapping[str, Tensor]) -> Iterator[None]:
        """Around a call of the model."""
        self._feeds = feeds
        with Patches() as patches:
            if self.values:
                for name in _MATH:
                    patches.wrap(math, name, _in_math)
                patches.wrap(F, "dropout", _dropout)
                for name in ("tensor", "as_tensor"):
                    patches.wrap(torch, name, _to_tensor)
            try:
                yield
            finally:
                self._feeds = {}
        if not feeds.keys() >= set(self.fed.values()):
            raise NeedsFeeds


def _dtype(value: Any) -> torch.dtype:
    if is_a(value, bool | numpy.bool_):
        return torch.bool
    return torch.int64 if is_a(value, numbers.Integral) else torch.float64


class Symbol:
    __slots__ = ("_formula", "_symbols")

    def __init__(self, symbols: Symbols, formula: Formula) -> None:
        self._symbols, self._formula = symbols, formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._symbols.pin((type, self._formula))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.__class__, name):
            if not name.startswith("__") and not is_plain(self._now()):
                self._pin()
            raise AttributeError(name)
        return getattr(self._pin(), name)

    def __bool__(self) -> bool:
        return self._symbols.pin((bool, self._formula))

    def __int__(self) -> int:
        return self._symbols.pin((int, self._formula))

    def __len__(self) -> int:
        self._symbols.pin((type, self._formula))  # so that what is measured has a length
        return self._symbols.pin((len, self._formula))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and can_be_fed(self._now()) and -len(self) <= key < len(self):
            return _apply(operator.getitem, self, key)
        return self._pin()[key]

    def __iter__(self) -> Iterator[Any]:
        if can_be_fed(self._now()):
            return map(self.__getitem__, range(len(self)))
        return iter(self._pin())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return numpy.asarray(self._pin())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        beside = next((x for x in args if is_a(x, Tensor)), None)
        feeds = getattr(func, "__name__", "").strip("_") in _TAKE_TENSORS and "alpha" not in kwargs
        feeds &= beside is not None and len(args) + len(kwargs) <= 3

        def given(x: Any) -> Any:
            if is_a(x, list | tuple):
                return type(x)(item._pin() if is_a(item, Symbol) else item for item in x)
            if is_a(x, Symbol):
                return x._tensor(beside) if feeds else x._pin()
            is_bound = feeds and "cl" in func.__name__ and is_number(x)  # both must be tensors
            return torch.full((), x, device=beside.device) if beside is not None and is_bound else x

        return func(*map(given, args), **{key: given(x) for key, x in kwargs.items()})

    def _now(self) -> Any:
        return evaluate(self._formula, self._symbols.values)

    def _pin(self) -> Any:
        return self._symbols.pin(self._formula)

    def _tensor(self, beside: Any = None) -> Any:
        is_scalar = is_a(self._now(), numbers.Real | numpy.bool_)
        return self._symbols.tensor(self._formula, beside) if is_scalar else self._pin()


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    symbols = next(x._symbols for x in args if is_a(x, Symbol))
    if all(is_a(x, (Symbol, *PLAIN)) for x in args):
        parts = (x._formula if is_a(x, Symbol) else (_LITERAL, type(x), x) for x in args)
        return Symbol(symbols, (function, *parts))
    beside = next((x for x in args if is_a(x, Tensor)), None)

    def given(x: Any) -> Any:
        return x if not is_a(x, Symbol) else x._pin() if beside is None else x._tensor(beside)

    return function(*map(given, args))


def _define_methods() -> None:
    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Symbol, f"__{name}__", lambda *args: method(*args))

    for name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "abs"):
        define(name, functools.partial(_apply, getattr(operator, name)))
    for name in _ARITHMETIC:
        define(
            f"r{name}", functools.partial(lambda f, a, b: _apply(f, b, a), getattr(operator, name))
        )
    rounding: dict[str, Any] = {"round": round, "floor": math.floor, "ceil": math.ceil}
    for name, function in rounding.items():
        define(name, functools.partial(_apply, function))
    pinning: dict[str, Any] = {
        "float": float, "index": operator.index, "hash": hash, "str": str, "repr": repr,
        "format": format, "contains": operator.contains,
    }  # fmt: skip
    for name, function in pinning.items():
        define(name, lambda symbol, *args, f=function: f(symbol._pin(), *args))


_define_methods()


def _in_math(original: Any, *args: Any) -> Any:
    return _apply(original, *args) if any(is_a(x, Symbol) for x in args) else original(*args)


def _to_tensor(original: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not is_a(data, Symbol):
        return original(data, *args, **kwargs)
    dtype = kwargs.get("dtype") or next((x for x in args if is_a(x, torch.dtype)), None)
    found = data._tensor(torch.empty((), dtype=dtype))
    return (
        found.to(dtype or found.dtype) if is_a(found, Tensor) else original(found, *args, **kwargs)
    )


def _dropout(
    original: Any, x: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """torch's op has its rate fixed, and is faster; so a rate that changed only once is pinned."""
    if not is_a(p, Symbol):
        return original(x, p, training, inplace)
    if training and (inplace or _sources(p._formula).isdisjoint(p._symbols.restless) or p >= 1):
        return original(x, p._pin(), training, inplace)
    return x * (torch.rand_like(x, dtype=torch.float32) >= p) * (1 / (1 - p)) if training else x
