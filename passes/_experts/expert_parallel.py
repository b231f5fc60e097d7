from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from stepgraph.ir import (
    EXPERT,
    Draft,
    Pass,
    Phase,
    StepgraphError,
    ancestors,
    info,
    listing,
)
from stepgraph.ops import (
    expert_mlp,
    fused_moe_combine,
    fused_moe_route,
    grouped_matmul,
    moe_combine,
    own_experts,
    regroup,
    sum_choices,
)
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count

from .buffer_layers import BufferLayer
from .dealing import deal_out, refuse
from .gathered_layers import distribute, store_parts


@explaining_calls
@dataclass(frozen=True)
class ExpertParallel(Pass):
    """Deal the experts of every mixture out to groups of data ranks.

    Expert e lives on rank `e % size` of each group, with its gradient and optimizer state. Tokens
    travel there and back. State keeps its names, and reads whole on every rank.

    Args:
        size: The ranks in a group. It must divide the number of experts.

    Example:
        >>> layer = sg.nn.MoE(8, [nn.Linear(8, 8) for _ in range(4)])
        >>> mixture = sg.export(layer, {"x": batch["x"]}, fn=lambda layer, x: layer(x)[0])
        >>> mixture.apply(P.ExpertParallel(2)).op_counts()["send_tokens"]
        1
    """

    size: int

    phase: ClassVar[Phase] = Phase.FORWARD
    provides: ClassVar[str] = "an expert axis"

    def __post_init__(self) -> None:
        check_count(self, "size")

    def rewrite(self, draft: Draft) -> None:
        if self.size == 1:
            return
        draft.prune()
        if any(map(draft.calls, (fused_moe_combine, fused_moe_route, expert_mlp))):
            cause = "It cannot deal out the experts that FuseMoe has fused."
            raise StepgraphError(cause, "move ExpertParallel before FuseMoe")
        for node, reason in regroup(draft).items():
            if node.target is grouped_matmul:
                refuse(node, reason)
        buffers, others = draft.calls(moe_combine), draft.calls(sum_choices)
        if not (buffers or others):
            return
        draft.body.axes[EXPERT] = self.size
        state = [
            names for end in buffers for names in BufferLayer(draft, end, self.size).distribute()
        ]
        for end in others:
            distribute(draft, end, self.size)
        draft.prune()
        for names in state:
            deal_out(draft, names)
        tensors = len({*state}) + store_parts(draft, self.size)
        draft.prune()
        draft.note(
            f"{len(buffers + others)} layers, with {tensors} tensors of experts on each rank"
        )
        sources = ancestors(draft.calls(own_experts))
        if whole := [
            info(node).name
            for node in draft.step.nodes
            if node in sources and node.op == "placeholder"
        ]:
            draft.note(f"every rank keeps {listing(whole)} whole")
