from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import stepgraph as sg
from stepgraph.ir import Budget, Draft, Pass, Phase, StepgraphError
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count, check_number

_GIB = 2**30


@explaining_calls
@dataclass(frozen=True)
class FitMemory(Pass):
    """Keep each rank's GPU memory within a budget, and compute again what costs the least time.

    The program only records the budget. Lowering makes the plan, for the sizes and the kernels of
    each run. A budget that the example cannot meet is refused, with the least that it can.

    Args:
        gib: The budget.
        ranks: For how many ranks the example is checked.

    Example:
        >>> lean = program.apply(P.FitMemory(20))
    """

    gib: float
    _: dataclasses.KW_ONLY
    ranks: int = 1

    phase: ClassVar[Phase] = Phase.LAST
    provides: ClassVar[str] = "a memory budget"

    def __post_init__(self) -> None:
        check_number(self, "gib", positive=True, below=2**20)
        check_count(self, "ranks")

    def rewrite(self, draft: Draft) -> None:
        draft.body.budget = budget = Budget(math.ceil(self.gib * _GIB))
        # A program that is sharded over some ranks needs no telling of those.
        estimate = sg.estimate_memory(
            sg.Program(draft.body), ranks=self.ranks if self.ranks > 1 else None
        )
        least = _gib_text(estimate.peak_bytes)
        if estimate.peak_bytes > budget.nbytes:
            raise StepgraphError(
                f"The step cannot fit in {self.gib:g} GiB. The least that it can take is "
                f"{least} GiB:\n{estimate}",
                f"allow {least} GiB; or {'; or '.join(estimate.ways_to_fit(budget.nbytes))}",
            )
        draft.note(f"a step on the example takes {least} GiB")


def _gib_text(nbytes: int) -> str:
    """Rounded up, so that it will do as a budget."""
    digits = 2 if nbytes >= _GIB else 4
    return f"{math.ceil(nbytes / _GIB * 10**digits) / 10**digits:.{digits}f}"
