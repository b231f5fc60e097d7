from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from stepgraph._ir.body import Phase
from stepgraph._ir.builtin import global_norm
from stepgraph._ops.optim.gradients import clip_factor, scale
from stepgraph._rewrite.calls import explaining_calls
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
from stepgraph.passes._options import check_no_experts, check_number


@explaining_calls
@dataclass(frozen=True)
class ClipByGlobalNorm(Pass):
    """Multiply all gradients by min(1, max_norm / (norm + 1e-6)), with norm their joint L2 norm.

    Before AllReduce it clips each rank's own gradient, and before GradientMerge each run's.
    """

    max_norm: float

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.GRADIENT

    def __post_init__(self) -> None:
        check_number(self, "max_norm", positive=True)

    def rewrite(self, draft: Draft) -> None:
        if not draft._body.reduced:
            check_no_experts(draft._body, "A clip before AllReduce", "clip after AllReduce")
        norm = draft.emit(global_norm, *draft._norm_arguments())
        draft._report_norm(norm)
        factor = draft.emit(clip_factor, norm, self.max_norm)
        for name, gradient in draft.gradients.items():
            draft._set_gradient(name, draft.emit(scale, gradient, factor))
