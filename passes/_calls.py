"""Turns a wrong call of a built-in pass into an error that shows the right one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from stepgraph.ir import StepgraphError, suggest

_Maker = TypeVar("_Maker", bound=Callable[..., Any])


class WrongCall(StepgraphError, TypeError):
    """It is Python's error for this too."""


def call_form(maker: Callable[..., Any]) -> str:
    """`GradientMerge(k_steps, *, avg=True)`"""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(maker).parameters.values()]
    return f"{maker.__name__}{inspect.Signature(bare)}"


def explaining_calls(maker: _Maker) -> _Maker:
    """Decorator, for a function or a class."""
    function: Any = maker.__init__ if isinstance(maker, type) else maker  # type: ignore[misc]

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        try:
            inspect.signature(function).bind(*args, **options)
        except TypeError as error:
            raise _wrong_call(maker, options, str(error)) from None
        return function(*args, **options)

    if not isinstance(maker, type):
        return checked  # type: ignore[return-value]
    maker.__init__ = checked  # type: ignore[misc]
    return maker


def _wrong_call(maker: Callable[..., Any], options: dict[str, Any], reason: str) -> WrongCall:
    name, known = maker.__name__, inspect.signature(maker).parameters
    fix = f"write {call_form(maker)}"
    if unknown := sorted(options.keys() - known.keys()):
        return WrongCall(f"{name} has no option {unknown[0]!r}.", suggest(unknown[0], known, fix))
    reason = "takes fewer options by position" if reason.startswith("too many") else reason
    return WrongCall(f"{name} cannot be made like this: {reason}.", fix)
