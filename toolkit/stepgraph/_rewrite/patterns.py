"""Finds expressions in a graph. Patterns are written as the arithmetic that they stand for."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from stepgraph._compat.overloads import OpOverloadPacket
from stepgraph._ir.builtin import cast
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import is_precision_cast, operand
from stepgraph._ir.op import arguments, familiar_name, is_foreign, is_known_name, is_op, op_name

Match = dict[str, Any]

_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


def uncast(value: Any) -> Any:
    """The value before any casts that only choose its precision."""
    while isinstance(value, Node) and is_precision_cast(value):
        value = operand(value)
    return value


class Pattern:
    """Matches a call of an op whose arguments match in turn.

    Arguments that are left out match anything, and numbers match to fp32 precision. Patterns
    combine with `+`, `-`, `*`, `/` and `**`, where sums and products match either way round, and
    `x**2` matches `square` too. `a | b` matches either. Casts among fp32, fp16 and bf16 are looked
    through, so one pattern serves before and after Amp.

    Args:
        op: The op, or its name in a program's text.
        *args: Patterns or literals for its arguments.
        **keywords: The same, by name.

    Example:
        >>> x = sg.Pattern.any("x")
        >>> silu = x * sg.Pattern("sigmoid", x)
        >>> activation = silu | sg.Pattern("gelu", x)
    """

    def __init__(self, op: Any, /, *args: Any, **keywords: Any) -> None:
        self._given_op, self._args, self._keywords = op, args, keywords

    @functools.cached_property
    def op(self) -> str:
        """The op's name. It is checked at first use, when our ops have been imported."""
        op = self._given_op
        if isinstance(op, str) and op.count(".") == 1:
            library, _, short = op.partition(".")
            op = getattr(getattr(torch.ops, library, None), short, op)
        if isinstance(op, OpOverloadPacket):
            op = getattr(op, op.overloads()[0])
        name = op if isinstance(op, str) else op_name(op)
        if not (is_known_name(name) or is_foreign(op)):
            raise StepgraphError(
                f"{name!r} is not the name of an op, so the pattern could never match.",
                "use a name from the program's text, or 'library.name' for a custom op",
            )
        return familiar_name(name)

    @staticmethod
    def any(name: str) -> Pattern:
        """Matches any node or literal, the same one wherever it appears, and calls it `name`."""
        return _Named(name, None)

    def named(self, name: str) -> Pattern:
        """This pattern, with the node that it matches called `name`."""
        return _Named(name, self)

    def match(self, node: Node) -> Match | None:
        """The named parts, if `node` itself computes this pattern."""
        return None if node.target is cast else next(self._matches(node, {}), None)

    def find(self, graph: Graph) -> list[tuple[Node, Match]]:
        """Every node that computes this pattern, in order, with the named parts."""
        found = ((node, self.match(node)) for node in graph.nodes)
        return [(node, parts) for node, parts in found if parts is not None]

    def _matches(self, value: Any, known: Match) -> Iterator[Match]:
        node = uncast(value)
        if not (isinstance(node, Node) and is_op(node.target) and op_name(node.target) == self.op):
            return
        positions = {str(position): value for position, value in enumerate(node.args)}
        given: dict[str, Any] = arguments(node) if self.op != "getitem" else positions
        keywords = {"alpha": 1, "rounding_mode": None} | self._keywords
        named = [name for name in keywords if name in given]
        if len(given) < len(self._args) or not self._keywords.keys() <= given.keys():
            return
        patterns = [*self._args, *(keywords[name] for name in named)]
        values = [*list(given.values())[: len(self._args)], *(given[name] for name in named)]
        yield from _all_match(patterns, values, known)
        if self.op in _COMMUTATIVE and len(self._args) == 2 and given.get("alpha", 1) == 1:
            yield from _all_match(patterns, [values[1], values[0], *values[2:]], known)

    def __add__(self, other: Any) -> Pattern:
        return Pattern("add", self, other)

    def __mul__(self, other: Any) -> Pattern:
        return Pattern("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Pattern:
        return Pattern("sub", self, other)

    def __rsub__(self, other: Any) -> Pattern:
        return Pattern("rsub", self, other) | Pattern("sub", other, self)

    def __neg__(self) -> Pattern:
        return Pattern("neg", self)

    def __rtruediv__(self, other: Any) -> Pattern:
        return Pattern("reciprocal", self) * other | Pattern("div", other, self)

    def __truediv__(self, other: Any) -> Pattern:
        return Pattern("div", self, other)

    def __pow__(self, other: Any) -> Pattern:
        power = Pattern("pow", self, other)
        return power | Pattern("square", self) if other == 2 else power

    def result(self, index: int) -> Pattern:
        """One of the results of an op that has several, such as dropout or batch norm."""
        return Pattern("getitem", self, index)

    def __or__(self, other: Pattern) -> Pattern:
        """Either pattern; the first that matches is taken."""
        return _Either(self, other)


class _Named(Pattern):
    def __init__(self, name: str, inner: Pattern | None) -> None:
        self._name, self._inner = name, inner

    def _matches(self, value: Any, known: Match) -> Iterator[Match]:
        value = uncast(value)
        if known.get(self._name, value) == value:
            known = {**known, self._name: value}
            yield from self._inner._matches(value, known) if self._inner else [known]


class _Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self._choices = choices

    def _matches(self, value: Any, known: Match) -> Iterator[Match]:
        for choice in self._choices:
            yield from choice._matches(value, known)


def _all_match(patterns: Sequence[Any], values: Sequence[Any], known: Match) -> Iterator[Match]:
    if not patterns:
        yield known
        return
    for partial in _one_matches(patterns[0], values[0], known):
        yield from _all_match(patterns[1:], values[1:], partial)


def _one_matches(pattern: Any, value: Any, known: Match) -> Iterator[Match]:
    if isinstance(pattern, Pattern):
        yield from pattern._matches(value, known)
    elif isinstance(pattern, list | tuple):
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            yield from _all_match(pattern, value, known)
    elif isinstance(pattern, int | float) and isinstance(value, int | float):
        if math.isclose(pattern, value, rel_tol=1e-7):
            yield known
    elif pattern == value:
        yield known
