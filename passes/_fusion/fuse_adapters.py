from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    Draft,
    Pass,
    Phase,
    absorbing,
    arguments,
    is_float,
    is_precision_cast,
    items,
    op_name,
    operand,
    tensor_type,
)
from stepgraph.ops import cast
from stepgraph.passes._calls import explaining_calls

from .dense_layers import SPLITS, Dense, are_treated_alike, reshapes_rows, with_rows
from .elementwise import constant_factor, unwidened

aten = torch.ops.aten
_CUTS = (*SPLITS, "slice", "select", "unbind", "reshape", "permute", "transpose")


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
            draft.apply_rule(cast, _widen_parts)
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


def _widen_parts(draft: Draft, wide: Node) -> bool:
    """peft casts a layer's result to its base's dtype. If that is fp32, the cast would hide that
    the layer is cut into query, key and value, or into a gate and a value."""
    layer = Dense.at(_origin(wide))
    widens = tensor_type(operand(wide)).dtype in HALF_DTYPES and unwidened(wide) is not wide
    return bool(layer and layer.b) and widens and _widen_later(draft, wide)


def _widen_later(draft: Draft, wide: Node) -> bool:
    cuts = list(wide.users)
    if not all(op_name(cut.target) in _CUTS for cut in cuts):
        return False
    for cut in cuts:
        parts = list(items(cut).values()) or [cut]
        cut.replace_input_with(wide, operand(wide))
        for node in cut, *parts:
            draft.retype(node)
        for part in parts:
            with draft.before(part):
                draft.replace(part, later := draft.cast(part, tensor_type(wide).dtype))
            _widen_later(draft, later)
    return True


def _origin(x: Node) -> Node:
    while is_precision_cast(x) or reshapes_rows(x):
        x = operand(x)
    return x


def _width(node: Node) -> float:
    width = tensor_type(node).shape[-1]
    return width if isinstance(width, int) else float("nan")  # which is neither more nor less
