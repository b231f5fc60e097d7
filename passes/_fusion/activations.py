"""Activations that take several of ATen's ops. As one op, they fuse like the others."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph.ir import Draft, Pattern, is_item, operand, reachable, tensor_type
from stepgraph.ops import named_activation

from .dense_layers import Dense, reshapes_rows
from .elementwise import MUL, only_reader, past_dropout

aten = torch.ops.aten
LAST_OPS = MUL, aten.square.default, aten.pow.Tensor_Scalar

_X = Pattern.any("x")
_POSITIVE = Pattern("relu", _X)
_SPELLINGS = {
    "quick_gelu": _X * Pattern("sigmoid", 1.702 * _X),
    "squared_relu": Pattern("square", _POSITIVE) | _POSITIVE**2 | _POSITIVE * _POSITIVE,
}


def name_activation(draft: Draft, node: Node) -> Node | None:
    """Only between two layers, where its result has their precision whatever Amp does later."""
    for name, pattern in _SPELLINGS.items():
        if (parts := pattern.match(node)) and _lies_between_layers(parts["x"], node):
            x = draft.cast(parts["x"], tensor_type(node).dtype)
            return draft.emit(named_activation, x, name)
    return None


def _lies_between_layers(x: Node, last: Node) -> bool:
    own = reachable([last], lambda node: [n for n in node.all_input_nodes if n is not x])
    if not all(own.issuperset(node.users) for node in {x, *own} - {last}):
        return False
    while reshapes_rows(x):
        x = operand(x)
    reader, _ = only_reader(last)
    hidden = reader if reader and reader.target is MUL else last  # as a gate
    first = Dense.split_by(operand(x)) if is_item(x) else Dense.at(x)
    return bool(first and Dense.reading(past_dropout(hidden)[1]))
