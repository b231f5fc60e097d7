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

_TARGETS = ("resnet18", "bert", "gpt2")
_STEPS = (*_TARGETS, "bert-fp16", "bert-padded", "llama", "resnet50", "vit")
_UPDATES = ("resnet18", "bert", "bert-large")
_LENGTHS = ("check_lengths", "lengths_stepgraph", "lengths_compiled", "lengths_eager")
# Jobs that take about as long to set up, and the most of them that fit into 80 GB together.
_PHASES: list[tuple[list[Job], int]] = [
    ([(w, c) for w in _STEPS for c in ("stepgraph", "strongest_peer")], 16),
    ([(w, "unfused") for w in _TARGETS] + [(w, "update") for w in _UPDATES], 6),
    ([(w, "check") for w in _STEPS] + [(w, "check_update") for w in _UPDATES], 5),
    ([("bert", c) for c in _LENGTHS], 4),
]


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A function of contestants.py.")] = None,
    together: Annotated[int, typer.Option(min=1, help="Processes that set up at once.")] = 1,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("out"),
) -> None:
    """Time the workloads, and confirm with sg.compare that each timed program is right."""
    known = {name for phase, _ in _PHASES for job in phase for name in job}
    if unknown := {*(workloads or ()), *(only or ())} - known:
        raise typer.BadParameter(f"{sorted(unknown)} is not among {sorted(known)}")
    results: dict[str, Any] = {"together": together, "workloads": {}}
    failed = False
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for phase, most in _PHASES:
            at_once = min(together, most)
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
