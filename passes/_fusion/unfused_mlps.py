"""Finds the MLP around an activation that FuseLinears has left, and what stood in the way."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    OpOverload,
    dtype_name,
    is_float,
    is_item,
    is_precision_cast,
    is_view,
    op_name,
    operand,
    tensor_type,
)
from stepgraph.ops import ACTIVATIONS, cast, gated_mlp, mlp, split_linear

from .dense_layers import SPLITS, Dense, are_treated_alike, reshapes_rows
from .elementwise import MUL, activation_name

_OTHER_ACTIVATIONS = {"celu", "elu", "glu", "hardswish", "hardtanh", "leaky_relu", "mish", "prelu"}
_OTHER_ACTIVATIONS |= {"relu6", "selu", "sigmoid", "softplus", "tanh"}
_ROW_WISE = {
    "cast",
    "custom_gradient",
    "modulated_norm",
    "dropout",
    "layer_norm",
    "rms_norm",
    "add_norm",
    *_OTHER_ACTIVATIONS,
}
_MOST_STEPS = 12  # between two layers


def explain_unfused_mlp(draft: Draft, activation: Node) -> None:
    if not (activation_name(activation) or op_name(activation.target) in _OTHER_ACTIVATIONS):
        return
    if not (onward := _path_to_layer(activation)):
        return
    *_, last, second = onward
    found = _since_layers(last)
    firsts = [node for node in found if _is_layer(node)]
    if firsts:
        between = [node for node in reversed(found) if node not in firsts]
        reason = _why_not(activation, firsts, between, second)
        draft.declined([activation, *firsts, second], "MLP", reason)


def _is_layer(node: Node) -> bool:
    return bool(Dense.at(node)) or node.target is split_linear or _is_pointwise_convolution(node)


def _is_pointwise_convolution(node: Node) -> bool:
    is_convolution = op_name(node.target) in ("conv1d", "conv2d")
    return is_convolution and set(tensor_type(operand(node, 1)).shape[2:]) == {1}


def _is_row_wise(node: Node) -> bool:
    if node.op != "call_function":
        return False
    is_pointwise = isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags
    return is_pointwise or is_view(node) or is_item(node) or op_name(node.target) in _ROW_WISE


def _path_to_layer(node: Node) -> list[Node] | None:
    path = [node]
    while len(path) < _MOST_STEPS:
        for user in path[-1].users:
            if _is_layer(user) or user.target in (mlp, gated_mlp):
                return [*path, user]
        if not (step := next(filter(_is_row_wise, path[-1].users), None)):
            break
        path.append(step)
    return None


def _since_layers(last: Node) -> list[Node]:
    """The node and all before it back to linear layers; empty if it is made of anything else."""
    found = [last]
    for node in found:
        if not (_is_layer(node) or _is_row_wise(node)) or len(found) > 2 * _MOST_STEPS:
            return []
        sources = () if _is_layer(node) else node.all_input_nodes
        found += [x for x in sources if x not in found and not _is_of_state(x)]
    return found


def _is_of_state(node: Node) -> bool:
    while len(node.all_input_nodes) == 1:
        (node,) = node.all_input_nodes
    return node.op == "placeholder"


def _dtype_of(layer: Node) -> torch.dtype:
    return tensor_type(operand(layer)).dtype


def _why_not(activation: Node, firsts: list[Node], between: list[Node], second: Node) -> str:
    if any(map(_is_pointwise_convolution, (*firsts, second))):
        return "its layers are convolutions"
    if any(op_name(node.target) == "custom_gradient" for node in between):
        return "its activation is an autograd.Function, with a backward of its own"
    if not activation_name(activation):
        name = op_name(activation.target)
        return f"its activation is made with {name}, and is none of {', '.join(ACTIVATIONS)}"
    if not Dense.at(second):
        return "its second layer is part of another fused op"
    gates = [
        n
        for n in activation.users
        if n.target is MUL and {*n.all_input_nodes} < {*between, *firsts}
    ]
    for node in sorted(between, key=lambda node: node.target is cast):  # Amp's follow the others
        is_plain = is_item(node) or reshapes_rows(node) or op_name(node.target) in SPLITS
        if is_precision_cast(node) and _dtype_of(firsts[0]) == tensor_type(second).dtype:
            continue
        if node.target is cast and is_float(node):
            return f"it casts to {dtype_name(tensor_type(node).dtype)} between its layers"
        if not (is_plain or node is activation or (node in gates and node.all_input_nodes[1:])):
            return f"{op_name(node.target)} lies between its layers"
    if firsts[1:]:
        if firsts[0].args[0] is not firsts[1].args[0]:
            return "its gate and the layer that is gated read different inputs"
        return "its gate and the layer that is gated cannot be merged: their weights are not alike"
    inside = {*between, second}
    if any(user not in inside for user in firsts[0].users if is_item(user)):
        return "its first layer is one matmul with others that read the same input"
    if any(user not in inside for node in (*firsts, *between) for user in node.users):
        return "a value between its layers is read elsewhere too"
    if any(layer and layer.low for layer in map(Dense.at, (*firsts, second))):
        return "one of its adapters has an input of its own, as with dropout"
    if any(layer and layer.is_float8 for layer in map(Dense.at, (*firsts, second))):
        return "a layer of it has float8 operands, and so a matmul of its own"
    if not are_treated_alike(*firsts, *between, second):
        return "autocast or a checkpoint sets its layers apart"
    return "its first layer's result is not split into a gate and a value of one width"
