"""What the runs of one test have shown so far, and what they have left unexercised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import listing
from stepgraph._ir.state.variables import SKIPPED

from .jobs import Outcome
from .measures import Sample, Stage
from .tolerances import Logic, Test

# The first update hides wrong betas and bias corrections; a CUDA graph starts at the second run.
UPDATES = 3
_MOST_LONE_OVERFLOWS = 5  # windows in which the candidate overflows and the baseline does not


class Tally:
    """Collective under torch.distributed: the ranks agree on all but their samples and faults."""

    def __init__(self, test: Test, candidate: Body, baseline: Body) -> None:
        self._test, self._candidate, self._baseline = test, candidate, baseline
        self.samples: list[Sample] = []
        self.faults: list[str] = []
        self.runs = self.updates = self.overflows = self._lone_overflows = 0
        self.failed = self._saw_gradients = False

    @property
    def is_exercised(self) -> bool:
        updated = self.updates >= UPDATES or SKIPPED not in self._candidate.variables
        return updated and (self._saw_gradients or not self._candidate.table(Table.RAW))

    def take(self, samples: Sequence[Sample], *, scaled: bool = False) -> None:
        """One run's samples. `scaled` says that its loss had a scale above 1."""
        gradients = [sample for sample in samples if sample.stage is Stage.GRADIENT]
        ours, theirs = (any(sample.nonfinite[i] for sample in gradients) for i in (0, 1))
        overflowed = scaled and (ours or theirs)
        if overflowed:  # that is how a loss scale finds its level, and says nothing
            samples = [sample for sample in samples if sample.stage is not Stage.GRADIENT]
            self._lone_overflows += not theirs
        if self._lone_overflows >= _MOST_LONE_OVERFLOWS * self._candidate.every:
            self.faults.append(
                "the program's gradients keep overflowing where the baseline's do not"
            )
        self.samples += samples
        telling = not (ours or theirs) and any(sample.size for sample in gradients)
        failed = bool(self.faults) or self._test.has_failed(samples)
        flags = [
            any(flag) for flag in zip(*from_all_ranks((failed, telling, overflowed)), strict=True)
        ]
        self.failed |= flags[0]
        self._saw_gradients |= flags[1]
        self.overflows += flags[2]

    def report_gaps(self, outcome: Outcome) -> None:
        of_ranks = zip(*from_all_ranks((self._unseen(), self._zeros())), strict=True)
        unseen, zeros = (set.intersection(*names) for names in of_ranks)
        gaps = []
        if self._candidate.table(Table.RAW) and not self._saw_gradients:
            gaps.append(f"in {self.runs} runs, the gradients were always zero or not finite")
        elif not self.is_exercised:
            gaps.append(f"in {self.runs} runs, only {self.updates} of {UPDATES} updates applied")
        elif zeros and not isinstance(self._test, Logic):
            outcome.notes.append(
                f"these gradients were zero in every run: {listing(sorted(zeros))}"
            )
        if names := sorted(name for name in unseen if "@" not in name or not gaps):
            gaps.append(f"{listing(names)} had no finite element in any run, on either side")
        if not any(s.count and s.stage is not Stage.START for s in self.samples):
            gaps.append("the programs have no results")
        outcome.gaps += gaps

    def _unseen(self) -> set[str]:
        """Results that never had a finite element, and so agree whatever the programs do."""
        assigned = self._baseline.assigned()
        kept = (s for s in self.samples if s.stage is Stage.STATE and s.name in assigned)
        outputs = (s for s in self.samples if s.stage is Stage.OUTPUT)
        results = [s for s in (*outputs, *kept) if s.count]
        return {s.name for s in results} - {s.name for s in results if s.nonfinite[1] < s.count}

    def _zeros(self) -> set[str]:
        gradients = [sample for sample in self.samples if sample.stage is Stage.GRADIENT]
        return {s.name for s in gradients} - {s.name for s in gradients if s.size}


def from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered
