"""Constants that a pass computed ahead were rounded then, and float64 cannot undo that.

So for the logic test, a new constant that equals a value in the baseline becomes what that value
is in float64. One that equals none stays as it is, and shows as a difference.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call, plain_torch
from stepgraph._ir.nodes import Role, info, is_bind, literals
from stepgraph._ir.op import Op, is_random
from stepgraph._ir.sizes import Size
from stepgraph._ir.state.variables import Kind

_CPU = torch.device("cpu")


def unrounded_constants(candidate: Body, baseline: Body, wide_baseline: Body) -> dict[str, Tensor]:
    new = {
        name: value
        for name, value in candidate.values.items()
        if name in candidate.variables
        and candidate.variables[name].kind is Kind.CONSTANT
        and value.is_floating_point()
        and value is not baseline.values.get(name)
    }
    if not new:
        return {}
    rounded, exact = _fixed_values(baseline), _fixed_values(wide_baseline)
    return {
        name: exact[site].contiguous()
        for name, constant in new.items()
        for site, value in rounded.items()
        if value.dtype == constant.dtype and torch.equal(value, constant)
    }


def _fixed_values(body: Body) -> dict[str, Tensor]:
    """By site, each value of the forward that no feed, size, draw or saved state has a say in."""
    assigned, context = body.assigned(), Context(_CPU)
    values: dict[Node, Tensor] = {}
    for name, node in body.placeholders().items():
        variable = body.variables.get(name)
        private = variable and variable.kind in (Kind.CONSTANT, Kind.BUFFER) and not variable.keys
        if variable and private and name in body.values and name not in assigned:
            values[node] = body.values[name].to(variable.type.dtype)
    with plain_torch(_CPU):
        for node in body.graph.nodes:
            if all(n in values for n in node.all_input_nodes) and _can_be_folded(node):
                values[node] = call(node, values.__getitem__, context)
    return {info(node).site: x for node, x in values.items() if isinstance(x, Tensor)}


def _can_be_folded(node: Node) -> bool:
    if node.op == "placeholder" or is_bind(node) or info(node).role is not Role.FORWARD:
        return False
    needs_a_run = is_random(node) or (isinstance(node.target, Op) and node.target.takes_context)
    return not needs_a_run and not any(isinstance(literal, Size) for literal in literals(node))
