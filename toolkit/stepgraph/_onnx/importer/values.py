"""The values that the operator rules work on, and the builder that turns their ops into nodes.

A value is *known* if it depends on no feed's data and on no weight. Ops on known values are done
at once, and so the sizes that ONNX computes with tensors become literals.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._compat.overloads import is_torch_op, result_count
from stepgraph._ir.builtin import cast
from stepgraph._ir.nodes import Info, tensor_type, value_type
from stepgraph._ir.op import op_name
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.symbolic import SYMBOLIC, FakeWorld
from stepgraph._onnx.types import raw_bytes
from stepgraph._rewrite.draft import Draft

from . import shapes

aten = torch.ops.aten
_LARGEST_FOLD = 1 << 16  # elements: larger constants are left for the program to compute
_RANDOM = ("rand", "randn", "dropout")


@dataclass(eq=False)
class Value:
    g: Builder
    dtype: torch.dtype
    shape: tuple[Any, ...]  # ints and torch's symbolic ints
    node: Node | None = None
    known: Tensor | shapes.Sizes | None = None
    initial: Tensor | None = None  # a weight's value in the file

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"a tensor of rank {self.rank} has no axis {axis}")
        return axis % self.rank

    def numbers(self) -> list[Any]:
        """The elements, for an operator that needs them to know the shape of its result."""
        known = self.initial if self.known is None else self.known
        if known is None:
            raise NotImplementedError(
                "a shape, an axis or a setting of it depends on data, and a program's are static"
            )
        return list(known.reshape(-1).tolist())

    def number(self) -> Any:
        (only,) = self.numbers()
        return only

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.g(cast, self, dtype)

    def reshape(self, *shape: Any) -> Value:
        return self.g(aten.reshape.default, self, list(shape))

    def permute(self, *order: int) -> Value:
        same = list(order) == list(range(self.rank))
        return self if same else self.g(aten.permute.default, self, list(order))

    def narrow(self, axis: int, start: Any, stop: Any, step: int = 1) -> Value:
        return self.g(aten.slice.Tensor, self, axis, start, stop, step)

    def along(self, axis: int, rank: int) -> Value:
        """A vector, shaped to broadcast along one axis of a tensor of that rank."""
        return self.reshape(-1, *[1] * (rank - axis - 1))

    def __add__(self, other: Any) -> Value:
        return self.g(aten.add.Tensor, *self._commuted(other))

    def __mul__(self, other: Any) -> Value:
        return self.g(aten.mul.Tensor, *self._commuted(other))

    def __sub__(self, other: Any) -> Value:
        if isinstance(other, Value) and other.known is None and literal(self) is not self:
            return self.g(aten.rsub.Scalar, other, literal(self))
        return self.g(aten.sub.Tensor, self, literal(other))

    def __truediv__(self, other: Any) -> Value:
        return self.g(aten.div.Tensor, self, literal(other))

    def __neg__(self) -> Value:
        return self.g(aten.neg.default, self)

    def _commuted(self, other: Any) -> tuple[Value, Any]:
        if isinstance(other, Value) and other.known is None:
            return (other, literal(self)) if literal(self) is not self else (self, other)
        return self, literal(other)


def literal(value: Any) -> Any:
    """A known scalar as a Python number, as PyTorch models have it; anything else as it is."""
    scalar = isinstance(value, Value) and isinstance(value.known, Tensor) and not value.rank
    return value.number() if scalar else value


class Builder:
    """`g(op, *args)` gives the Value of an ATen op, by computing it or by emitting a node."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self._dims = draft, draft.body.dims
        self._world = FakeWorld(self._dims, symbols=self._dims)
        self._constants: dict[Any, Node] = {}
        self._answers: dict[Size, None] = {}
        self.index_limits: dict[Node, int] = {}  # the rows of the table that a feed indexes
        # Of the ONNX node that is being imported:
        self.info = Info()
        self.opset = 0
        self.outputs: Sequence[str] = ()

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        map_aggregate(args, leaves.append)
        values = [leaf for leaf in leaves if isinstance(leaf, Value)]
        if all(value.known is not None for value in values) and op_name(op) not in _RANDOM:
            constant = all(isinstance(value.known, Tensor) for value in values)
            if constant and not any(isinstance(leaf, SYMBOLIC) for leaf in leaves):
                folded = self._computed(op, args, kwargs)
            else:
                folded = self._computed_on_sizes(op, args, kwargs, values) if values else None
            if folded is not None:
                return folded
        if torch.Tag.pointwise in getattr(op, "tags", ()):
            self.broadcast(*(value.shape for value in values))
        return self._emit(op, args, kwargs)

    def wants(self, position: int) -> bool:
        """Whether the node asks for this optional output."""
        return any(self.outputs[position : position + 1])

    def holds(self, condition: Any) -> bool:
        """The answer for the example's sizes. If others could differ, the program refuses them."""
        frozen = self._world.freeze(condition)
        if not isinstance(frozen, Size):
            return bool(frozen)
        answer = bool(frozen.evaluate(self._dims))
        self._answers[frozen if answer else self._world.freeze(torch.sym_not(condition))] = None
        return answer

    def conditions(self) -> tuple[Size, ...]:
        """What `holds` has answered, and what torch assumed where a rule compared sizes."""
        usual = {Size(f"{name} >= 2") for name in self._dims}
        assumed = dict.fromkeys(found for found in self._world.assumptions() if found not in usual)
        return tuple(self._answers | assumed)

    def same(self, a: Any, b: Any) -> bool:
        """Whether two sizes are equal, whatever the feeds."""
        return self._world.freeze(a - b) == 0

    def fixed(self, size: Any) -> int:
        """A size as an int. If it is dynamic, the program takes only the example's."""
        example = int(evaluate(self._world.freeze(size), self._dims))
        self.holds(size == example)
        return example

    def broadcast(self, *given: Sequence[Any]) -> list[Any]:
        """The shape that these broadcast to. Dynamic sizes that meet must be equal."""
        result = []
        for axis in range(-max(map(len, given), default=0), 0):
            sizes = [shape[axis] for shape in given if len(shape) >= -axis]
            first, *rest = [n for n in sizes if not (isinstance(n, int) and n == 1)] or [1]
            for other in rest:
                if not self.holds(first == other) and not self.holds(other == 1):
                    if not self.holds(first == 1):
                        spelled = " and ".join(str(list(self._world.freeze(s))) for s in given)
                        raise ValueError(f"the shapes {spelled} do not broadcast")
                    first = other
            result.append(first)
        return result

    def constant(self, tensor: Tensor) -> Value:
        return Value(self, tensor.dtype, tuple(tensor.shape), known=tensor)

    def sizes(self, items: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Value:
        """A known value whose elements may be dynamic sizes."""
        frozen = [self._world.freeze(item) for item in items]
        if not any(isinstance(item, Size) for item in frozen):
            return self.constant(torch.tensor(frozen, dtype=dtype).reshape(tuple(shape)))
        items = [evaluate(item, self._world.dims) for item in frozen]
        return Value(self, dtype, tuple(shape), known=shapes.array_of(items, shape))

    def full(self, shape: Sequence[Any], fill: Any, dtype: torch.dtype) -> Value:
        return self(aten.full.default, list(shape), fill, dtype=dtype)

    def arange(self, count: Any, dtype: torch.dtype = torch.int64) -> Value:
        return self(aten.arange.default, count, dtype=dtype)

    def value_of(self, node: Node) -> Value:
        found = tensor_type(node)
        return Value(self, found.dtype, found.shape_at(self._world.dims), node)

    def node_of(self, value: Value) -> Node:
        if value.node is None and isinstance(value.known, Tensor):
            key = (value.dtype, value.shape, raw_bytes(value.known))
            if key not in self._constants:
                self._constants[key] = self.draft.constant(value.known.contiguous())
            value.node = self._constants[key]
        elif value.node is None:
            like = {"dtype": value.dtype}
            parts = [self._emit(aten.full.default, ([1], n), like) for n in value.numbers()]
            joined = parts[0] if len(parts) == 1 else self(aten.cat.default, parts)
            value.node = self.node_of(joined.reshape(*value.shape))
        return value.node

    def _emit(self, op: Any, args: Any, kwargs: Any) -> Any:
        def lowered(leaf: Any) -> Any:
            return self.node_of(leaf) if isinstance(leaf, Value) else self._world.freeze(leaf)

        args = map_aggregate(args, lowered)
        with self.draft.emitting(self.info):
            if is_torch_op(op) and result_count(op) > 1:
                return [self.value_of(node) for node in self.draft.emit_many(op, *args, **kwargs)]
            node = self.draft.emit(op, *args, **kwargs)
        assert not isinstance(value_type(node), tuple)
        return self.value_of(node)

    def _computed(self, op: Any, args: Any, kwargs: Any) -> Any:
        def on(device: str) -> Any:
            given = map_aggregate(args, lambda a: a.known.to(device) if isinstance(a, Value) else a)
            creates = op_name(op) in ("full", "arange")
            result = op(*given, **kwargs, **({"device": device} if creates else {}))
            return result if isinstance(result, tuple) else (result,)

        if any(result.numel() > _LARGEST_FOLD for result in on("meta")):
            return None
        results = [self.constant(result) for result in on("cpu")]
        return results if len(results) > 1 else results[0]

    def _computed_on_sizes(self, op: Any, args: Any, kwargs: Any, values: list[Value]) -> Any:
        if sum(math.prod(value.shape) for value in values) > 64:
            return None
        given = map_aggregate(args, lambda a: a.known if isinstance(a, Value) else a)
        result = shapes.fold(op, given, kwargs, self.holds)
        if result is None:
            return None
        items = list(result.flat)
        if any(isinstance(item, torch.SymBool) for item in items):
            return self.sizes([self.holds(item) for item in items], result.shape, torch.bool)
        dtype = args[1] if op is cast else values[-1 if op_name(op) == "where" else 0].dtype
        return self.sizes(items, result.shape, dtype)
