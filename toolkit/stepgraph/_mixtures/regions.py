"""Which ops belong to the experts of a mixture that has the common form."""

from __future__ import annotations

from torch.fx import Node

from stepgraph._ir.builtin import grad
from stepgraph._ops.experts import expert_linear, expert_mlp, sum_choices
from stepgraph._ops.experts.parallel import gather_tokens, reduce_tokens
from stepgraph._ops.moe.expert_parallel import return_tokens, send_tokens
from stepgraph.ir import (
    Body,
    ancestors,
    info,
    is_computation,
    is_random,
    operand,
    reachable,
    tensor_type,
    value_type,
)

from .values import beneath


def expert_ops(end: Node) -> set[Node]:
    """Those between the first matmuls of a mixture and its `sum_choices`, all of these included."""
    choices = operand(end, 1)
    matmuls = [user for user in choices.users if user.target is expert_linear]
    before = _with_rows(end)
    return reachable(before.intersection(matmuls), lambda node: before.intersection(node.users))


def draws_of_experts(body: Body) -> list[Node]:
    """The random ops whose rows lie in another order than in the model's code."""
    ends = body.graph.find_nodes(op="call_function", target=sum_choices)
    masks = (n.kwargs.get("mask") for n in body.graph.nodes if n.target is expert_mlp)
    inside = [n for end in ends for n in _with_rows(end)]
    inside += [operand(beneath(mask)) for mask in masks if isinstance(mask, Node)]
    return [node for node in inside if is_computation(node) and is_random(node)]


def _with_rows(end: Node) -> set[Node]:
    def has_rows(node: Node) -> bool:
        found = value_type(node)
        first = found[0] if isinstance(found, tuple) else found
        return first is not None and first.shape[:-1] in (rows, (rows[0], 1))

    rows = tensor_type(operand(end, 1)).shape
    return reachable([end], lambda node: filter(has_rows, node.all_input_nodes))


def on_expert_ranks(body: Body) -> set[Node]:
    """The forward's ops that an expert's rank runs for the tokens of its whole group."""
    sent = (node for node in body.graph.nodes if node.target in (send_tokens, gather_tokens))
    ends = return_tokens, reduce_tokens, grad
    return reachable(sent, lambda node: (user for user in node.users if user.target not in ends))


def read_for_others(body: Body) -> set[str]:
    """The parameters that those ops read. Their gradients cover the tokens of other ranks."""
    inside = on_expert_ranks(body)
    ops = (node for node in inside if node.target not in (send_tokens, gather_tokens))
    sources = ancestors(x for node in ops for x in node.all_input_nodes if x not in inside)
    found = (body.variables.get(info(n).name) for n in sources if n.op == "placeholder")
    return {variable.source or variable.name for variable in found if variable}
