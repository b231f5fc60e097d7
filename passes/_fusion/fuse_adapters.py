from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    absorbing,
    arguments,
    is_float,
    is_precision_cast,
    operand,
    tensor_type,
)
from stepgraph.passes._calls import explaining_calls

from .dense_layers import Dense, are_treated_alike, reshapes_rows, with_rows
from .elementwise import constant_factor

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class FuseAdapters(Pass):
    """Make a linear layer and the low-rank adapter that is added to it, as in LoRA, one layer.

    The other fusions then treat it like any linear layer, so this pass goes before them::

        y = linear(x, W) + s * linear(linear(x, A), B)      # becomes
        y = adapted_linear(x, W, None, A, s * B)

    Example:
        >>> lora = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 2, False), nn.Linear(2, 8, False)])
        >>> adapted = sg.export(lora, {"x": batch["x"]}, fn=lambda m, x: m[0](x) + m[2](m[1](x)))
        >>> adapted.apply(P.FuseAdapters()).op_counts()["adapted_linear"]
        1
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        outcome = draft.apply_rule(aten.add.Tensor, _fuse, layer="adapter")
        if outcome.rewritten:
            draft.note(f"{outcome.rewritten} adapters")
        for reason in sorted(set(outcome.declined.values())):
            draft.note(f"an adapter is left alone where {reason}")


def _fuse(draft: Draft, total: Node) -> Node | str | None:
    terms, alpha = total.args[:2], arguments(total)["alpha"]
    shape = tensor_type(total).shape
    if not all(
        is_float(t) and isinstance(t, Node) and tensor_type(t).shape == shape for t in terms
    ):
        return None
    for side in 0, 1:
        base, plain = scaled_layer(operand(total, side), alpha if side else 1)
        up, scale = scaled_layer(operand(total, 1 - side), 1 if side else alpha)
        if not (base and up) or base == up or plain != 1 or up.bias:
            continue
        down, scale = scaled_layer(up.x, scale)
        if down and not down.bias and _width(up.x) < min(_width(base.x), _width(total)):
            return _adapted(draft, total, base, down, up, scale)
    return None


def scaled_layer(node: Node, scale: float) -> tuple[Dense | None, float]:
    """The plain layer whose result reaches `node` alone, and `scale` times its factor there."""
    while len(node.users) == 1:
        if step := constant_factor(node):
            node, scale = step[0], scale * step[1]
        elif is_precision_cast(node) or reshapes_rows(node):
            node = operand(node)
        else:
            layer = Dense.at(node)
            return (None if layer and layer.b else layer), scale
    return None, scale


def _adapted(
    draft: Draft, total: Node, base: Dense, down: Dense, up: Dense, scale: float
) -> Node | str:
    nodes = base.node, down.node, up.node, total
    if len({tensor_type(node).dtype for node in nodes[:3]}) > 1:
        return "its dtype is not its layer's"
    if not (down.is_plain and up.is_plain):
        return "it has float8 operands itself"
    if not are_treated_alike(*nodes):
        return "autocast or a checkpoint sets it apart from its layer"
    rows, b = tensor_type(total).shape[:-1], up.linear_weight(draft)
    b = b if scale == 1 else draft.emit(aten.mul.Tensor, b, scale)
    layer = with_rows(draft, base.x, rows), base.linear_weight(draft), base.bias
    if _origin(base.x) is _origin(down.x):
        fused = draft.emit(base.adapted_op, *layer, down.linear_weight(draft), b)
    else:
        fused = draft.emit(base.adapted_op, *layer, None, b, with_rows(draft, down.node, rows))
    return draft.cast(absorbing(fused, nodes), tensor_type(total).dtype)


def _origin(x: Node) -> Node:
    while is_precision_cast(x) or reshapes_rows(x):
        x = operand(x)
    return x


def _width(node: Node) -> float:
    width = tensor_type(node).shape[-1]
    return width if isinstance(width, int) else float("nan")  # which is neither more nor less
