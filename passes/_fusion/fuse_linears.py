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
)
from stepgraph.ops import (
    MOST_PARTS,
    bias_activation,
    dequantize_rows,
    gated_activation,
    gated_mlp,
    mlp,
    split_linear,
)
from stepgraph.passes._autodiff.gradient_paths import gradient_paths, is_scalar, results
from stepgraph.passes._calls import explaining_calls

from .activations import LAST_OPS, name_activation
from .dense_layers import SPLITS, Dense, are_treated_alike, part_widths, with_rows
from .elementwise import activation_name, as_mask, only_reader, past_dropout, unwidened_alone
from .quantized_weights import dequantize_last
from .unfused_mlps import explain_unfused_mlp

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class FuseLinears(Pass):
    """Merge linear layers that read the same input, such as Q, K and V, into one matmul. Move a
    layer's bias into the activation that follows it, or, if a second layer follows that, make the
    three one op, also where the activation gates a third layer, as in SwiGLU, or has a dropout.
    Their backward sums the bias gradient on its way, not in a pass of its own.

    Example:
        >>> forward.apply(P.FuseLinears()).op_counts()["mlp"]
        1
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        named = draft.apply_rule(LAST_OPS, name_activation).rewritten
        merged = sum(_merge(draft, layers) for layers in _siblings(draft))
        dequantize_last(draft)
        draft.apply_rule(aten.slice.Tensor, _join_slices)
        splits = draft.apply_rule(SPLITS, _absorb_split).rewritten
        # From the end, so that in a chain of layers no activation loses the layer before it.
        activations = draft.apply_rule(None, _fuse_activation, reverse=True).rewritten
        if named or merged or splits or activations:
            draft.prune()
            draft.note(
                f"{merged} layers merged, {splits} splits and {activations} activations fused"
            )


def _siblings(draft: Draft) -> list[list[Dense]]:
    """Groups of layers with one input, whose weights are state and so independent."""
    groups: dict[Any, list[Dense]] = {}
    for node in draft.step.nodes:
        layer = Dense.at(node)
        if layer and _is_independent(layer):
            about, variable = info(node), draft.body.variables.get(info(uncast(layer.weight)).name)
            owner = variable and draft.body.variables[variable.source or variable.name]
            # Joined to a trained weight, a frozen one would have its gradient computed too.
            trained = owner and owner.trainable
            treatment = about.full_precision, about.checkpoint, layer.is_float8
            key = (layer.x, layer.transposed, trained, *treatment)
            groups.setdefault(key, []).append(layer)
    # Joined to a layer that gets a gradient, one that gets none would get zeros, and then decay.
    candidates = [(key, layer) for key, group in groups.items() for layer in group if group[1:]]
    losses, groups = _losses_that_reach(draft, [layer.node for _, layer in candidates]), {}
    for key, layer in candidates:
        groups.setdefault((key, losses[layer.node]), []).append(layer)
    kinds = [kind for group in groups.values() for kind in _by_purpose(group)]
    parts = (g[i : i + MOST_PARTS] for g in kinds for i in range(0, len(g), MOST_PARTS))
    return [part for part in parts if len(part) > 1]


def _by_purpose(layers: list[Dense]) -> list[list[Dense]]:
    """An MLP gains more from its own fusion than from joining a router or attention's layers."""
    for gate in layers:
        activation, _ = only_reader(gate.node)
        if activation and activation_name(activation) and (product := only_reader(activation)[0]):
            pair = [x for x in layers if x is gate or only_reader(x.node)[0] is product]
            if len(pair) == 2 and product.target is aten.mul.Tensor:
                return [pair, *_by_purpose([x for x in layers if x not in pair])]
    others = [layer for layer in layers if not _meets_activation(layer.node)]
    return [others, [x for x in layers if x not in others]] if len(others) == 3 else [layers]


def _meets_activation(node: Node) -> bool:
    """Whether it is activated, or multiplied by something that is."""
    reader, _ = only_reader(node)
    factors = reader.all_input_nodes if reader and reader.target is aten.mul.Tensor else []
    return any(
        activation_name(n) or op_name(n.target) == "sigmoid" for n in (reader, *factors) if n
    )


def _is_independent(layer: Dense) -> bool:
    """Whether it needs no result of a layer that has the same input."""
    tensors = map(uncast, filter(None, (layer.weight, layer.bias)))
    is_stored = all(n.op == "placeholder" or n.target is dequantize_rows for n in tensors)
    adapter = [layer.a, layer.b]
    if down := layer.low and Dense.at(layer.low):
        dropout = operand(x) if is_item(x := uncast(down.x)) else None
        is_dropped = dropout and op_name(dropout.target) == "dropout"
        adapter += [down.weight, uncast(operand(dropout)) if dropout and is_dropped else x]
    elif layer.low:
        return False
    return is_stored and all(_is_of_state(n) or n < min(layer.x.users) for n in adapter if n)


def _is_of_state(node: Node) -> bool:
    """Whether it is state, perhaps cast, transposed or scaled by a number."""
    while len(node.all_input_nodes) == 1 and not Dense.at(node):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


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
        # An earlier merge may have replaced their inputs.
        layers = [Dense.at(layer.node) or layer for layer in layers]
        if not all(layer.is_plain for layer in layers):
            adapter = _joined_adapters(draft, layers, widths) if any(x.b for x in layers) else []
            whole = draft.emit(first.adapted_op, layers[0].x, weight, bias, *adapter)
            absorbing(whole, [layer.node for layer in layers])
            results = draft.emit_many(aten.split_with_sizes.default, whole, widths, -1)
        else:
            results = draft.emit_many(split_linear, layers[0].x, weight, bias, widths)
    for layer, result in zip(layers, results, strict=True):
        draft.replace(layer.node, result)
    return len(layers)


def _joined_adapters(draft: Draft, layers: list[Dense], widths: list[Any]) -> list[Node | None]:
    """The a, b and low of one adapter with all their ranks. Its b is block diagonal."""
    ranks: list[Any] = [tensor_type(layer.b).shape[1] if layer.b else 0 for layer in layers]
    dtype, blocks = tensor_type(layers[0].node).dtype, []
    for index, (layer, width) in enumerate(zip(layers, widths, strict=True)):
        padding = [sum(ranks[:index]), sum(ranks[index + 1 :])]
        blocks.append(
            draft.emit(aten.constant_pad_nd.default, layer.b, padding)
            if layer.b
            else draft.emit(aten.zeros.default, [width, sum(ranks)], dtype=dtype)
        )
    b, adapted = draft.emit(aten.cat.default, blocks), [layer for layer in layers if layer.b]
    if not any(layer.low for layer in adapted):
        return [draft.emit(aten.cat.default, [layer.a for layer in adapted]), b]
    lows = [layer.low or draft.emit(aten.linear.default, layer.x, layer.a) for layer in adapted]
    return [None, b, draft.emit(aten.cat.default, lows, -1)]


def _join_slices(draft: Draft, node: Node) -> bool:
    """Slices that share out a layer's columns are a split."""
    whole, shape = operand(node), tensor_type(operand(node)).shape
    width, places = shape[-1], []
    if not (Dense.at(whole) and isinstance(width, int)):
        return False
    for user in whole.users:
        if user.target is not aten.slice.Tensor:
            return False
        _, dim, *bounds = arguments(user).values()
        if dim not in (-1, len(shape) - 1) or not all(isinstance(b, int | None) for b in bounds):
            return False
        places.append((range(width)[slice(*bounds)], user))
    places.sort(key=lambda place: place[0].start)
    if len(places) < 2 or [column for part, _ in places for column in part] != list(range(width)):
        return False
    widths = [len(part) for part, _ in places]
    results = draft.emit_many(aten.split_with_sizes.default, whole, widths, -1)
    for (_, user), result in zip(places, results, strict=True):
        draft.replace(user, result)
        draft.step.erase_node(user)
    return True


def _absorb_split(draft: Draft, node: Node) -> bool:
    """A layer that the model already merged, and splits along its last dimension."""
    layer = Dense.split_by(node)
    if not (layer and layer.is_plain) or len(widths := part_widths(node)) > MOST_PARTS:
        return False
    with draft.before(layer.node):
        x = with_rows(draft, layer.x, tensor_type(operand(node)).shape[:-1])
        results = draft.emit_many(split_linear, x, layer.linear_weight(draft), layer.bias, widths)
    for index, item in items(node).items():
        draft.replace(item, results[index])
    return True


def _fuse_activation(draft: Draft, node: Node) -> bool:
    name = activation_name(node)
    layer = Dense.feeding(unwidened_alone(operand(node))) if name else None
    if name and (
        _fuse_mlp(draft, layer, node, name) if layer else _fuse_gated_mlp(draft, node, name)
    ):
        return True
    explain_unfused_mlp(draft, node)
    if not (name and layer and layer.bias and Dense.feeding(operand(node))):
        return False
    draft.replace(node, draft.emit(bias_activation, operand(node), layer.give_up_bias(), name))
    return True


def _fuse_mlp(draft: Draft, first: Dense, activation: Node, name: str) -> bool:
    return _fuse_layers(draft, mlp, first, [activation], name)


def _fuse_gated_mlp(draft: Draft, activation: Node, name: str) -> bool:
    """`second(activation(a) * b)`, where a and b are the halves of one layer's result."""
    gate = unwidened_alone(operand(activation))
    product, *others = activation.users or [activation]
    if others or product.target is not aten.mul.Tensor or not is_item(gate):
        return False
    if not (first := Dense.split_by(split := operand(gate))):
        return False
    widths, other = part_widths(split), items(split).get(1 - item_index(gate))
    factors = set(map(unwidened_alone, product.all_input_nodes))
    if widths != [widths[0]] * 2 or not other or factors != {activation, other}:
        return False
    private = len(split.users) == 2 and len(gate.users) == len(other.users) == 1
    between = [activation, product]
    if private and first.is_float8:  # lowering puts the next layer's casts into the gate's kernel
        with draft.before(product):
            fused = draft.emit(gated_activation, operand(split), name, item_index(gate))
        draft.fused([*between, first.node], "MLP", gated_activation)
        draft.replace(product, draft.cast(absorbing(fused, between), tensor_type(product).dtype))
        return True
    return private and _fuse_layers(draft, gated_mlp, first, between, name, item_index(gate))


def _fuse_layers(draft: Draft, op: Any, first: Dense, between: list[Node], *options: Any) -> bool:
    """What lies between may be widened, since the kernels compute it in fp32 anyway."""
    dropout, hidden = past_dropout(between[-1])
    between = [*between, dropout] if dropout else between
    second = Dense.reading(hidden)
    if not second or any(layer.low or layer.is_float8 for layer in (first, second)):
        return False
    if tensor_type(first.x).dtype != tensor_type(second.x).dtype:
        return False
    if not are_treated_alike(first.node, *between, second.node):
        return False
    more: dict[str, Any] = {}
    if first.b or second.b:
        more["adapters"] = [first.a, first.b, second.a, second.b]
    with draft.before(second.node):
        rows = tensor_type(second.x).shape[:-1]
        x = with_rows(draft, first.x, rows)
        if dropout:
            mask, keep_scale = as_mask(draft, dropout)
            more |= {"mask": with_rows(draft, mask, rows), "keep_scale": keep_scale}
        layers = first.linear_weight(draft), first.bias, second.linear_weight(draft), second.bias
        fused = draft.emit(op, x, *layers, *options, **more)
    draft.fused([*between, first.node, second.node], "MLP", op)
    draft.replace(second.node, absorbing(fused, [first.node, *between, second.node]))
    return True
