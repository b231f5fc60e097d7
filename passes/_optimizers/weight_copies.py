"""Replaces the forward's casts of parameters by half-precision copies that the update writes."""

from __future__ import annotations

from torch.fx import Node

from stepgraph.ir import HALF_DTYPES, Draft, Table, grad_parts, items, operand, tensor_type
from stepgraph.ops import cast, grad


def read_half_copies(draft: Draft) -> int:
    """Returns how many casts were removed."""
    removed = 0
    for name in draft.body.parameters():
        parameter = draft.placeholder(name)
        for node in list(parameter.users):
            if node.target is cast and tensor_type(node).dtype in HALF_DTYPES:
                for backward in [u for u in node.users if u.target is grad and u.args[0] is node]:
                    _spell_out(draft, backward, parameter)
                node.replace_all_uses_with(draft.copy_in(name, tensor_type(node).dtype))
                draft.step.erase_node(node)
                removed += 1
    return removed


def _spell_out(draft: Draft, backward: Node, parameter: Node) -> None:
    """The gradient of a cast is a cast, which needs no tape."""
    (cotangent,) = grad_parts(backward)[1]
    with draft.before(backward):
        widened = draft.emit(cast, cotangent, tensor_type(parameter).dtype)
    for item in items(backward).values():
        draft.replace(item, widened)
        draft.step.erase_node(item)
    draft.step.erase_node(backward)


def unwidened(draft: Draft, name: str, gradient: Node) -> Node:
    """The half gradient that `gradient` is a cast of, if any: kernels widen as they read."""
    if gradient.target is not cast or tensor_type(operand(gradient)).dtype not in HALF_DTYPES:
        return gradient
    if draft.table(Table.RAW).get(name) is gradient:
        draft.table(Table.RAW)[name] = operand(gradient)
    return operand(gradient)
