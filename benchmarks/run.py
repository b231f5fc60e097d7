"""Measures stepgraph, its unfused baseline and the peers side by side, on one GPU.

python -m benchmarks.run                      everything: results.json and chart.png in out/
python -m benchmarks.run bert --only stepgraph
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from .report import draw_chart, tables
from .workers import Job, run_together

_STEPS = ("resnet18", "bert", "gpt2", "bert-fp16", "bert-padded", "resnet50", "llama")
_UPDATES = ("resnet18", "bert", "bert-large")
_TIMED: list[Job] = [
    *((w, c) for w in _STEPS for c in ("stepgraph", "strongest_peer", "unfused")),
    *((w, "update") for w in _UPDATES),
    *(("bert", f"lengths_{c}") for c in ("stepgraph", "compiled", "eager")),
]
_CHECKS: list[Job] = [*((w, "check") for w in _STEPS), *((w, "check_update") for w in _UPDATES)]


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A function of contestants.py.")] = None,
    together: Annotated[int, typer.Option(min=1, help="Processes that set up at once.")] = 1,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("out"),
) -> None:
    """Time the workloads, and confirm with sg.compare that each timed program is right."""
    known = {name for job in _TIMED + _CHECKS for name in job}
    if unknown := {*(workloads or ()), *(only or ())} - known:
        raise typer.BadParameter(f"{sorted(unknown)} is not among {sorted(known)}")
    results: dict[str, Any] = {"together": together, "workloads": {}}
    failed = False
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # A comparison holds several float64 copies of the model.
        for phase, at_once in ((_TIMED, together), (_CHECKS, min(together, 3))):
            jobs = [(w, c) for w, c in phase if w in (workloads or known) and c in (only or known)]
            for first in range(0, len(jobs), at_once):
                for job, found in run_together(jobs[first : first + at_once], Path(scratch)):
                    failed |= found is None
                    results |= (found or {}).pop("machine", {})
                    for name, figures in (found or {}).items():
                        results["workloads"].setdefault(job[0], {}).setdefault(name, {}).update(
                            figures
                        )
                        failed |= figures.get("ok") is False
                    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(tables(results))
    draw_chart(results, out / "chart.png")
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
