"""The user's code may time itself while it is traced, but may not decide anything by the time."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from stepgraph._compat.patches import Patches

from .source import is_own

_on_decision = ContextVar[Callable[[], object] | None]("on_decision", default=None)


def watch(patches: Patches, on_decision: Callable[[], object]) -> None:
    """Calls `on_decision` when a time becomes a truth value or an integer."""
    patches.callback(_on_decision.reset, _on_decision.set(on_decision))
    for name, clock in _CLOCKS.items():
        patches.set(time, name, STAND_INS[id(clock)])


def _is_watched() -> bool:
    """Whether the caller's caller is the user's own code, in a trace."""
    return _on_decision.get() is not None and is_own(sys._getframe(2).f_code.co_filename)


def _read(clock: Callable[[], float]) -> float:
    return _Reading(clock()) if _is_watched() else clock()


class _Reading(float):
    """A time, or a number that was computed from one."""

    def _computed(self, method: str, *others: Any) -> Any:
        result = getattr(float, method)(self, *others)
        if isinstance(result, int) and _is_watched() and (on_decision := _on_decision.get()):
            on_decision()
        return _Reading(result) if type(result) is float else result


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_UNARY = ("neg", "abs", "round", "int", "floor", "ceil", "bool")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_UNARY, *_COMPARISONS):
    setattr(_Reading, f"__{_name}__", functools.partialmethod(_Reading._computed, f"__{_name}__"))

_CLOCKS = {
    name + unit: getattr(time, name + unit)
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for unit in ("", "_ns")
}
# By the originals' ids, for code that has imported a clock.
STAND_INS = {id(clock): functools.partial(_read, clock) for clock in _CLOCKS.values()}
