"""What `sg.compare` returns."""

from __future__ import annotations

import json
import math

from .measures import Finding
from .trials import Outcome


class Report:
    """The verdict of a comparison. Print it to see the worst tensors and which kernels ran."""

    def __init__(self, outcome: Outcome, culprit: str | None) -> None:
        self._outcome, self._culprit = outcome, culprit

    @property
    def ok(self) -> bool:
        """Whether the program agrees with its baseline, in runs that exercised it."""
        return not self._outcome.diverged and not self._outcome.gaps

    @property
    def culprit(self) -> str | None:
        """The class name of the first pass that diverges, the back end's name, or None."""
        return self._culprit

    def to_json(self) -> str:
        """The verdict and the worst tensors, as JSON text."""
        outcome = self._outcome
        tensors = [
            vars(f) | {"ok": f.ok, "error": f.error if math.isfinite(f.error) else None}
            for f in _worst(outcome.findings)
        ]
        verdict = {"version": 1, "ok": self.ok, "culprit": self.culprit}
        return json.dumps(verdict | {"tensors": tensors, "problems": outcome.gaps}, indent=2)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        outcome = self._outcome
        verdict = "OK: the program agrees with its baseline"
        if outcome.diverged:
            verdict = "FAILED: the program differs from its baseline"
            verdict += f"; the culprit is {self.culprit}" if self.culprit else ""
        elif outcome.gaps:
            verdict = "FAILED: the comparison did not exercise the program"
        ranks = f"{outcome.ranks} ranks" if outcome.ranks > 1 else "1 rank"
        setting = f"{outcome.backend} back end, {outcome.device}, {ranks}"
        lines = [verdict, f"  {outcome.runs} runs, {outcome.updates} updates; {setting}"]
        lines += _table(_worst(outcome.findings))
        lines += [f"  {op}: {choice}" for op, choice in outcome.kernels.items()]
        lines += [f"  problem: {gap}" for gap in outcome.gaps]
        lines += [f"  note: {note}" for note in outcome.notes]
        return "\n".join(lines)

    __repr__ = __str__


def _worst(findings: list[Finding]) -> list[Finding]:
    """The worst tensor of each test and stage, and up to two more that fail."""
    by_stage: dict[tuple[str, str], dict[str, Finding]] = {(f.test, f.stage): {} for f in findings}
    for finding in sorted(findings, key=lambda finding: -finding.severity):
        shown = by_stage[finding.test, finding.stage]
        if not shown or (len(shown) < 3 and not finding.ok):
            shown.setdefault(finding.name, finding)
    return [finding for shown in by_stage.values() for finding in shown.values()]


def _table(findings: list[Finding]) -> list[str]:
    rows = [("test", "stage", "worst tensor", "run", "error", "allowed", "")] + [
        (
            f.test,
            f.stage,
            f.name,
            str(f.run + 1),
            f"{f.error:.1e}",
            f"{f.allowed:.1e}",
            "ok" if f.ok else "FAILED",
        )
        for f in findings
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return (
        ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if findings else []
    )
