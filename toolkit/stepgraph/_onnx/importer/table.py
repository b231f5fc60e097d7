"""The table of operator rules.

A rule takes the Builder, the node's inputs by position (None for one left out), and its attributes
by keyword, with the defaults of the file's opset filled in. It returns a Value or several, and
raises NotImplementedError for a form that it does not cover. If it returns NotImplemented, or if
there is no rule, the function by which the ONNX standard defines the operator is inlined.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .values import Value

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
_R = TypeVar("_R", bound=Rule)


def rule(*operators: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def setting(given: Value | None, attribute: Any = None) -> Any:
    """A list that older opsets give as an attribute, and newer ones as an input."""
    return attribute if given is None else given.numbers()
