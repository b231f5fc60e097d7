"""The user's code may time itself and log the time, but its program may not depend on the clock.

A clock gives that code a reading, and so does all that is computed from one. Each truth value that
comes of a reading is a question, and export tries both answers.

That cannot follow a time into a longer text, since Python joins strings in C. Nor can an installed
library be given a reading, where it may need a real float. There the time gets away as a plain
value, and export traces again with the clocks put forward.
"""

from __future__ import annotations

import datetime
import dis
import functools
import inspect
import math
import operator
import sys
import time
import timeit
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from stepgraph._compat.patches import Patches

from .places import is_a
from .questions import Answers
from .source import current_line, is_incidental, is_own, is_users

READS_CLOCK = "decides by the clock, and a program would keep what it showed during export"
CLOCK_FIX = "decide outside the model, and make the result a feed; print a time as f'{t:.0f}'"
# Gets the asking frame and what a reading has become there, and returns what that frame is told.
Judge = Callable[[FrameType, Any], Any]
# Seconds, by which every field of a date and of a time changes.
LATER = (183 * 86400 + 45031.5, 3747 * 86400 + 19034.25)


class Watcher(NamedTuple):
    judge: Judge
    answers: Answers


_watcher = ContextVar[Watcher | None]("watcher", default=None)


def watch(patches: Patches, watcher: Watcher) -> None:
    patches.callback(_watcher.reset, _watcher.set(watcher))
    for module in filter(None, (time, timeit, datetime, numpy, sys.modules.get("pandas"))):
        patches.callback(setattr, module, "__class__", type(module))
        module.__class__ = _WithClocks


def _is_watched() -> bool:
    """Whether the caller's caller is the user's own code, in a trace."""
    return _watcher.get() is not None and is_own(sys._getframe(2).f_code.co_filename)


def _is_for_a_library() -> bool:
    """Likewise for installed code, but not that of the clocks themselves, or of a log line."""
    asker = sys._getframe(2)
    package = str(asker.f_globals.get("__name__")).partition(".")[0]
    is_installed = is_users(asker.f_code.co_filename) and package not in ("numpy", "pandas")
    return _watcher.get() is not None and is_installed and not is_incidental(asker)


class _WithClocks(ModuleType):
    """Other code and other threads still find the originals, and so can pickle or subclass them."""

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if (stand_in := stand_ins().get(id(found))) is None:
            return found
        is_pythons = self in (time, timeit, datetime)
        return stand_in if _is_watched() or (is_pythons and _is_for_a_library()) else found


class _Reading:
    """It is no subclass of float, whose value C code would take without a word."""

    __slots__ = ("_value",)

    def __init__(self, value: Any) -> None:
        self._value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Reading(getattr(self._value, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _compute(self._value, *args, **kwargs)

    def __iter__(self) -> Any:
        return map(_Reading, self._value)

    def __format__(self, form: str) -> str:
        return _compute(format, self._value, form)

    def __repr__(self) -> str:
        return _compute(repr, self._value)

    def __str__(self) -> str:
        return _compute(str, self._value)


class _Text(str):
    """A reading that can be printed and joined. To a library it is plain text."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or not _is_watched():
            return super().__getattribute__(name)
        return _Reading(getattr(_plain(self), name))


def _plain(value: Any) -> Any:
    if is_a(value, _Text):
        return str.__str__(value)
    return value._value if is_a(value, _Reading) else value


def _compute(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = function(*map(_plain, args), **{key: _plain(x) for key, x in kwargs.items()})
    watcher, asker = _watcher.get(), sys._getframe(1)
    while asker.f_globals is globals() and asker.f_back:
        asker = asker.f_back
    if watcher and not is_incidental(asker):
        is_text = asker.f_code.co_code[asker.f_lasti] == _BINARY_OP and function in _NUMBERS
        if is_a(result, bool | Tensor) or (function in _NUMBERS and not is_text):
            return watcher.judge(asker, result)
        if is_text or is_a(result, str):
            watcher.answers.lost_times.append(current_line())
        return result if is_text else (_Text if is_a(result, str) else _Reading)(result)
    return result


def _define(name: str, function: Callable[..., Any]) -> None:
    def of_text(*args: Any) -> Any:
        return _compute(function, *args) if _is_watched() else function(*map(_plain, args))

    setattr(_Reading, f"__{name}__", lambda *args: _compute(function, *args))
    setattr(_Text, f"__{name}__", of_text)


_NUMBERS = (int, float, operator.index, hash)  # Python takes no stand-in for their results
_BINARY_OP = dis.opmap["BINARY_OP"]  # which asks for one only in `"%d" % reading`
for _function in (*_NUMBERS, bool, abs, round, divmod, math.floor, math.ceil):
    _define(_function.__name__, _function)
for _name in ("neg", "getitem", "contains", "lt", "le", "gt", "ge", "eq", "ne"):
    _define(_name, getattr(operator, _name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name, _function := getattr(operator, _name))
    _define(f"r{_name}", functools.partial(lambda f, a, b: f(b, a), _function))


def _read(clock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (watcher := _watcher.get()) and _is_watched():
        return _compute(functools.partial(_ahead, watcher.answers.later, clock), *args, **kwargs)
    if watcher and _is_for_a_library():
        watcher.answers.lost_times.append(current_line())
        return _ahead(watcher.answers.later, clock, *args, **kwargs)
    return clock(*args, **kwargs)


def _ahead(seconds: float, clock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What the clock will show. One that is given a time only converts it."""
    name = clock.__name__
    if name in ("localtime", "gmtime", "ctime") and args in ((), (None,)):
        return clock(time.time() + seconds)
    if (name, len(args)) in (("asctime", 0), ("strftime", 1)):
        return clock(*args, time.localtime(time.time() + seconds))
    now = clock(*args, **kwargs)
    if name in ("now", "utcnow", "today"):
        return now + datetime.timedelta(seconds=seconds)
    if name == "mktime" or not isinstance(now, int | float):
        return now
    return now + (int(1e9 * seconds) if name.endswith("_ns") else seconds)


class _InPlaceOfBase(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _convert(cls.__bases__[0], *args, **kwargs)


def _convert(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """NumPy and pandas read the clock for the words "now" and "today"."""
    given = (*args, *kwargs.values())
    if any(is_a(x, _Reading | _Text) or (type(x) is str and x.lower() in _NOW) for x in given):
        return _compute(make, *args, **kwargs)
    return make(*args, **kwargs)


def _with_clocks(kind: type) -> type:
    clocks = (name for name in ("now", "utcnow", "today", "fromtimestamp") if hasattr(kind, name))
    methods = {name: staticmethod(functools.partial(_read, getattr(kind, name))) for name in clocks}
    return _InPlaceOfBase(kind.__name__, (kind,), methods)


_NOW = ("now", "today")
_CLOCK_WORDS = ("time", "monotonic", "perf_counter")
_CLOCKS = [x for name, x in vars(time).items() if any(word in name for word in _CLOCK_WORDS)]
_KINDS = (datetime.date, datetime.datetime, datetime.timedelta, numpy.datetime64)


def stand_ins() -> dict[int, Any]:
    """By the originals' ids, for code that has imported one."""
    return _stand_ins(sys.modules.get("pandas"))


@functools.cache
def _stand_ins(pandas: Any) -> dict[int, Any]:
    found: dict[int, Any] = {
        id(x): functools.partial(_read, x) for x in _CLOCKS if inspect.isbuiltin(x)
    }
    found |= {id(x): _with_clocks(x) for x in _KINDS}
    if hasattr(pandas, "to_datetime"):
        found[id(pandas.Timestamp)] = _with_clocks(pandas.Timestamp)
        found[id(pandas.to_datetime)] = functools.partial(_convert, pandas.to_datetime)
    return found
