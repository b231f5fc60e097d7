from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from stepgraph.ir import DATA, WEIGHT, Draft, Pass, Phase, Table, annotate, data_axis
from stepgraph.ops import all_reduce, scale
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_flags

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True, kw_only=True)
class AllReduce(Pass):
    """Reduce the gradients over the data ranks. It costs nothing on one rank.

    Args:
        avg: Take their mean, weighted if Backward has a weight, and not their sum.

    Example:
        >>> step = forward.apply(P.Backward(), P.AllReduce(), P.Sgd(0.1))
    """

    avg: bool = True

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.GRADIENT
    requires: ClassVar[tuple[str, ...]] = ("gradients",)
    provides: ClassVar[str] = "a reduction"

    def __post_init__(self) -> None:
        check_flags(self, "avg")

    def rewrite(self, draft: Draft) -> None:
        gradients, signals = draft.gradients, draft.table(Table.SIGNALS)
        share = None
        if weight := signals.get(WEIGHT):
            total = signals[WEIGHT] = draft.emit(all_reduce, weight, DATA, False)
            if self.avg:
                some = draft.emit(aten.clamp_min.default, total, torch.finfo(torch.float32).tiny)
                share = annotate(draft.emit(aten.div.Tensor, weight, some), name="@share")
        for name, gradient in gradients.items():
            # A tensor that is split within the data ranks is summed over the holders of each part.
            axis = data_axis(draft.variable(name).split_axis)
            weighted = draft.emit(scale, gradient, share) if share else gradient
            gradients[name] = draft.emit(all_reduce, weighted, axis, self.avg and not share)
        if reached := draft.table(Table.REACHED):  # on any rank, as in DistributedDataParallel
            ones = draft.cast(next(iter(reached.values())), torch.float32)
            anywhere = draft.emit(aten.gt.Scalar, draft.emit(all_reduce, ones, DATA, False), 0)
            reached.update(dict.fromkeys(reached, anywhere))
        draft.body.reduced = True
