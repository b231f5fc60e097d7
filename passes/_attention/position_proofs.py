"""Proves that part of a tensor, made from sizes and constants, holds one value at every size.

Trying sizes proves nothing: a sliding window looks causal until the length passes it. So a `Region`
is a convex set of sizes and positions, and only values that are affine in it are followed. Such a
value is known by its corners, and an inequality that holds at all corners holds throughout.
"""

from __future__ import annotations

import bisect
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Context,
    Dim,
    Size,
    arguments,
    call_op,
    evaluate,
    literals,
    op_name,
    operand,
    tensor_type,
)

from .mask_values import COPIES, FILLS, is_elementwise

LARGEST = 2**22  # of a size. A mask of that length would take 16 TB
_EXACT = 2**24  # up to here, each of these dtypes holds every integer
_WIDE = (torch.int32, torch.int64, torch.float32, torch.float64)
_TERM = r"(\d+\*)?\w+"
_AFFINE = rf"-?{_TERM}( [+-] {_TERM})*"
_INEQUALITY = re.compile(f"{_AFFINE} [<>]=? {_AFFINE}")

# One number for the whole region, or a vector of float64 with a number for each corner.
Value = Tensor
Index = Sequence[Value]


class UnprovedError(Exception):
    """It may still be true."""


@dataclass(frozen=True)
class Facts:
    names: Sequence[str]  # the dynamic sizes
    conditions: Sequence[Size]  # on them
    example: Mapping[Node, Any]  # each node's value, at sizes that meet the conditions


class Region:
    """All positions of a shape, or those on or "below" the diagonal of its end, or "above" it."""

    def __init__(self, facts: Facts, shape: Sequence[Dim], side: str = "") -> None:
        self._facts, self._side = facts, side
        self._known: dict[Any, Value] = {}
        count = len(facts.names) + len(shape)
        switches = iter(torch.arange(2**count) >> torch.arange(count)[:, None] & 1)

        def between(low: Any, high: Any) -> Value:
            return low + (high - low) * next(switches).double()

        filled = [Size(f"{size} >= 1") for size in shape]
        filled += [Size(f"{shape[-1]} >= 2")] if side == "above" else []
        conditions = [*facts.conditions, *filled]
        self._dims = {name: between(*_bounds(name, conditions)) for name in facts.names}
        lasts = [self._number(size) - 1 for size in shape]
        self._index = [between(0, last) for last in (lasts[:-2] if side else lasts)]
        if side == "below":
            self._index += [row := between(0, lasts[-2]), between(0, row)]
        elif side == "above":
            column = between(1, lasts[-1])
            self._index += [between(0, column - 1), column]

    def value_of(self, node: Node) -> Tensor:
        """The one value that `node`, broadcast to the shape, has here. Or UnprovedError."""
        return _constant(self._broadcast(node, self._index))

    def _number(self, literal: Any) -> Value:
        _require(not isinstance(literal, Size) or re.fullmatch(_AFFINE, literal.text))
        return torch.as_tensor(evaluate(literal, self._dims), dtype=torch.float64)

    def _broadcast(self, node: Node, index: Index) -> Value:
        shape = tensor_type(node).shape
        ends = zip(shape, index[len(index) - len(shape) :], strict=True)
        return self._element(node, [self._number(0) if size == 1 else at for size, at in ends])

    def _element(self, node: Node, index: Index) -> Value:
        key = node, repr([at.tolist() for at in index])
        if key not in self._known:
            _require(isinstance(self._facts.example[node], Tensor))
            value, dtype = self._derive(node, list(index)), tensor_type(node).dtype
            self._known[key] = value.flatten()[0].to(dtype) if _is_uniform(value) else value
        return self._known[key]

    def _derive(self, node: Node, index: list[Value]) -> Value:
        if node.op == "placeholder":
            return self._stored(self._facts.example[node], index)
        name, given = op_name(node.target), arguments(node)
        if is_elementwise(node):
            return self._elementwise(node, index)
        if FILLS.fullmatch(name):
            _require(not isinstance(given.get("fill_value", given.get("s")), Size))
            return _constant(self._facts.example[node])
        if name == "arange":
            start, step = self._number(given.get("start", 0)), self._number(given.get("step", 1))
            return _exact(node, _exact(node, start) + _exact(node, _constant(step)) * index[0])
        _require(bool(node.args) and isinstance(node.args[0], Node))
        x = operand(node)
        if name == "cumsum" and index:
            each = Region(self._facts, tensor_type(x).shape).value_of(x)
            return _exact(node, _exact(node, each) * (index[given["dim"]] + 1))
        if name == "diff":
            return self._difference(node, index)
        if name in ("tril", "triu"):
            offset = index[-1] - index[-2] - self._number(given["diagonal"])
            kept = _constant(offset <= 0 if name == "tril" else offset >= 0)
            return self._element(x, index) if kept else self._number(0)
        if name == "expand":
            return self._broadcast(x, index)
        return self._element(x, self._source_index(node, index))

    def _stored(self, table: Tensor, index: Index) -> Value:
        ends = zip(index[-2:], self._index[-2:], strict=False)
        if self._side and len(index) >= 2 and all(torch.equal(*pair) for pair in ends):
            below = torch.ones(table.shape[-2:], dtype=torch.bool).tril()
            table = table[..., below if self._side == "below" else ~below]
        return _constant(table)

    def _source_index(self, node: Node, index: list[Value]) -> Index:
        """Where in its first operand an op that only moves elements finds this one."""
        given, shape = arguments(node), tensor_type(operand(node)).shape
        match op_name(node.target):
            case "reshape" | "view" | "unsqueeze" | "squeeze":
                own = zip(tensor_type(node).shape, index, strict=True)
                kept = [(size, at) for size, at in own if size != 1]
                _require([size for size, _ in kept] == [size for size in shape if size != 1])
                return [self._number(0) if size == 1 else kept.pop(0)[1] for size in shape]
            case "t":
                return index[::-1]
            case "transpose" if index:
                a, b = given["dim0"], given["dim1"]
                index[a], index[b] = index[b], index[a]
            case "slice":
                start, step = self._number(given["start"] or 0), self._number(given["step"])
                index[given["dim"]] = _from_start(start) + _constant(step) * index[given["dim"]]
            case "select":
                index.insert(given["dim"] % len(shape), _from_start(self._number(given["index"])))
            case "index":
                picks = given["indices"]
                _require(len(picks) == len(shape) and all(picks))
                _require(all(tensor_type(pick).dtype in _WIDE for pick in picks))
                return [_from_start(self._broadcast(pick, index).double()) for pick in picks]
            case _:
                raise UnprovedError
        return index

    def _difference(self, node: Node, index: Index) -> Value:
        """`diff` after one prepended element, by which models look for packed sequences."""
        x, count, dim, first, last = arguments(node).values()
        _require(count == 1 and first and not last and tensor_type(first).shape[dim] == 1)

        def at(source: Node, position: Value) -> Value:
            moved = list(index)
            moved[dim] = position
            return _exact(source, self._element(source, moved))

        start = _constant(at(x, self._number(0)) - at(first, self._number(0)))
        _require(start == _constant(at(x, index[dim]) - at(x, index[dim] - 1)))
        return _exact(node, start)

    def _elementwise(self, node: Node, index: Index) -> Value:
        inputs = {n: self._broadcast(n, index) for n in node.all_input_nodes}
        has_size = any(isinstance(literal, Size) for literal in literals(node))
        if not (has_size or any(value.dim() for value in inputs.values())):
            # The op itself rounds and promotes; for that, a scalar must stay one.
            args, kwargs = map_arg(
                (node.args, node.kwargs),
                lambda n: inputs[n][None] if tensor_type(n).shape else inputs[n],
            )
            return _constant(call_op(node.target, args, kwargs, Context(torch.device("cpu"))))
        return self._arithmetic(node, inputs)

    def _arithmetic(self, node: Node, inputs: Mapping[Node, Value]) -> Value:
        """An elementwise op on values that vary, if its result is affine too."""

        def argument(position: int) -> Value:
            x = node.args[position] if position < len(node.args) else None
            if isinstance(x, Node):
                return _exact(x, inputs[x])
            _require(isinstance(x, Size | int | float))
            return _integers(self._number(x))

        name, a = op_name(node.target), argument(0)
        if name in (*COPIES, "neg"):
            return _exact(node, -a if name == "neg" else a)
        b, alpha = argument(1), _integers(_constant(self._number(arguments(node).get("alpha", 1))))
        match name:
            case "lt" | "le" | "gt" | "ge":
                return _constant(getattr(operator, name)(a, b))
            case "eq" | "ne":  # unequal at all corners is not enough: they may cross
                return _constant(getattr(operator, name)(_constant((a - b).sign()), 0))
            case "add" | "sub":
                return _exact(node, getattr(operator, name)(a, _integers(alpha * b)))
            case "rsub":
                return _exact(node, b - _integers(alpha * a))
            case "mul" if _is_uniform(a) or _is_uniform(b):
                return _exact(node, a * b)
        raise UnprovedError


def _bounds(name: str, conditions: Iterable[Size]) -> tuple[int, int]:
    """From the affine inequalities on this size alone. Leaving others out only widens a region."""
    sizes = range(1, LARGEST + 1)
    for condition in conditions:
        if condition.names == {name} and _INEQUALITY.fullmatch(condition.text):
            _require(sizes := _meeting(condition, name, sizes))
    return sizes[0], sizes[-1]


def _meeting(inequality: Size, name: str, sizes: range) -> range:
    at_first = inequality.evaluate({name: sizes[0]})
    turn = bisect.bisect(sizes, False, key=lambda n: inequality.evaluate({name: n}) != at_first)
    return sizes[:turn] if at_first else sizes[turn:]


def _require(holds: object) -> None:
    if not holds:
        raise UnprovedError


def _is_uniform(value: Tensor) -> bool:
    return value.numel() > 0 and bool((value == value.flatten()[0]).all())


def _constant(value: Tensor) -> Value:
    _require(_is_uniform(value))
    return value.flatten()[0]


def _from_start(position: Value) -> Value:
    _require((position >= 0).all())
    return position


def _integers(value: Value) -> Value:
    value = value.double()
    _require(((value == value.round()) & (value.abs() <= _EXACT)).all())
    return value


def _exact(node: Node, value: Value) -> Value:
    """The value, if the node's dtype neither rounds nor wraps it."""
    _require(tensor_type(node).dtype in _WIDE)
    return _integers(value)
