"""Replaces the forward's casts of parameters by half-precision copies that the update writes."""

from __future__ import annotations

from torch.fx import Node

from stepgraph._ir.body import Table
from stepgraph._ir.builtin import cast, grad
from stepgraph._ir.nodes import grad_parts, items, operand, tensor_type
from stepgraph._ir.types import HALF_DTYPES
from stepgraph._rewrite.draft import Draft


def read_half_copies(draft: Draft) -> int:
    """Returns how many casts were removed."""
    removed = 0
    for name in draft._body.parameters():
        parameter = draft._placeholder(name)
        for node in list(parameter.users):
            if node.target is cast and tensor_type(node).dtype in HALF_DTYPES:
                for backward in [u for u in node.users if u.target is grad and u.args[0] is node]:
                    _spell_out(draft, backward, parameter)
                node.replace_all_uses_with(draft._copy_in(name, tensor_type(node).dtype))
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
    if draft._tables[Table.RAW].get(name) is gradient:
        draft._tables[Table.RAW][name] = operand(gradient)
    return operand(gradient)
