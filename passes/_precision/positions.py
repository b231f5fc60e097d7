"""Finds, for Amp, the ops that compute with positions, which half precision cannot hold.

bf16 has no odd number above 256, so a rotary angle at position 1,000 would be off by whole turns.
A PyTorch model switches autocast off for these ops, but an ONNX file cannot say so.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph.ir import (
    Body,
    Kind,
    ancestors,
    arguments,
    info,
    is_computation,
    is_float,
    is_view,
    operand,
    short_name,
    tensor_type,
)
from stepgraph.ops import cast

from .autocast_rules import HALF

_PERIODIC = ("sin", "cos", "polar")
_MOST_COORDINATES = 3


def position_ops(body: Body) -> set[Node]:
    """The ops that make the angle of a sine, or scale integers, with no learned layer before."""
    learned: set[Node] = set()  # computed from parameters
    activations: set[Node] = set()  # computed by a layer
    ends = []
    for node in body.graph.nodes:
        inputs = node.all_input_nodes
        variable = body.variables.get(info(node).name) if node.op == "placeholder" else None
        if (variable and variable.kind is Kind.PARAMETER) or not learned.isdisjoint(inputs):
            learned.add(node)
        if not is_computation(node):
            activations |= set() if activations.isdisjoint(inputs) else {node}
            continue
        name = short_name(node.target)
        is_layer = name == "embedding" or (name in HALF and not _scales_coordinates(node))
        if not activations.isdisjoint(inputs) or (is_layer and not _is_fixed(node, learned)):
            activations.add(node)
        elif name in _PERIODIC or (name in HALF and any(map(_holds_integers, inputs))):
            ends += [node] * (not is_layer)
    return set(filter(is_computation, ancestors(ends)))


def _is_fixed(layer: Node, learned: set[Node]) -> bool:
    """Whether it is one product with constants, as random Fourier features are."""
    return layer not in learned and short_name(layer.target) in ("linear", "matmul", "mm")


def _scales_coordinates(node: Node) -> bool:
    """Whether it is a product that sums over no more than a point's coordinates."""
    name, given = short_name(node.target), arguments(node)
    if name == "einsum":
        inputs, arrow, result = given["equation"].partition("->")
        letters = list(filter(str.isalpha, inputs))
        return set(letters) <= set(result) if arrow else len(set(letters)) == len(letters)
    if name not in ("bmm", "linear", "matmul", "mm"):
        return False
    summed = tensor_type(operand(node)).shape[-1]
    return isinstance(summed, int) and summed <= _MOST_COORDINATES


def _holds_integers(node: Node) -> bool:
    while node.target is cast or is_view(node):
        node = operand(node)
    if short_name(node.target) == "arange":
        return True
    return not is_float(node) and tensor_type(node).dtype != torch.bool
