"""Questions about the values of a graph, and the few ops that only rearrange them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Dim,
    Draft,
    arguments,
    evaluate,
    is_item,
    is_repeatable,
    item_index,
    op_name,
    operand,
    tensor_type,
    value_type,
)

aten = torch.ops.aten
Peers = tuple[Node, ...]  # the nodes at one place in each expert
# These keep the elements and their order.
RESHAPES = ("reshape", "squeeze", "unsqueeze", "contiguous", "clone", "alias")


class Unrecognized(Exception):
    """Why a part of a graph is no mixture that we know."""


def name_of(node: Any) -> str:
    return op_name(node.target) if isinstance(node, Node) and node.op == "call_function" else ""


def shape_of(node: Node) -> tuple[Dim, ...]:
    return tensor_type(node).shape


def fixed(size: Dim) -> int:
    if not isinstance(size, int):
        raise Unrecognized(f"the size {size} varies")
    return size


def operands_of(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def form_of(node: Node) -> Hashable:
    """What peers must share: the op, its literals, and its operands' types."""
    return node.target, repr(map_arg((node.args, node.kwargs), lambda n: repr(value_type(n))))


def beneath(node: Node, *names: str) -> Node:
    """The value before any reshapes, and any of these ops."""
    while name_of(node) in (*RESHAPES, *names):
        node = operand(node)
    return node


def dims_of(node: Node) -> list[int]:
    """Those of its first operand that the op works along, counted from the start."""
    dims, rank = arguments(node).get("dim"), len(shape_of(operand(node)))
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]


def permutation(node: Node) -> list[int] | None:
    """Of its operand's dimensions, if it permutes them."""
    if (name := name_of(node)) not in ("permute", "transpose", "t"):
        return None
    given, order = arguments(node), list(range(len(shape_of(node))))
    if name != "transpose":
        return [order[dim] for dim in given.get("dims", order[::-1])]
    first, second = given["dim0"], given["dim1"]
    order[first], order[second] = order[second], order[first]
    return order


def fill_of(node: Any) -> Any:
    """The number that all its elements are, if they were made so; or None."""
    node = beneath(node, "cast", "expand", "detach")
    kind = name_of(node).removeprefix("new_").removesuffix("_like")
    return arguments(node)["fill_value"] if kind == "full" else {"zeros": 0, "ones": 1}.get(kind)


def top_k_of(node: Node) -> int | None:
    """Among how many a top-k has chosen these indices, which then differ within each row."""
    node = beneath(node, "cast", "detach")
    is_second = is_item(node) and item_index(node) == 1
    source = operand(node) if is_second else node
    if name_of(source) not in (("topk", "max") if is_second else ("argmax",)):
        return None
    size = shape_of(operand(source))[dims_of(source)[-1]]
    return size if isinstance(size, int) and len(dims_of(source)) == 1 else None


class Values:
    def __init__(self, draft: Draft) -> None:
        self.draft, self._numbers = draft, dict[Node, int]()
        dims = draft.body.dims
        # Sizes are polynomials, which are equal if they are at a few points.
        self._points = [
            {name: size + step * (2 * index + 1) for index, (name, size) in enumerate(dims.items())}
            for step in (0, 1009, 100_003)
        ]
        known: dict[Hashable, int] = {}
        for node in draft.step.nodes:
            key: Hashable = node
            if node.op == "call_function" and is_repeatable(node):
                numbered = map_arg((node.args, node.kwargs), lambda n: f"#{self.number(n)}")
                key = node.target, repr(numbered)
            self._numbers[node] = known.setdefault(key, id(node))

    def number(self, node: Node) -> int:
        """Equal for nodes that compute the same, as a loop's do in each of its turns."""
        return self._numbers.get(node, id(node))

    def are_same(self, nodes: Sequence[Node]) -> bool:
        return len(set(map(self.number, nodes))) == 1

    def count(self, shape: Sequence[Dim]) -> tuple[int, ...]:
        """Equal for shapes that have equally many elements."""
        return tuple(math.prod(evaluate(size, at) for size in shape) for at in self._points)

    def are_equal(self, a: Sequence[Dim], b: Sequence[Dim]) -> bool:
        return [self.count([size]) for size in a] == [self.count([size]) for size in b]

    def reshaped(self, node: Node, shape: Sequence[Dim]) -> Node:
        while name_of(node) == "reshape" and shape_of(node) != tuple(shape):
            node = operand(node)
        if shape_of(node) == tuple(shape):
            return node
        return self.draft.emit(aten.reshape.default, node, list(shape))

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        if inner := permutation(node):
            node, order = operand(node), [inner[dim] for dim in order]
        if list(order) == sorted(order):
            return node
        return self.draft.emit(aten.permute.default, node, list(order))

    def stacked(self, peers: Peers) -> Node:
        """Their values along a new first dimension: the tensor that they are cut from, if any."""
        first, emit = peers[0], self.draft.emit
        name, rank = name_of(first), len(shape_of(first))
        if len(set(map(name_of, peers))) == 1 and name:
            if whole := self._uncut(peers):
                return whole
            sources: Any = tuple(node.args[0] for node in peers if node.args)
            if len(set(map(form_of, peers))) == 1:
                if order := permutation(first):
                    return self.permuted(self.stacked(sources), [0, *(dim + 1 for dim in order)])
                if name in RESHAPES:
                    return self.reshaped(self.stacked(sources), [len(peers), *shape_of(first)])
            if self.compared(peers):
                column = self.reshaped(emit(aten.arange.default, len(peers)), [-1, *[1] * rank])
                return emit(aten.eq.Tensor, operand(first), column)
        return emit(aten.stack.default, list(peers))

    def compared(self, masks: Peers) -> Node | None:
        """The numbers, if the masks say where those are 0, 1 and so on."""
        if [name_of(mask) == "eq" and (mask.args[1],) for mask in masks] != [
            (number,) for number in range(len(masks))
        ]:
            return None
        return operand(masks[0]) if self.are_same(list(map(operand, masks))) else None

    def _uncut(self, peers: Peers) -> Node | None:
        cuts = [cut_of(node) for node in peers]
        if not (all(cuts) and (first := cuts[0])):
            return None
        (whole, dim, start), count = first, len(peers)
        expected = [(self.number(whole), dim, start + index) for index in range(count)]
        if [cut and (self.number(cut[0]), *cut[1:]) for cut in cuts] != expected:
            return None
        if shape_of(whole)[dim] != count:
            whole = self.draft.emit(aten.slice.Tensor, whole, dim, start, start + count)
        whole = self.permuted(whole, [dim, *(d for d in range(len(shape_of(whole))) if d != dim)])
        return self.reshaped(whole, [count, *shape_of(peers[0])])


def cut_of(node: Node) -> tuple[Node, int, int] | None:
    """The tensor, the dimension and the index, if the node is one entry along a dimension."""
    if is_item(node) and name_of(operand(node)) == "unbind":
        cut, index = operand(node), item_index(node)
    elif name_of(node) == "select":
        cut, index = node, arguments(node)["index"]
    elif name_of(node) == "slice" and shape_of(node)[dims_of(node)[0]] == 1:
        cut, index = node, arguments(node)["start"] or 0
    else:
        return None
    return (operand(cut), dims_of(cut)[0], index) if type(index) is int and index >= 0 else None
