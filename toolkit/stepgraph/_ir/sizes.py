"""Sizes that depend on a program's dynamic dimensions, such as `batch*seq`.

A Size is a literal in the graph, like any int: `reshape(x, [batch, seq, 768])`. So graphs hold no
size arithmetic, and a pattern never has to look through it. The text is parsed, never evaluated
by Python, so it is safe to read from a file.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .errors import StepgraphError

Dims = Mapping[str, Any]  # dimension name -> int, or SymInt while tracing


@dataclass(frozen=True)
class Size:
    """An expression over named dimensions. Most are integers; conditions are booleans."""

    text: str

    def evaluate(self, dims: Dims) -> Any:
        try:
            return _compile(self.text)(dims)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise StepgraphError(
                f"The size {self.text[:80]} has no value here: {error}.",
                "feed sizes nearer to the example's, or export the program again",
            ) from None

    @property
    def names(self) -> frozenset[str]:
        """The dimensions that the expression reads."""
        found = ast.walk(ast.parse(self.text, mode="eval"))
        return frozenset(n.id for n in found if isinstance(n, ast.Name)) - _FUNCTIONS.keys()

    def __repr__(self) -> str:
        return self.text


Dim = int | Size


def evaluate(value: Any, dims: Dims) -> Any:
    """`value` itself, or what it comes to if it is a Size."""
    return value.evaluate(dims) if isinstance(value, Size) else value


def _power(base: Any, exponent: Any) -> Any:
    # A file must not be able to ask for an enormous number.
    if abs(exponent) > 16 or (isinstance(base, int) and base.bit_length() * exponent > 1024):
        cause = f"A size is too large, with the exponent {exponent}."
        raise StepgraphError(cause, "export the program again")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": lambda *values: functools.reduce(torch.sym_max, values),
    "min": lambda *values: functools.reduce(torch.sym_min, values),
    "abs": abs,
    "ceil": math.ceil,
    "floor": math.floor,
    "round": round,
    "int": torch.sym_int,
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
}
RESERVED_NAMES = frozenset(_FUNCTIONS)


@functools.lru_cache(maxsize=4096)
def _compile(text: str) -> Callable[[Dims], Any]:
    try:
        return _closure(ast.parse(text, mode="eval").body)
    except (SyntaxError, KeyError, ValueError, RecursionError, MemoryError):
        raise StepgraphError(
            f"{text[:80]!r} is not a size.",
            "use dimension names, numbers, arithmetic, comparisons, min and max",
        ) from None


def _closure(tree: ast.expr) -> Callable[[Dims], Any]:
    match tree:
        case ast.Constant(value=int() | float() as number):
            return lambda dims: number
        case ast.Name(id=name):
            return functools.partial(_dimension, name)
        case ast.UnaryOp(op, operand):
            return _call(_OPERATORS[type(op)], [operand])
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _call(_OPERATORS[type(op)], [left, right])
        case ast.BoolOp(op, values):
            join = _OPERATORS[type(op)]
            return _call(lambda *flags: functools.reduce(join, flags), values)
        case ast.Call(ast.Name(id=name), values, []):
            return _call(_FUNCTIONS[name], values)
    raise ValueError(tree)


def _dimension(name: str, dims: Dims) -> Any:
    if name not in dims:
        cause = f"A size depends on {name!r}, which is not a known dimension here."
        raise StepgraphError(cause, "use the dimensions of the program's feeds")
    return dims[name]


def _call(function: Callable[..., Any], operands: list[ast.expr]) -> Callable[[Dims], Any]:
    parts = [_closure(operand) for operand in operands]
    return lambda dims: function(*(part(dims) for part in parts))
