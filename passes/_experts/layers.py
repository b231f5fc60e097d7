"""The linear layers of experts in the common form, with their adapters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import Draft, arguments, op_name, operand, tensor_type, uncast
from stepgraph.ops import cast, expert_linear, expert_mlp
from stepgraph.passes._fusion.dense_layers import permutation
from stepgraph.passes._fusion.elementwise import ADD, MUL, constant_factor

aten = torch.ops.aten


@dataclass(frozen=True)
class Layer:
    """x @ (weights + scale * a @ b) + bias, with each choice's own."""

    x: Node
    weights: Node
    bias: Node | None
    a: Node | None = None
    b: Node | None = None
    scale: float = 1

    @staticmethod
    def at(node: Node, choices: Node) -> Layer | None:
        node = uncast(node)
        if node.target is expert_linear and node.args[1] is choices:
            x, _, weights, bias = arguments(node).values()
            return Layer(uncast(x), weights, bias)
        if not _is_sum(node):
            return None
        for side in 0, 1:
            term, scale = _unscaled(operand(node, 1 - side))
            base, high = Layer.at(operand(node, side), choices), Layer.at(term, choices)
            low = high and Layer.at(high.x, choices)
            if (
                base
                and high
                and low
                and low.x is base.x
                and not any((base.a, high.a, low.a, high.bias, low.bias))
            ):
                return Layer(base.x, base.weights, base.bias, low.weights, high.weights, scale)
        return None

    def operands(self, draft: Draft, dtype: torch.dtype) -> list[Any]:
        """The weights, the bias, a and b, the last times the scale."""
        b = draft.emit(MUL, self.b, self.scale) if self.b and self.scale != 1 else self.b
        return [x and narrowed(draft, x, dtype) for x in (self.weights, self.bias, self.a, b)]


def side_by_side(draft: Draft, first: Layer, second: Layer, dtype: torch.dtype) -> list[Any]:
    """The operands of one layer that gives the columns of both."""
    (w1, bias1, a1, b1), (w2, bias2, a2, b2) = (x.operands(draft, dtype) for x in (first, second))
    experts, _, width = tensor_type(w1).shape
    biases = [
        x or draft.emit(aten.zeros.default, [experts, width], dtype=dtype) for x in (bias1, bias2)
    ]
    lows = [a for a in (a1, a2) if a]
    highs = [
        draft.emit(aten.constant_pad_nd.default, b, pad)
        for b, pad in ((b1, [0, width]), (b2, [width, 0]))
        if b
    ]
    return [
        _joined(draft, w1, w2),
        draft.emit(aten.cat.default, biases, 1) if bias1 or bias2 else None,
        *(
            draft.emit(aten.cat.default, parts, dim) if lows else None
            for parts, dim in ((lows, 2), (highs, 1))
        ),
    ]


def _joined(draft: Draft, first: Node, second: Node) -> Node:
    """Transposed stacks of linear layers' weights are joined by one copy, or by none."""
    if not permutation(first) == permutation(second) == [0, 2, 1]:
        return draft.emit(aten.cat.default, [first, second], 2)
    parts = operand(first), operand(second)
    if all(part.target is aten.stack.default and arguments(part)["dim"] == 0 for part in parts):
        pairs = zip(*(arguments(part)["tensors"] for part in parts), strict=True)
        experts, depth, _ = tensor_type(first).shape
        rows = draft.emit(aten.cat.default, [matrix for pair in pairs for matrix in pair])
        whole = draft.emit(aten.reshape.default, rows, [experts, -1, depth])
    else:
        whole = draft.emit(aten.cat.default, list(parts), 1)
    return draft.emit(aten.permute.default, whole, [0, 2, 1])


def narrowed(draft: Draft, table: Node, dtype: torch.dtype) -> Node:
    """Cast before it is transposed or stacked, so that the optimizer's half copies can serve."""
    given, table = table, uncast(table)
    target: Any = table.target
    if permutation(table) or target in (aten.reshape.default, aten.stack.default):
        parts = {part: narrowed(draft, part, dtype) for part in table.all_input_nodes}
        if any(new is not old for old, new in parts.items()):
            return draft.emit(target, *map_arg(table.args, parts.__getitem__), **table.kwargs)
    for each in (given, table):
        if tensor_type(each).dtype == dtype:
            return each
    earlier = (user for user in table.users if user.target is cast and user.args[1] == dtype)
    return next(earlier, None) or draft.cast(table, dtype)


def as_join(draft: Draft, stack: Node) -> Node | None:
    """FuseOptimizer lays the weights of a `cat` end to end, which then needs no copy."""
    parts, dim = arguments(stack).values()
    readers = [r for user in stack.users for r in (user.users if permutation(user) else [user])]
    if dim or any(reader.target not in (expert_linear, expert_mlp) for reader in readers):
        return None
    whole = draft.emit(aten.cat.default, parts)
    return draft.emit(aten.reshape.default, whole, list(tensor_type(stack).shape))


def split_adapter(draft: Draft, node: Node) -> Node | None:
    """An adapter that the model adds to all experts' weights, as a product of its own.

    That saves a copy of the weights, and their whole gradient.
    """
    x, choices, weights, bias = arguments(node).values()
    table, flipped = _unflipped(weights)
    if not (found := _low_rank_sum(draft, table)):
        return None
    base, a, b, scale = found
    base, a, b = (_flipped(draft, each) for each in (base, b, a)) if flipped else (base, a, b)
    base, a, b = (narrowed(draft, each, tensor_type(x).dtype) for each in (base, a, b))
    y = draft.emit(expert_linear, x, choices, base, bias)
    low = draft.emit(expert_linear, x, choices, a, None)
    term = draft.emit(MUL, draft.emit(expert_linear, low, choices, b, None), scale)
    return draft.emit(ADD, split_adapter(draft, y) or y, term)


def _low_rank_sum(draft: Draft, node: Node) -> tuple[Node, Node, Node, float] | None:
    """w, a, b and s, if the node is w + s * a @ b."""
    shape, sums = tensor_type(node).shape, list[Any]()
    if node.target is aten.baddbmm.default and (given := arguments(node))["beta"] == 1:
        sums.append((given["self"], given["batch1"], given["batch2"], given["alpha"]))
    for side in (0, 1) if _is_sum(node) else ():
        product, scale = _unscaled(operand(node, 1 - side))
        if tensor_type(product).shape == shape and (factors := _factors(draft, product)):
            sums.append((operand(node, side), *factors, scale))
    for base, a, b, scale in sums:
        sizes: Any = *shape[1:], tensor_type(a).shape[2]
        if tensor_type(base).shape == shape and 2 * sizes[2] <= min(sizes[:2]):
            return base, a, b, scale
    return None


def _is_sum(node: Node) -> bool:
    return node.target is ADD and isinstance(node.args[1], Node) and arguments(node)["alpha"] == 1


def _factors(draft: Draft, product: Node) -> list[Node] | None:
    """Both as [experts, rows, columns], if it is a product of two matrices for each expert."""
    factors = product.all_input_nodes
    if product.target in (aten.bmm.default, aten.matmul.default):
        terms = ["eir", "ero", "eio"]
    elif product.target is aten.einsum.default:
        terms = str(product.args[0]).replace(" ", "").replace("->", ",").split(",")
    else:
        return None
    shapes = [tensor_type(factor).shape for factor in factors]
    if [*map(len, terms), *map(len, shapes)] != [3] * 5 or len(letters := set("".join(terms))) != 4:
        return None
    (expert, row, column), (rank,) = list(terms[2]), letters - set(terms[2])
    found = []
    for wanted in (expert + row + rank, expert + rank + column):
        for term, factor, shape in zip(terms, factors, shapes, strict=False):
            if (
                set(term) == set(wanted)
                and shape[term.index(expert)] == tensor_type(product).shape[0]
            ):
                found.append(
                    draft.emit(aten.permute.default, factor, list(map(term.index, wanted)))
                )
    return found if len(found) == 2 else None


def _unscaled(node: Node) -> tuple[Node, float]:
    node, scale = uncast(node), 1.0
    while found := constant_factor(node):
        node, scale = uncast(found[0]), scale * found[1]
    return node, scale


def _unflipped(table: Node) -> tuple[Node, bool]:
    table, flipped = uncast(table), False
    while permutation(table) == [0, 2, 1] or op_name(table.target) == "clone":
        table, flipped = uncast(operand(table)), flipped != bool(permutation(table))
    return table, flipped


def _flipped(draft: Draft, table: Node) -> Node:
    return draft.emit(aten.permute.default, table, [0, 2, 1])
