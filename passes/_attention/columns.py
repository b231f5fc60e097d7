"""Follows the columns of a head from its projection to attention, by running the ops on formulas.

Models spell the rotary embedding in a dozen ways: halves or neighbours, slices or stacks or complex
numbers, all columns or some. Whatever the spelling, each column comes out as a sum of the
projection's columns times angles, and `rotations.py` reads the rotation from those sums.
"""

from __future__ import annotations

import math
import typing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Size,
    TensorType,
    arguments,
    is_item,
    is_precision_cast,
    item_index,
    literals,
    op_name,
    operand,
    tensor_type,
    value_type,
)
from stepgraph.ops import add_norm
from stepgraph.passes._fusion.dense_layers import Dense, part_widths, permutation
from stepgraph.passes._fusion.elementwise import constant_factor

aten = torch.ops.aten
BATCH, POSITIONS, HEADS = range(3)
_LEADING = 3
_RESHAPES = ("reshape", "flatten", "unflatten", "unsqueeze", "squeeze")
_MOVES = ("slice", "narrow", "select", "cat", "stack", "flip", "roll")
_SPLITS = ("split", "split_with_sizes", "chunk", "unbind")


@dataclass(frozen=True)
class Table:
    """An operand that all heads share, and that has `count` numbers for each position."""

    node: Node
    shape: tuple[Any, ...]  # padded in front, to the heads' rank
    axes: tuple[int, ...]  # as in Heads

    @property
    def count(self) -> int:
        return math.prod(self.shape[_LEADING:])


class Term(NamedTuple):
    column: int
    table: Table | None = None
    entry: int = 0  # among the table's numbers


Formula = dict[Term, float]  # a sum, by each term's factor


@dataclass(frozen=True)
class Heads:
    """What a node holds of the query, the key or the value of a projection."""

    layer: Dense
    part: int
    # Which of BATCH, POSITIONS and HEADS each leading dimension is; empty before the cut.
    axes: tuple[int, ...] = ()
    # The formulas, shaped as the other dimensions. A complex number is a last dimension of 2.
    columns: Any = None
    factor: float = 1
    norm: Node | None = None  # the add_norm that the terms' columns have been through

    @property
    def is_plain(self) -> bool:
        return not self.axes or self.columns.tolist() == _plain(self.columns.size).tolist()


def _plain(width: int) -> Any:
    return np.array([{Term(column): 1.0} for column in range(width)])


def _sum(first: Formula, second: Formula, factor: float = 1) -> Formula:
    return {term: first.get(term, 0) + factor * second.get(term, 0) for term in first | second}


def _times(formula: Formula, table: Table, index: int) -> Formula:
    return {Term(term.column, table, index): factor for term, factor in formula.items()}


_sums: Any = np.frompyfunc(_sum, 3, 1)
_products: Any = np.frompyfunc(_times, 3, 1)


class Tracer:
    """`heads(node)` is None unless every op on the way is understood."""

    def __init__(self) -> None:
        self.known: dict[Node, Heads | None] = {}
        self.passed: set[Node] = set()  # with the calls that have several results

    def heads(self, node: Any) -> Heads | None:
        if not (isinstance(node, Node) and isinstance(value_type(node), TensorType)):
            return None
        if node not in self.known:
            self.known[node] = found = None if node.op == "placeholder" else self._traced(node)
            if found:
                self.passed |= {node, *([operand(node)] if is_item(node) else [])}
        return self.known[node]

    def _traced(self, node: Node) -> Heads | None:
        call = operand(node) if is_item(node) else node
        name = op_name(call.target)
        if call is not node and (layer := Dense.split_by(call)):
            is_flat = len(tensor_type(node).shape) == 3 and len(part_widths(call)) == 3
            return Heads(layer, item_index(node)) if is_flat else None
        if name in ("select", "unbind") and (third := self._third(node, call)):
            return third
        if call.target is add_norm:
            return self._normalized(node, call)
        if is_precision_cast(node) or name in ("clone", "contiguous"):
            return self.heads(node.args[0])
        if step := constant_factor(node):
            x = self.heads(step[0])
            return x and replace(x, factor=x.factor * step[1])
        if name in (*_MOVES, *_SPLITS):
            return self._moved(node, call)
        if name in ("add", "sub", "mul"):
            return self._added(node) if name != "mul" else self._multiplied(node)
        unary = (*_RESHAPES, "transpose", "permute", "neg", "view_as_complex", "view_as_real")
        if not (name in unary and (x := self.heads(node.args[0]))):
            return None
        if name in _RESHAPES:
            return _reshaped(x, node)
        if not x.axes:
            return None
        if order := permutation(node):
            fits = order[_LEADING:] == list(range(_LEADING, len(order)))
            return replace(x, axes=tuple(x.axes[d] for d in order[:_LEADING])) if fits else None
        return replace(x, columns=_sums({}, x.columns, -1)) if name == "neg" else x

    def _third(self, node: Node, call: Node) -> Heads | None:
        """Of a layer that is reshaped to `[batch, positions, 3, heads, width]`, as in timm."""
        stacked = operand(call)
        cut = operand(stacked) if permutation(stacked) else stacked
        if cut.target is not aten.reshape.default or len(shape := tensor_type(cut).shape) != 5:
            return None
        order = permutation(stacked) or list(range(5))
        layer, picked = Dense.feeding(operand(cut)), order.pop(arguments(call)["dim"])
        part = item_index(node) if call is not node else arguments(call)["index"]
        if not (layer and picked == 2 and shape[2] == 3 and order[-1] == 4 and part in range(3)):
            return None
        width, columns = shape[4], tensor_type(layer.node).shape[-1]
        if not (
            isinstance(shape[3], int) and isinstance(width, int) and columns == 3 * shape[3] * width
        ):
            return None
        self.passed |= {stacked, cut}
        return Heads(layer, part, tuple(min(dim, HEADS) for dim in order[:3]), _plain(width))

    def _normalized(self, node: Node, call: Node) -> Heads | None:
        given = arguments(call)
        x = None if given["x"] or item_index(node) == 0 else self.heads(given["residual"])
        is_first = x and x.is_plain and x.factor == 1 and not x.norm
        return replace(x, norm=call) if x and is_first else None

    def _alike(self, nodes: list[Any]) -> list[Heads] | None:
        """Their formulas, if they differ in nothing else."""
        parts = [x for x in map(self.heads, nodes) if x and x.axes]
        kinds = {(x.layer, x.part, x.axes, x.factor, x.norm) for x in parts}
        return parts if len(parts) == len(nodes) and len(kinds) == 1 else None

    def _moved(self, node: Node, call: Node) -> Heads | None:
        """The op itself shows where each formula goes, when it is given their numbers."""
        given, inputs = arguments(call), call.all_input_nodes
        if any(isinstance(value, Size) for value in literals(call)):
            return None
        if not (parts := self._alike(inputs)) or tensor_type(node).dtype.is_complex:
            return None
        rank = _LEADING + parts[0].columns.ndim + (op_name(call.target) == "stack")
        dims = given.get("dims", [given.get("dim")])
        if not dims or any(dim % rank < _LEADING for dim in dims):
            return None
        numbers, start = {}, 0
        for source, x in zip(inputs, parts, strict=True):
            numbers[source] = start + torch.arange(x.columns.size).reshape(
                1, 1, 1, *x.columns.shape
            )
            start += x.columns.size
        args, kwargs = map_arg((call.args, call.kwargs), numbers.__getitem__)
        moved = typing.cast(Any, call.target)(*args, **kwargs)
        moved = moved if call is node else moved[item_index(node)]
        formulas = np.concatenate([x.columns.ravel() for x in parts])
        return (
            replace(parts[0], columns=formulas[moved.numpy()[0, 0, 0]]) if moved.dim() > 3 else None
        )

    def _added(self, node: Node) -> Heads | None:
        parts = self._alike(list(node.args[:2]))
        if not parts or parts[0].columns.shape != parts[1].columns.shape:
            return None
        factor = arguments(node)["alpha"] * (1 if op_name(node.target) == "add" else -1)
        return replace(parts[0], columns=_sums(parts[0].columns, parts[1].columns, factor))

    def _multiplied(self, node: Node) -> Heads | None:
        first, second = map(self.heads, node.args)
        x, other = (first, node.args[1]) if first else (second, node.args[0])
        if not (x and x.axes and isinstance(other, Node)) or (first and second):
            return None
        whole, given = tensor_type(node), tensor_type(other)
        is_complex = whole.dtype.is_complex
        shape = (1,) * (len(whole.shape) - len(given.shape)) + given.shape + (2,) * is_complex
        if whole.shape != tensor_type(operand(node, 0 if first else 1)).shape:
            return None
        if not (given.dtype.is_complex if is_complex else given.dtype.is_floating_point):
            return None
        heads, positions = (x.axes.index(axis) for axis in (HEADS, POSITIONS))
        if shape[heads] != 1 or shape[positions] != whole.shape[positions]:
            return None
        if x.columns.ndim != len(shape) - _LEADING or any(
            t.table for f in x.columns.flat for t in f
        ):
            return None
        table = Table(other, shape, x.axes)
        indices = np.arange(table.count).reshape(table.shape[_LEADING:])
        if not is_complex:
            return replace(x, columns=_products(x.columns, table, indices))
        straight, crossed = (_products(x.columns, table, i) for i in (indices, indices[..., ::-1]))
        real = _sums(straight[..., 0], straight[..., 1], -1)
        return replace(x, columns=np.stack([real, _sums(crossed[..., 0], crossed[..., 1], 1)], -1))


def _reshaped(x: Heads, node: Node) -> Heads | None:
    before, after = tensor_type(operand(node)).shape, tensor_type(node).shape
    kept = _LEADING if x.axes else 2
    if before[:kept] != after[:kept] or tensor_type(node).dtype.is_complex:
        return None
    if not (len(after) > _LEADING and all(isinstance(size, int) for size in after[kept:])):
        return None
    if x.axes:
        return replace(x, columns=x.columns.reshape(after[_LEADING:]))
    is_cut = len(after) == 4 and isinstance(after[3], int)
    return replace(x, axes=(BATCH, POSITIONS, HEADS), columns=_plain(after[3])) if is_cut else None  # type: ignore[arg-type]
