from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from stepgraph._ir.body import WEIGHT, Phase, Table
from stepgraph._ir.mesh import DATA, data_axis
from stepgraph._ir.nodes import annotate
from stepgraph._ops.optim.gradients import all_reduce, scale
from stepgraph._rewrite.calls import explaining_calls
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
from stepgraph.passes._options import check_flags

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True, kw_only=True)
class AllReduce(Pass):
    """Sum the gradients over the data ranks, or with `avg` take their mean. Free on one rank.

    The mean is weighted if Backward names a weight.
    """

    avg: bool = True

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.GRADIENT
    _provides: ClassVar[str] = "a reduction"

    def __post_init__(self) -> None:
        check_flags(self, "avg")

    def rewrite(self, draft: Draft) -> None:
        gradients, signals = draft.gradients, draft._tables[Table.SIGNALS]
        share = None
        if weight := signals.get(WEIGHT):
            total = signals[WEIGHT] = draft.emit(all_reduce, weight, DATA, False)
            if self.avg:
                some = draft.emit(aten.clamp_min.default, total, torch.finfo(torch.float32).tiny)
                share = annotate(draft.emit(aten.div.Tensor, weight, some), name="@share")
        for name, gradient in gradients.items():
            # A tensor that is split within the data ranks is summed over the holders of each part.
            axis = data_axis(draft._variable(name).split_axis)
            weighted = draft.emit(scale, gradient, share) if share else gradient
            draft._set_gradient(
                name, draft.emit(all_reduce, weighted, axis, self.avg and not share)
            )
        draft._body.reduced = True
