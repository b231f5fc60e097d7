from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    Draft,
    Op,
    Pass,
    Phase,
    ancestors,
    item_index,
    operand,
    tensor_type,
)
from stepgraph.ops import (
    cast,
    fused_moe_combine,
    fused_moe_dispatch,
    fused_moe_route,
    fused_moe_route_dispatch,
    moe_combine,
    moe_dispatch,
    moe_route,
    send_tokens,
)
from stepgraph.passes._calls import explaining_calls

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
        for layer, count in zip(layers, matmuls, strict=True):
            if count:
                draft.fused(layer, "experts", fused_moe_combine)
            else:
                draft.declined(layer, "experts", "its experts have no linear layer in common")
        for node in plain:
            node.target = _FUSED[node.target]
        draft.prune()
        draft.apply_rule(send_tokens, _narrow_first)
        draft.apply_rule(fused_moe_dispatch, _narrow_first)
        draft.apply_rule(fused_moe_dispatch, _join_route)
        draft.note(f"{len(layers)} layers fused, with {sum(matmuls)} batched matmuls")
        if apart := matmuls.count(0):
            draft.note(f"the experts of {apart} have no linear layer in common, and run one by one")


def _narrow_first(draft: Draft, move: Node) -> bool:
    """Cast the tokens before they are moved, which halves the traffic."""
    user, *others = move.users
    if others or user.target is not cast or tensor_type(user).dtype not in HALF_DTYPES:
        return False
    assert isinstance(move.target, Op)
    tokens = draft.cast(operand(move), tensor_type(user).dtype)
    draft.replace(user, draft.emit(move.target, tokens, *move.args[1:]))
    return True


def _join_route(draft: Draft, dispatch: Node) -> Node | None:
    """Make one op of a route and its dispatch, whose traffic then hides the route's latency."""
    tokens, route = operand(dispatch), operand(operand(dispatch, 1))
    if route.target is not fused_moe_route or route in ancestors([tokens]):
        return None
    logits, capacity = route.args
    *results, buffer = draft.emit_many(
        fused_moe_route_dispatch, logits, tokens, capacity, **route.kwargs
    )
    for item in list(route.users):
        draft.replace(item, results[item_index(item)])
    return buffer
