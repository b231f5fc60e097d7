"""Between strided types and the fake tensors that ops run on."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._compat.fakes import expression_of, fake_dispatch
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import resolve
from stepgraph._ir.nodes import is_item, item_index, operand, value_type
from stepgraph._ir.op import Op
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.symbolic import SYMBOLIC, FakeWorld
from stepgraph._ir.types import TensorType

from .values import StridedType, signature, stretch


class Fakes:
    """For one device, and for the sizes `dims`, of which the `symbols` may take other values."""

    def __init__(
        self, device: torch.device, dims: Mapping[str, int], symbols: Collection[str]
    ) -> None:
        self.device, self.world = device, FakeWorld(dims, symbols)
        self.symbols = {
            n: size for n, size in self.world.dims.items() if isinstance(size, SYMBOLIC)
        }
        self.limits: list[Size] = []  # what passes take for granted about the symbols
        self._literals: dict[Any, Any] = {}
        self._inferred: dict[Hashable, Any] = {}

    def assumptions(self) -> list[Size]:
        """What all that has been traced or compiled so far takes for granted about the sizes."""
        fixed = ((n, size) for n, size in self.world.dims.items() if n not in self.symbols)
        equal = [Size(f"{name} == {size}") for name, size in fixed]
        return equal + self.limits + self.world.assumptions()

    def tensor(self, type: StridedType) -> Tensor:
        shape, strides = ([self.size(n) for n in sizes] for sizes in (type.shape, type.strides))
        with self.world.mode:
            if type.offset == 0:
                return torch.empty_strided(shape, strides, dtype=type.dtype, device=type.device)
            offset = self.size(type.offset)
            end = offset + 1 + sum(n * stride for n, stride in zip(shape, strides, strict=True))
            memory = torch.empty(end, dtype=type.dtype, device=type.device)
            return memory.as_strided(shape, strides, offset)

    def size(self, literal: Any) -> Any:
        return evaluate(literal, self.world.dims)

    def type_of(self, value: Any) -> Any:
        """A StridedType, a literal, or a tuple of them. Sizes that depend on data raise."""
        if isinstance(value, Tensor):
            layout = self.type_of((value.shape, value.stride(), value.storage_offset()))
            return StridedType(value.dtype, *layout, value.device)  # type: ignore[call-arg]
        if isinstance(value, SYMBOLIC):
            key = type(value), expression_of(value)
            if key not in self._literals:
                self._literals[key] = self.world.freeze(value)
            return self._literals[key]
        return tuple(map(self.type_of, value)) if isinstance(value, list | tuple) else value

    def contiguous(self, type: Any) -> Any:
        """A type of the program's, or a tuple of them, with the plainest layout."""
        if isinstance(type, tuple):
            return tuple(map(self.contiguous, type))
        if type and type not in self._inferred:
            self._inferred[type] = self.type_of(self.world.tensor(type, self.device))
        return type and self._inferred[type]

    def infer(self, node: Node) -> Any:
        """The type of a call's result, from the types of its inputs."""
        if is_item(node):
            whole: Any = value_type(operand(node))
            return whole[item_index(node)]
        if isinstance(node.target, Op):
            assert node.target.infer, f"{node.target} is not a direct op"
            args, kwargs = map_arg((node.args, node.kwargs), _without_layout)
            return self.contiguous(node.target.infer(*args, **kwargs))
        if node.target is stretch:  # like an input, it is known by its address
            flat, _, shape = list[Any](node.args)
            return self.contiguous(TensorType(flat.meta["type"].dtype, tuple(shape)))
        key = signature(node)
        if key not in self._inferred:
            context, call = Context(self.device, self.world.dims), node.target
            args, kwargs = resolve(node, lambda n: self.tensor(n.meta["type"]), context)
            with fake_dispatch(self.world.mode):
                self._inferred[key] = self.type_of(call(*args, **kwargs))  # type: ignore[operator]
        return self._inferred[key]


def _without_layout(node: Node) -> Any:
    return TensorType(node.meta["type"].dtype, node.meta["type"].shape)
