"""What is to be compared, and what came of it. Both travel between processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from stepgraph._ir.body import Body

from .batches import Batch
from .locating import Divergence
from .tolerances import Finding


@dataclass(frozen=True)
class Job:
    candidate: Body
    baseline: Body
    batches: Sequence[Batch]
    device: str | None
    backend: str
    rtol: float | None
    own_baseline: bool  # rather than another program that the user gave
    logic_only: bool = False
    locate: bool = False  # watch every value, to find the first that diverges


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # differences that are not a tensor's distance
    gaps: list[str] = field(default_factory=list)  # what could not be exercised; each fails it
    notes: list[str] = field(default_factory=list)
    kernels: dict[str, str] = field(default_factory=dict)
    divergence: Divergence | None = None
    culprit: str | None = None  # if a test has named one by itself
    test: str = ""  # the last that ran
    backend: str = "reference"
    device: str = ""
    ranks: int = 1
    runs: int = 0
    updates: int = 0

    @property
    def diverged(self) -> bool:
        return bool(self.faults) or not all(finding.ok for finding in self.findings)
