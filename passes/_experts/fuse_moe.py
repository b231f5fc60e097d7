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
    expert_linear,
    fused_moe_combine,
    fused_moe_dispatch,
    fused_moe_route,
    fused_moe_route_dispatch,
    gather_tokens,
    moe_combine,
    moe_dispatch,
    moe_route,
    regroup,
    regroup_buffers,
    send_tokens,
    sum_choices,
)
from stepgraph.passes._calls import explaining_calls

from .layers import as_join, narrowed, split_adapter
from .mlps import fuse_mlp

_FUSED: dict[Any, Op] = {
    moe_route: fused_moe_route,
    moe_dispatch: fused_moe_dispatch,
    moe_combine: fused_moe_combine,
}


@explaining_calls
@dataclass(frozen=True)
class FuseMoe(Pass):
    """Make one op of each mixture's experts, if they are MLPs of one shape.

    The choices and their scores may come from any router, which stays as it is. Other experts that
    work row by row keep a grouped matmul for each layer, and the rest run one by one.

    Example:
        >>> experts = [nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(2)]
        >>> mixture = sg.export(sg.nn.MoE(8, experts), {"x": batch["x"]}, fn=lambda m, x: m(x)[0])
        >>> mixture.apply(P.FuseMoe()).op_counts()["expert_mlp"]
        1
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        apart = regroup(draft) | regroup_buffers(draft)
        for node, reason in apart.items():
            draft.declined(node, "experts", reason)
        draft.apply_rule(expert_linear, split_adapter)
        outcome = draft.apply_rule(sum_choices, fuse_mlp, layer="experts")
        draft.apply_rule(expert_linear, _narrow_weights)
        draft.apply_rule("stack", as_join)
        for node in draft.step.nodes:
            node.target = _FUSED.get(node.target, node.target)
        draft.apply_rule((send_tokens, gather_tokens), _narrow_first)
        draft.apply_rule(fused_moe_dispatch, _narrow_first)
        draft.apply_rule(fused_moe_dispatch, _join_route)
        if outcome.rewritten:
            draft.note(f"{outcome.rewritten} layers fused")
        for reason in sorted(set(outcome.declined.values())):
            draft.note(f"grouped matmuls serve where {reason}")
        for reason in sorted(set(apart.values())):
            draft.note(f"experts stay as they are where {reason}")


def _narrow_weights(draft: Draft, layer: Node) -> bool:
    before = layer.args
    for position, table in enumerate(layer.args[2:], 2):
        if isinstance(table, Node):
            layer.update_arg(position, narrowed(draft, table, tensor_type(table).dtype))
    return layer.args != before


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
