from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from torch.fx import Node

from stepgraph._ir.body import Phase
from stepgraph._ir.builtin import cast
from stepgraph._ir.nodes import item_index, operand, tensor_type
from stepgraph._ir.op import Op
from stepgraph._ir.ordering import ancestors
from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.moe import moe_combine, moe_dispatch, moe_route
from stepgraph._ops.moe.expert_parallel import send_tokens
from stepgraph._ops.moe.fused_moe import (
    fused_moe_combine,
    fused_moe_dispatch,
    fused_moe_route,
    fused_moe_route_dispatch,
)
from stepgraph._rewrite.calls import explaining_calls
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass

from .expert_batches import batch_experts

_FUSED: dict[Any, Op] = {
    moe_route: fused_moe_route,
    moe_dispatch: fused_moe_dispatch,
    moe_combine: fused_moe_combine,
}


@explaining_calls
@dataclass(frozen=True)
class FuseMoe(Pass):
    """Route, dispatch and combine the tokens of `sg.nn.MoE` layers with CUDA kernels, and run the
    linear layers of experts that have one shape as batched matmuls."""

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        plain = [node for node in draft.step.nodes if node.target in _FUSED]
        if not plain:
            return
        layers = [node for node in plain if node.target is moe_combine]
        matmuls = [batch_experts(draft, layer) for layer in layers]
        for node in plain:
            node.target = _FUSED[node.target]
        draft.prune()
        for move in (send_tokens, fused_moe_dispatch):
            for node in list(draft.step.find_nodes(op="call_function", target=move)):
                _narrow_first(draft, move, node)
            draft.prune()
        for node in list(draft.step.find_nodes(op="call_function", target=fused_moe_dispatch)):
            _join_route(draft, node)
        draft.prune()
        draft.note(f"{len(layers)} layers fused, with {sum(matmuls)} batched matmuls")
        if apart := matmuls.count(0):
            draft.note(f"the experts of {apart} have no linear layer in common, and run one by one")


def _narrow_first(draft: Draft, move: Op, node: Node) -> None:
    """Cast the tokens before they are moved, which halves the traffic."""
    user, *others = node.users
    if others or user.target is not cast or tensor_type(user).dtype not in HALF_DTYPES:
        return
    with draft.before(node):
        tokens = draft._cast(operand(node), tensor_type(user).dtype)
        draft.replace(user, draft.emit(move, tokens, *node.args[1:]))


def _join_route(draft: Draft, dispatch: Node) -> None:
    """Make one op of a route and its dispatch, whose traffic then hides the route's latency."""
    tokens, route = operand(dispatch), operand(operand(dispatch, 1))
    if route.target is not fused_moe_route or route in ancestors([tokens]):
        return
    logits, capacity = route.args
    with draft.before(dispatch):
        *results, buffer = draft.emit_many(
            fused_moe_route_dispatch, logits, tokens, capacity, **route.kwargs
        )
    for item in list(route.users):
        draft.replace(item, results[item_index(item)])
    draft.replace(dispatch, buffer)
