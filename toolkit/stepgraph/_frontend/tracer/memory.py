"""Makes writes functional: which node each tensor stands for, as writes change it and its views."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.builtin import cast
from stepgraph._ops.custom_gradient import STRAIGHT_THROUGH, custom_gradient

from .fakes import spelling
from .python.source import current_line, refusal
from .recording import Recording, carries_gradient, facts, result_of

aten = torch.ops.aten


@dataclass(frozen=True)
class View:
    """How a tensor was made from the one whose memory it shares: `op(parent, *args)[index]`."""

    op: Any
    args: tuple[Any, ...] = ()
    index: int | None = None
    tracked: bool = True  # gradients pass through it
    unchecked: bool = False  # made by `.data`, so autograd does not notice writes into it


@dataclass(frozen=True)
class UncheckedWrite:
    overwritten: list[Node]
    position: int
    line: str


class Value:
    """The current contents of one of the model's tensors."""

    def __init__(
        self, tensor: Tensor, node: Node, parent: Value | None = None, view: View | None = None
    ) -> None:
        self.tensor, self.node, self.parent, self.view = tensor, node, parent, view
        self.base: Value = parent.base if parent else self
        # Only a base counts its writes; a view notes how many of them its node reflects.
        self.writes: int = parent.base.writes if parent else 0
        self.required_grad = tensor.requires_grad  # when it was last read
        self.locked = ""  # why a base must not be written, as the end of a sentence
        self.remedy = ""  # for that, unless a clone serves
        self.shown: dict[Node, None] = {}  # a base's, and its views', nodes since the last write

    def lineage(self) -> Iterator[Value]:
        value: Value | None = self
        while value:
            yield value
            value = value.parent


class Memory:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.unchecked_writes: list[UncheckedWrite] = []
        self._barrier: tuple[int, str] | None = None

    @contextmanager
    def writing_only_new_tensors(self, function: str) -> Iterator[None]:
        """Around a custom backward or a side of a branch, which cannot be allowed an effect."""
        outer, self._barrier = self._barrier, (self._recording.mark(), function)
        try:
            yield
        finally:
            self._barrier = outer

    def read(self, value: Value) -> Node:
        if value.parent and value.view and value.writes != value.base.writes:
            node = self._apply(value.view, self.read(value.parent))
            value.node = node if value.view.tracked else self._recording.detached(node)
            value.writes = value.base.writes
        value.base.shown[value.node] = None
        return value.node

    def write(self, value: Value, new: Node, tracked: bool) -> None:
        """Give `value` the contents `new`, and with it everything that shares its memory."""
        lineage = [(each, self.read(each)) for each in value.lineage()]
        self._check(value)
        value.base.shown.clear()
        value.base.writes += 1
        for each, old in lineage:
            if not tracked:
                new = self._keeping_gradient(old, new)
            if tracked and value.tensor.requires_grad and not each.tensor.requires_grad:
                each.tensor.requires_grad = True
            each.node, each.writes = new, value.base.writes
            if each.parent and each.view:
                new = self._scatter(each.view, each.parent.node, new)
                tracked = each.view.tracked and (tracked or carries_gradient(old))

    def _check(self, value: Value) -> None:
        base = value.base
        if base.locked:
            fix = base.remedy or "write into a clone of it, or take the view from a clone"
            raise refusal(f"writes into a tensor {base.locked}", fix)
        if self._barrier and facts(base.node).position < self._barrier[0]:
            raise refusal(
                f"uses {self._barrier[1]} writes into state or a tensor from outside it",
                "have it only compute its results",
            )
        sizes = zip(value.tensor.shape, value.tensor.stride(), strict=True)
        if any(spelling(stride) == 0 and spelling(size) not in (0, 1) for size, stride in sizes):
            raise refusal("writes into an expanded tensor", "write into a clone of it")
        if any(each.view and each.view.unchecked for each in value.lineage()):
            write = UncheckedWrite([*base.shown], self._recording.mark(), current_line())
            self.unchecked_writes.append(write)

    def _keeping_gradient(self, old: Node, new: Node) -> Node:
        """A write that autograd does not record changes the value, but not where gradients go."""
        recording = self._recording
        new = recording.detached(new)
        if not carries_gradient(old):
            return new
        args: Any = ("untracked write", [new], [old], [], *STRAIGHT_THROUGH)
        return recording.item(recording.add(custom_gradient, args, {}, [result_of(new)], True), 0)

    def _apply(self, view: View, parent: Node) -> Node:
        if view.op is aten.alias.default:
            return parent
        node = self._recording.emit(view.op, parent, *view.args)
        return node if view.index is None else self._recording.item(node, view.index)

    def _scatter(self, view: View, parent: Node, new: Node) -> Node:
        """`parent`, with `new` in the place that `view` shows."""
        emit, op, shape = self._recording.emit, view.op, list(result_of(parent).shape)
        if op in (cast, aten.alias.default):
            return new
        if op in _SCATTERS and not result_of(new).dtype.is_complex:  # or it has no derivative
            return emit(_SCATTERS[op], parent, new, *view.args)
        if op in _RESHAPES:
            return emit(aten.reshape.default, new, shape)
        if op in (aten.t.default, aten.transpose.int):
            return emit(op, new, *view.args)
        if op is aten.permute.default:
            order = [dim % len(shape) for dim in view.args[0]]
            return emit(op, new, [order.index(dim) for dim in range(len(shape))])
        if result_of(new).dtype != result_of(parent).dtype:
            raise refusal("writes into a view of another dtype", "compute a new tensor instead")
        # Any other view shows where its elements lie when it is taken of their positions.
        positions = emit(aten.arange.default, math.prod(shape), dtype=torch.int64)
        shown = self._apply(view, emit(aten.reshape.default, positions, shape))
        flat = emit(aten.index_put.default, emit(aten.reshape.default, parent, [-1]), [shown], new)
        return emit(aten.reshape.default, flat, shape)


_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
_RESHAPES = (
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
