from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    Role,
    Shard,
    StepgraphError,
    Table,
    TensorType,
    gradient_name,
)
from stepgraph.ops import take_part
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_no_experts

from .backward import provide_gradient, trained_readers


@explaining_calls
@dataclass(frozen=True)
class FeedGradients(Pass):
    """Instead of Backward: drop the forward ops, and make each `NAME@GRAD` a feed.

    What remains is the update alone, to test or to time. Gradients are fed in the model's dtypes,
    free of any loss scale.

    Example:
        >>> "0.bias@GRAD" in forward.apply(P.FeedGradients(), P.AdamW(1e-3)).feeds
        True
    """

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.BACKWARD
    provides: ClassVar[str] = "gradients"

    def rewrite(self, draft: Draft) -> None:
        check_no_experts(draft.body, "Feeding gradients", "leave ExpertParallel out")
        body, readers = draft.body, trained_readers(draft)
        if not readers:
            raise StepgraphError("No parameter is trained.", "set requires_grad before the export")
        # As with Backward, a parameter that the forward never reads gets no gradient. A model
        # that reads none is a mere holder of parameters, and then they all do.
        used = [name for name, nodes in readers.items() if any(node.users for node in nodes)]
        for table in (Table.OUTPUTS, Table.CHECKS, Table.REACHED, Table.SIZES, Table.WRITES):
            draft.table(table).clear()
        draft.prune()
        body.feeds, body.example, body.dims, body.conditions = {}, {}, {}, ()
        for name in used or readers:
            variable = body.variables[name]
            whole = TensorType(variable.model_dtype or variable.type.dtype, variable.whole_shape)
            fed = draft.add_feed(gradient_name(name), whole)
            if split := variable.placements.find(Shard):
                with draft.emitting(Role.BACKWARD):
                    fed = draft.emit(take_part, fed, split.dim, split.block)
            provide_gradient(draft, name, [fed])
        draft.note(f"{len(body.feeds)} gradients are fed")
