"""Recognizes the MLP that every expert of a mixture is, and makes one op of the mixture."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    absorbing,
    annotate,
    arguments,
    describe,
    is_item,
    is_random,
    item_index,
    op_name,
    operand,
    tensor_type,
    uncast,
    value_type,
)
from stepgraph.ops import expert_linear, expert_mlp, expert_ops
from stepgraph.passes._fusion.dense_layers import SPLITS, are_treated_alike
from stepgraph.passes._fusion.elementwise import ADD, MUL, activation_name, constant_factor

from .layers import Layer, side_by_side

aten = torch.ops.aten
_OTHER_HALF = {"first": "second", "second": "first", "even": "odd", "odd": "even"}


class _Middle(NamedTuple):
    """f(min(g, limit)) * (clamp(u) + shift), as `expert_mlp` has it."""

    activation: str
    g: Node
    u: Node | None
    options: dict[str, Any]


def fuse_mlp(draft: Draft, end: Node) -> Node | str:
    answers, choices, _ = arguments(end).values()
    ops = expert_ops(end)
    (answer, *others), scores = _factors(answers)
    if others or not (down := Layer.at(answer, choices)):
        return f"{describe(_stranger([answer, *others]))} follows the experts' last linear layer"
    dropout = operand(down.x) if is_item(down.x) and is_random(operand(down.x)) else None
    factors, inner_scores = _factors(operand(dropout) if dropout else down.x)
    if inner_scores and down.bias:
        return "the scores leave out the last layer's bias"
    if not (middle := _middle(factors)):
        if factors[0] not in ops:
            return "each of its experts is a single linear layer"
        if Layer.at(factors[0], choices):
            return "its experts have no activation between two linear layers"
        return f"{describe(_stranger(factors))} is no activation that the kernels have"
    (whole, gate), (other, half) = _part(middle.g), _part(middle.u) if middle.u else (None, None)
    up, beside = Layer.at(whole, choices), other and Layer.at(other, choices)
    is_halves = whole is other and _OTHER_HALF.get(str(gate)) == half
    is_two = up and beside and not gate and not half and up.x is beside.x
    if not up or not (is_halves or is_two or (not gate and not other)):
        stranger = describe(_stranger([whole, other or whole]))
        return f"{stranger} lies between the first linear layer and the activation"
    if dropout and not ops.issuperset(down.x.users):
        return f"{describe(dropout)} is also read outside the experts"
    if up.x in ops:
        return "its experts have more than two linear layers"
    if len({tensor_type(node).dtype for node in ops if node.target is expert_linear}) > 1:
        return "its linear layers or their adapters have different dtypes"
    if not are_treated_alike(*ops):
        return "only some of its ops are checkpointed, or have autocast switched off"

    dtype = tensor_type(down.weights).dtype
    first = (
        side_by_side(draft, up, beside, dtype) if is_two and beside else up.operands(draft, dtype)
    )
    second = down.operands(draft, dtype)
    adapters = [*first[2:], *second[2:]]
    options = middle.options | ({"adapters": adapters} if any(adapters) else {})
    tokens, k = tensor_type(choices).shape
    weights = _product(draft, [*scores, *inner_scores], choices)
    mask = _as_factors(draft, down.x, choices, dtype) if dropout else None
    # If each choice has a row of its own, it counts as a token.
    apart = k != 1 and tensor_type(up.x).shape[1] != 1
    x, choices, weights = (
        _as_rows(draft, each, width)
        for each, width in (
            (draft.cast(up.x, dtype), tensor_type(up.x).shape[2]),
            (choices, 1 if apart else k),
            (weights, 1 if apart else k),
        )
    )
    if mask and apart:
        mask = draft.emit(aten.reshape.default, mask, [-1, 1, tensor_type(mask).shape[2]])
    options |= {"mask": mask} if mask else {}
    layers = *first[:2], *second[:2], middle.activation, "first" if is_two else gate
    y = absorbing(draft.emit(expert_mlp, x, choices, weights, *layers, **options), ops)
    if apart:
        y = draft.emit(
            aten.sum.dim_IntList, draft.emit(aten.reshape.default, y, [tokens, k, -1]), [1]
        )
    return draft.cast(y, tensor_type(end).dtype)


def _as_factors(draft: Draft, dropped: Node, choices: Node, dtype: torch.dtype) -> Node:
    """Have the dropout work on ones. It keeps its site, and so its draws."""
    dropout, ones = operand(dropped), draft.emit(aten.ones_like.default, choices, dtype=dtype)
    column, width = draft.emit(aten.unsqueeze.default, ones, 2), tensor_type(dropped).shape[2]
    dropout.update_arg(0, draft.emit(aten.expand.default, column, [-1, -1, width]))
    for node in (dropout, *dropout.users):
        draft.retype(node)
    return annotate(dropped, site="")


def _as_rows(draft: Draft, x: Node, width: Any) -> Node:
    is_matrix = tensor_type(x).shape[1:] == (width,)
    return x if is_matrix else draft.emit(aten.reshape.default, x, [-1, width])


def _stranger(nodes: list[Node]) -> Node:
    """The one to name in a reason: the first that is no known part."""
    unknown = (n for n in nodes if not activation_name(n) and op_name(n.target) != "expert_linear")
    node = next(unknown, nodes[0])
    return operand(node) if is_item(node) else node


def _factors(node: Node) -> tuple[list[Node], list[Any]]:
    """Of a product: those with columns, and the numbers for each row or for all."""
    wide, narrow, pending = list[Node](), list[Any](), list[Any]([node])
    while pending:
        factor = uncast(pending.pop())
        shape = tensor_type(factor).shape if isinstance(factor, Node) else ()
        if shape[-1:] in ((), (1,)) and (factor is not uncast(node) or factor.target is MUL):
            narrow.append(factor)
        elif factor.target in (MUL, aten.mul.Scalar):
            pending += factor.args[::-1]
        else:
            wide.append(factor)
    return wide or [node], narrow


def _product(draft: Draft, scores: list[Any], choices: Node) -> Node:
    """As [tokens, k, 1]."""
    shape = (*tensor_type(choices).shape, 1)
    tensors = sorted(
        (x for x in scores if isinstance(x, Node)), key=lambda x: tensor_type(x).shape != shape
    )
    numbers = [x for x in scores if not isinstance(x, Node)]
    if (
        not tensors
        or tensor_type(tensors[0]).shape != shape
        or not tensor_type(tensors[0]).dtype.is_floating_point
    ):
        tensors.insert(0, draft.emit(aten.ones.default, list(shape), dtype=torch.float32))
    return functools.reduce(
        functools.partial(draft.emit, MUL), [*tensors[1:], *numbers], tensors[0]
    )


def _middle(factors: list[Node]) -> _Middle | None:
    for factor in factors:
        rest = list(factors)
        rest.remove(factor)
        if not (found := _activated(factor, rest)) or len(rest) > 1:
            continue
        activation, g, options = found
        if not rest:
            return _Middle(activation, g, None, options)
        u = rest[0]
        if u.target is ADD and isinstance(u.args[1], int | float) and arguments(u)["alpha"] == 1:
            u, options["shift"] = uncast(operand(u)), float(u.args[1])
        (low, limit), bounds = _bounds(g), _bounds(u)
        if low is None and limit is not None and bounds == (-limit, limit):
            g, u, options["limit"] = uncast(operand(g)), uncast(operand(u)), float(limit)
        return _Middle(activation, g, u, options)
    return None


def _activated(factor: Node, rest: list[Node]) -> tuple[str, Node, dict[str, Any]] | None:
    """The activation and its input, if the factor is one, or is one with one of the `rest`. That
    one is then removed."""
    name = op_name(factor.target) if factor.op == "call_function" else ""
    inner = uncast(factor.args[0]) if name else factor
    if activation := activation_name(factor):
        return activation, inner, {}
    if (name == "square" or (name == "pow" and factor.args[1] == 2)) and activation_name(
        inner
    ) == "relu":
        return "squared_relu", uncast(operand(inner)), {}
    if name == "sigmoid":
        g, sharpness = constant_factor(inner) or (inner, 1)
        if (g := uncast(g)) in rest and sharpness > 0:
            rest.remove(g)
            return "silu", g, {"sharpness": float(sharpness)} if sharpness != 1 else {}
    return None


def _bounds(node: Node) -> tuple[Any, Any]:
    given = arguments(node) if node.target in (aten.clamp.default, aten.clamp_max.default) else {}
    return given.get("min"), given.get("max")


def _part(node: Node) -> tuple[Node, str | None]:
    """What it is one half of, and which half; or the node itself."""
    if is_item(node) and op_name((split := operand(node)).target) in SPLITS:
        parts = value_type(split)
        if isinstance(parts, tuple) and len(parts) == 2 and parts[0] == parts[1]:
            return uncast(operand(split)), ("first", "second")[item_index(node)]
    if node.target is aten.slice.Tensor:
        x, _, *bounds = arguments(node).values()
        width = tensor_type(x).shape[2]
        if (
            isinstance(width, int)
            and width % 2 == 0
            and all(isinstance(b, int | None) for b in bounds)
        ):
            columns = range(width)
            halves = columns[: width // 2], columns[width // 2 :], columns[::2], columns[1::2]
            if (own := columns[slice(*bounds)]) in halves:
                return uncast(x), list(_OTHER_HALF)[halves.index(own)]
    return node, None
