from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from stepgraph.ir import Draft, Pass, Phase
from stepgraph.ops import clip_factor, scale
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_no_experts, check_number


@explaining_calls
@dataclass(frozen=True)
class ClipByGlobalNorm(Pass):
    """Multiply all gradients by `min(1, max_norm / (norm + 1e-6))`, with norm their joint L2 norm.

    Before AllReduce it clips each rank's own gradient, and before GradientMerge each run's.

    Args:
        max_norm: The largest norm that passes unchanged. `@grad_norm` reports the norm.

    Example:
        >>> exe = sg.Executor(forward.apply(P.Backward(), P.ClipByGlobalNorm(1.0), P.Sgd(0.1)))
        >>> norm = exe.run(batch, ["@grad_norm"])["@grad_norm"]
    """

    max_norm: float

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.GRADIENT
    requires: ClassVar[tuple[str, ...]] = ("gradients",)

    def __post_init__(self) -> None:
        check_number(self, "max_norm", positive=True)

    def rewrite(self, draft: Draft) -> None:
        if not draft.body.reduced:
            check_no_experts(draft.body, "A clip before AllReduce", "clip after AllReduce")
        factor = draft.emit(clip_factor, draft.gradient_norm(), self.max_norm)
        for name, gradient in draft.gradients.items():
            draft.gradients[name] = draft.emit(scale, gradient, factor)
