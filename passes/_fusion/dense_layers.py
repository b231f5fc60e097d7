"""What the fusions need to know about linear layers, however the model spelled them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph.ir import Draft, annotate, arguments, is_float, operand, tensor_type

aten = torch.ops.aten


@dataclass(frozen=True)
class Dense:
    """`x @ weight.T + bias`, or `x @ weight + bias` if `transposed`."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool

    @staticmethod
    def at(node: Node) -> Dense | None:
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
                return layer if layer and layer.x is node and layer.weight is not node else None
            node = user
        return None

    def linear_weight(self, draft: Draft) -> Node:
        """The weight as `aten.linear` takes it."""
        return draft.emit(aten.t.default, self.weight) if self.transposed else self.weight

    def give_up_bias(self) -> Node | None:
        """Take the bias out of the layer, for the caller to add."""
        if self.bias:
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
