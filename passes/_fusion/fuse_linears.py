from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    absorbing,
    arguments,
    info,
    is_item,
    item_index,
    items,
    op_name,
    operand,
    tensor_type,
    uncast,
    value_type,
)
from stepgraph.ops import ACTIVATIONS, MOST_PARTS, bias_activation, gated_mlp, mlp, split_linear
from stepgraph.passes._autodiff.gradient_paths import gradient_paths, is_scalar, results
from stepgraph.passes._calls import explaining_calls

from .dense_layers import Dense

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class FuseLinears(Pass):
    """Merge linear layers that read the same input, such as Q, K and V, into one matmul. Move a
    layer's bias into the activation that follows it, or, if a second layer follows that, make the
    three one op, also where the activation gates a third layer, as in SwiGLU. Their backward sums
    the bias gradient on its way, not in a pass of its own."""

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        merged = sum(_merge(draft, layers) for layers in _siblings(draft))
        splits = draft.apply_rule(("split", "split_with_sizes", "chunk"), _absorb_split).rewritten
        # From the end, so that in a chain of layers no activation loses the layer before it.
        activations = draft.apply_rule(None, _fuse_activation, reverse=True).rewritten
        if merged or splits or activations:
            draft.prune()
            draft.note(
                f"{merged} layers merged, {splits} splits and {activations} activations fused"
            )


def _siblings(draft: Draft) -> list[list[Dense]]:
    """Groups of layers with one input, whose weights are state and so independent."""
    groups: dict[Any, list[Dense]] = {}
    for node in draft.step.nodes:
        layer = Dense.at(node)
        if layer and all(uncast(n).op == "placeholder" for n in (layer.weight, layer.bias) if n):
            about, variable = info(node), draft.body.variables.get(info(uncast(layer.weight)).name)
            owner = variable and draft.body.variables[variable.source or variable.name]
            # Joined to a trained weight, a frozen one would have its gradient computed too.
            trained = owner and owner.trainable
            key = (layer.x, layer.transposed, trained, about.full_precision, about.checkpoint)
            groups.setdefault(key, []).append(layer)
    # Joined to a layer that gets a gradient, one that gets none would get zeros, and then decay.
    candidates = [(key, layer) for key, group in groups.items() for layer in group if group[1:]]
    losses, groups = _losses_that_reach(draft, [layer.node for _, layer in candidates]), {}
    for key, layer in candidates:
        groups.setdefault((key, losses[layer.node]), []).append(layer)
    parts = (g[i : i + MOST_PARTS] for g in groups.values() for i in range(0, len(g), MOST_PARTS))
    return [part for part in parts if len(part) > 1]


def _losses_that_reach(draft: Draft, nodes: list[Node]) -> dict[Node, frozenset[Node]]:
    """For each of `nodes`, the outputs that can be the loss, and would send it a gradient."""
    outputs = set(draft.outputs.values())
    if "loss" in draft.outputs:  # else Loss can still make one of any output
        outputs = set(filter(is_scalar, outputs))
    found = defaultdict(frozenset[Node], {output: frozenset([output]) for output in outputs})
    paths = gradient_paths(draft, nodes, outputs, refusing=False)
    for node in reversed(paths):
        for result, inputs in zip(results(node), paths[node], strict=True):
            if result:
                found.update({source: found[source] | found[result] for source in inputs})
    return found


def _merge(draft: Draft, layers: list[Dense]) -> int:
    first = layers[0]
    widths = [tensor_type(layer.node).shape[-1] for layer in layers]
    with draft.before(first.node):
        weight = draft.emit(aten.cat.default, [layer.linear_weight(draft) for layer in layers])
        bias = None
        if any(layer.bias for layer in layers):
            dtype = tensor_type(first.node).dtype
            biases = [
                layer.bias or draft.emit(aten.zeros.default, [width], dtype=dtype)
                for layer, width in zip(layers, widths, strict=True)
            ]
            bias = draft.emit(aten.cat.default, biases)
        layer = Dense.at(first.node) or first  # an earlier merge may have replaced its input
        results = draft.emit_many(split_linear, layer.x, weight, bias, widths)
    for layer, result in zip(layers, results, strict=True):
        draft.replace(layer.node, result)
    return len(layers)


def _absorb_split(draft: Draft, node: Node) -> bool:
    """A layer that the model already merged, and splits along its last dimension."""
    layer, parts = Dense.feeding(operand(node)), value_type(node)
    shape = tensor_type(operand(node)).shape
    assert isinstance(parts, tuple)
    along_last = arguments(node)["dim"] in (-1, len(shape) - 1)
    if not (layer and along_last and len(parts) <= MOST_PARTS and all(map(is_item, node.users))):
        return False
    widths = [part.shape[-1] for part in parts if part]
    with draft.before(layer.node):
        x = draft.emit(aten.reshape.default, layer.x, [*shape[:-1], tensor_type(layer.x).shape[-1]])
        results = draft.emit_many(split_linear, x, layer.linear_weight(draft), layer.bias, widths)
    for index, item in items(node).items():
        draft.replace(item, results[index])
    return True


def _fuse_activation(draft: Draft, node: Node) -> bool:
    name = op_name(node.target)
    if name not in ACTIVATIONS:
        return False
    layer = Dense.feeding(operand(node))
    name = "gelu_tanh" if arguments(node).get("approximate") == "tanh" else name
    if _fuse_mlp(draft, layer, node, name) if layer else _fuse_gated_mlp(draft, node, name):
        return True
    if not (layer and layer.bias):
        return False
    draft.replace(node, draft.emit(bias_activation, operand(node), layer.give_up_bias(), name))
    return True


def _fuse_mlp(draft: Draft, first: Dense, activation: Node, name: str) -> bool:
    second = Dense.reading(activation)
    if not (second and _are_treated_alike(first.node, activation, second.node)):
        return False
    with draft.before(second.node):
        x, up = _with_rows_of(draft, first.x, second), first.linear_weight(draft)
        fused = draft.emit(mlp, x, up, first.bias, second.linear_weight(draft), second.bias, name)
    draft.replace(second.node, absorbing(fused, [first.node, activation]))
    return True


def _fuse_gated_mlp(draft: Draft, activation: Node, name: str) -> bool:
    """`second(activation(a) * b)`, where a and b are the halves of a split_linear."""
    gate, (product, *others) = operand(activation), activation.users or [activation]
    if others or product.target is not aten.mul.Tensor or not is_item(gate):
        return False
    first, second = operand(gate), Dense.reading(product)
    if first.target is not split_linear or not second:
        return False
    x, up, bias, widths = arguments(first).values()
    other = items(first).get(1 - item_index(gate))
    if widths != [widths[0]] * 2 or not other or set(product.args) != {activation, other}:
        return False
    private = len(first.users) == 2 and len(gate.users) == len(other.users) == 1
    if not (private and _are_treated_alike(first, activation, product, second.node)):
        return False
    with draft.before(second.node):
        x, down = _with_rows_of(draft, x, second), second.linear_weight(draft)
        fused = draft.emit(gated_mlp, x, up, bias, down, second.bias, name, item_index(gate))
    draft.replace(second.node, absorbing(fused, [first, activation, product]))
    return True


def _are_treated_alike(*nodes: Node) -> bool:
    return len({(info(node).full_precision, info(node).checkpoint) for node in nodes}) == 1


def _with_rows_of(draft: Draft, x: Node, layer: Dense) -> Node:
    rows, shape = tensor_type(layer.x).shape[:-1], tensor_type(x).shape
    return x if shape[:-1] == rows else draft.emit(aten.reshape.default, x, [*rows, shape[-1]])
