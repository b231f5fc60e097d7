"""What `sg.compare` returns: a table for people, and JSON for CI."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from stepgraph._ir.errors import listing

from .jobs import Outcome
from .locating import Divergence
from .measures import Stage
from .tolerances import Finding, Rounding

_JSON_VERSION = 1
_VACUOUS = 1.0  # with this much allowed, a tensor of zeros would pass
_MOST_FAILURES = 3  # shown for each test and stage


class Report:
    """The verdict of a comparison. Print it to see the worst tensors and which kernels ran.

    Example:
        >>> report = sg.compare(forward.apply(P.FuseLinears()))
        >>> report.ok, report.culprit
        (True, None)
    """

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

    @property
    def first_divergence(self) -> Divergence | None:
        """The first tensor that differs, with its `name`, `op`, `module`, `source` and `run`."""
        return self._outcome.divergence

    def to_json(self) -> str:
        """All that printing shows, as JSON text. An error that is not finite is null."""
        outcome, first = self._outcome, self.first_divergence
        setting = ("backend", "device", "ranks", "runs", "updates")
        fields = {
            "version": _JSON_VERSION,
            "ok": self.ok,
            "culprit": self.culprit,
            "first_divergence": dataclasses.asdict(first) if first else None,
            **{name: getattr(outcome, name) for name in setting},
            "tensors": [_as_json(finding) for finding in _worst(outcome.findings)],
            "kernels": outcome.kernels,
            "problems": outcome.faults + outcome.gaps,
            "notes": self._notes(),
        }
        return json.dumps(fields, indent=2, allow_nan=False)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        outcome = self._outcome
        lines = [f"first divergence: {outcome.divergence}"] if outcome.divergence else []
        lines += [f"problem: {problem}" for problem in outcome.faults + outcome.gaps]
        counts = f"{_counted(outcome.runs, 'run')}, {_counted(outcome.updates, 'update')}"
        setting = f"{outcome.backend} back end, {outcome.device}, {_counted(outcome.ranks, 'rank')}"
        lines += [f"{counts}; {setting}", *_table(_worst(outcome.findings), outcome.ranks)]
        lines += [f"{op}: {choice}" for op, choice in outcome.kernels.items()]
        lines += [f"note: {note}" for note in self._notes()]
        return "\n  ".join([self._verdict(), *lines])

    __repr__ = __str__

    def _verdict(self) -> str:
        if self._outcome.diverged:
            blame = f"; the culprit is {self.culprit}" if self.culprit else ""
            return f"FAILED: the program differs from its baseline{blame}"
        if self._outcome.gaps:
            return "FAILED: the comparison did not exercise the program"
        return "OK: the program agrees with its baseline"

    def _notes(self) -> list[str]:
        findings = self._outcome.findings
        flipped = dict.fromkeys(f.name for f in findings if f.flipped)
        rounded = [f for f in findings if f.test == Rounding.name]
        judged = {(f.stage.is_state or f.stage, f.name) for f in rounded if f.allowed < _VACUOUS}
        noisy = dict.fromkeys(
            f.name for f in rounded if (f.stage.is_state or f.stage, f.name) not in judged
        )
        remarks = {
            "in a minority of runs, rounding flipped a branch that moves": flipped,
            "the baseline's own rounding is so large that only the logic test vouches for": noisy,
        }
        notes = [f"{remark} {listing(names, 3)}" for remark, names in remarks.items() if names]
        return self._outcome.notes + notes


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _worst(findings: list[Finding]) -> list[Finding]:
    """The worst tensor of each test and stage, and a few more that fail."""
    tests = dict.fromkeys(finding.test for finding in findings)
    shown: dict[tuple[str, Stage], dict[str, Finding]] = {(t, s): {} for t in tests for s in Stage}
    for finding in sorted(findings, key=lambda finding: (finding.ok, -finding.severity)):
        rows = shown[finding.test, finding.stage]
        if finding.stage is Stage.START and finding.ok and not finding.error:
            continue
        if not rows or (len(rows) < _MOST_FAILURES and not finding.ok):
            rows.setdefault(finding.name.removesuffix("@GRAD"), finding)
    return [finding for rows in shown.values() for finding in rows.values()]


def _as_json(finding: Finding) -> dict[str, Any]:
    place = {name: getattr(finding, name) for name in ("test", "stage", "name", "run", "rank")}
    numbers = {"error": finding.error, "allowed": finding.allowed}
    return (
        place
        | {n: x if math.isfinite(x) else None for n, x in numbers.items()}
        | {"ok": finding.ok}
    )


def _table(findings: list[Finding], ranks: int) -> list[str]:
    rows = [("test", "stage", "worst tensor", "run", "error", "allowed", "")]
    for f in findings:
        name = f"{f.name} on rank {f.rank}" if ranks > 1 else f.name
        verdict = "flipped" if f.flipped else "ok" if f.ok else "FAILED"
        numbers = str(f.run), f"{f.error:.1e}", f"{f.allowed:.1e}"
        rows.append((f.test, f.stage.value, name, *numbers, verdict))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if findings else []
