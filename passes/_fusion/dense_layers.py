"""What the fusions need to know about linear layers, however the model spelled them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Draft,
    Op,
    annotate,
    arguments,
    info,
    is_float,
    is_item,
    op_name,
    operand,
    set_argument,
    tensor_type,
    value_type,
)
from stepgraph.ops import adapted_linear, float8_linear, split_linear

aten = torch.ops.aten
SPLITS = ("split", "split_with_sizes", "chunk")


@dataclass(frozen=True)
class Dense:
    """`x @ weight.T + bias`, or `x @ weight + bias` if `transposed`.

    With `b` it has an adapter, and either `a` or `low`, as `adapted_linear` does.
    """

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool = False
    a: Node | None = None
    b: Node | None = None
    low: Node | None = None

    @staticmethod
    def at(node: Node) -> Dense | None:
        if node.target in (adapted_linear, float8_linear):
            return Dense(node, **arguments(node))
        if node.target not in _SPELLINGS or not is_float(node):
            return None
        given = arguments(node)
        x, weight, bias = (given.get(name) for name in _SPELLINGS[node.target])
        assert x and weight
        width = tensor_type(node).shape[-1:]
        plain = given.get("alpha", 1) == given.get("beta", 1) == 1
        fits = len(tensor_type(weight).shape) == 2 and (
            not bias or tensor_type(bias).shape == width
        )
        if plain and fits and isinstance(width[0], int):
            return Dense(node, x, weight, bias, node.target is not aten.linear.default)
        return None

    @staticmethod
    def feeding(node: Node) -> Dense | None:
        """The layer whose result reaches `node`, and nothing else, through reshapes of its rows."""
        while len(node.users) == 1 and reshapes_rows(node):
            node = operand(node)
        return Dense.at(node) if len(node.users) == 1 else None

    @staticmethod
    def reading(node: Node) -> Dense | None:
        """The layer that alone reads `node`, as its input, through reshapes of its rows."""
        while len(node.users) == 1:
            (user,) = node.users
            if not reshapes_rows(user):
                layer = Dense.at(user)
                if layer and layer.x is node and node not in (layer.weight, layer.a, layer.b):
                    return layer
                return None
            node = user
        return None

    @staticmethod
    def split_by(node: Node) -> Dense | None:
        """The layer, if `node` gives its columns in parts and nothing reads them whole."""
        if node.target is split_linear:
            return Dense(node, *list(arguments(node).values())[:3])
        if op_name(node.target) not in SPLITS or not all(map(is_item, node.users)):
            return None
        along_last = arguments(node)["dim"] in (-1, len(tensor_type(operand(node)).shape) - 1)
        return Dense.feeding(operand(node)) if along_last else None

    @property
    def is_float8(self) -> bool:
        return self.node.target is float8_linear

    @property
    def is_plain(self) -> bool:
        """Whether `aten.linear` can stand in for it."""
        return not (self.b or self.is_float8)

    @property
    def adapted_op(self) -> Op:
        """What computes it with an adapter."""
        return float8_linear if self.is_float8 else adapted_linear

    def linear_weight(self, draft: Draft) -> Node:
        """The weight as `aten.linear` takes it."""
        return draft.emit(aten.t.default, self.weight) if self.transposed else self.weight

    def give_up_bias(self) -> Node | None:
        """Take the bias out of the layer, for the caller to add."""
        if not self.bias:
            return None
        if not self.is_plain:
            set_argument(self.node, "bias", None)
        else:
            self.node.target = aten.mm.default if self.transposed else aten.linear.default
            self.node.args, self.node.kwargs = (self.x, self.weight), {}
        changed = self.node
        # Neither it nor its reshapes hold the baseline's values any more.
        while changed is self.node or reshapes_rows(changed):
            changed = next(iter(annotate(changed, site="").users))
        return self.bias


_SPELLINGS = {
    aten.linear.default: ("input", "weight", "bias"),
    aten.addmm.default: ("mat1", "mat2", "self"),
    aten.mm.default: ("self", "mat2", ""),
    aten.matmul.default: ("self", "other", ""),
}


def reshapes_rows(node: Node) -> bool:
    """Whether it is a reshape that keeps the last dimension."""
    if node.target is not aten.reshape.default:
        return False
    return tensor_type(node).shape[-1:] == tensor_type(operand(node)).shape[-1:] != ()


def permutation(node: Node) -> list[int] | None:
    """Of its input's dimensions, if it permutes them."""
    if node.target not in (aten.permute.default, aten.transpose.int):
        return None
    given, order = arguments(node), list(range(len(tensor_type(node).shape)))
    if "dims" in given:
        return [order[dim] for dim in given["dims"]]
    first, second = given["dim0"], given["dim1"]
    order[first], order[second] = order[second], order[first]
    return order


def with_rows(draft: Draft, x: Node, rows: tuple[Dim, ...]) -> Node:
    shape = tensor_type(x).shape
    return x if shape[:-1] == rows else draft.emit(aten.reshape.default, x, [*rows, shape[-1]])


def part_widths(split: Node) -> list[Dim]:
    parts = value_type(split)
    assert isinstance(parts, tuple)
    return [part.shape[-1] for part in parts if part]


def are_treated_alike(*nodes: Node) -> bool:
    """By Amp and Recompute, which take a fused op as a whole."""
    return len({(info(node).full_precision, info(node).checkpoint) for node in nodes}) == 1
