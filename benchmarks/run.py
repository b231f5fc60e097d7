"""Measures stepgraph and its peers side by side, on one GPU.

python -m benchmarks.run        the standard workloads; the results go to out/
python -m benchmarks.run llama-1b dit --only stepgraph --layers 2 --profile
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from .agreement import judge
from .report import draw_chart, profiles, tables
from .workers import Contest, Job, Pool, locked
from .workloads import STANDARD, WORKLOADS

# Each with its memory as a multiple of the workload's.
_STANDARD = {"stepgraph": 1, "peer": 1, "check": 2, "liger": 1}
_STEPS = _STANDARD | {"no_hopper": 1, "unfused": 4, "cached": 1}
_UPDATES = {"update": 2, "check_update": 5}
_LENGTHS = {"lengths_stepgraph": 2, "lengths_compiled": 2, "lengths_eager": 2, "check_lengths": 5}
_CONTESTANTS = _STEPS | _UPDATES | _LENGTHS
_PRELOAD = ["benchmarks.preload"]
_PROFILED = ("stepgraph", "peer", "liger", "no_hopper")


def _contest(name: str, contestant: str, layers: int | None, profile: bool) -> Contest:
    module = "contestants" if contestant in _STEPS else "special_contestants"
    contest = getattr(importlib.import_module(f"benchmarks.{module}"), contestant)
    torch.backends.cudnn.benchmark = True  # for every contestant alike
    workload = WORKLOADS[name].with_layers(layers or WORKLOADS[name].layers)
    options = {"profile": profile} if contestant in _PROFILED else {}
    figures = yield from contest(workload, **options)
    return figures | {"machine": {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}}


def _job(name: str, contestant: str, layers: int | None, profile: bool) -> Job:
    workload = WORKLOADS[name].with_layers(layers or WORKLOADS[name].layers)
    times = 1 if contestant == "check" and workload.decoder else _CONTESTANTS[contestant]
    times = max(
        times, workload.exporting if contestant in ("stepgraph", "no_hopper", "cached") else 0
    )
    return Job(
        f"{name}+{contestant}",
        partial(_contest, name, contestant, layers, profile),
        times * workload.gigabytes[1],
        f"{name}+stepgraph" if contestant == "cached" else "",
    )


def _rank(name: str, contestant: str) -> int:
    """A whole model under torch.compile takes longest, so it begins first. A decoder's two sides
    set up at the same time, and so under the same load."""
    slow = contestant == "peer" and not WORKLOADS[name].decoder
    return 0 if slow else {"stepgraph": 1, "peer": 1, "no_hopper": 3, "liger": 4}.get(contestant, 2)


def _applies(name: str, contestant: str) -> bool:
    if contestant in _LENGTHS:
        return name == "bert"
    return contestant != "liger" or WORKLOADS[name].decoder


def record(row: dict[str, Any], samples: dict[str, Any], found: dict[str, Any]) -> None:
    """Add a job's figures to its workload's, and judge the samples once eager's is there."""
    for contestant, figures in found.items():
        if "sample" in figures:
            samples[contestant] = figures.pop("sample")
        row.setdefault(contestant, {}).update(figures)
    for contestant in samples.keys() - {"eager"} if "eager" in samples else ():
        row[contestant] |= judge(samples[contestant], samples["eager"])


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="By default, the standard.")] = None,
    only: Annotated[list[str] | None, typer.Option(help=", ".join(_CONTESTANTS))] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Build at most this many.")] = None,
    profile: Annotated[bool, typer.Option(help="Also list each step's kernels.")] = False,
    together: Annotated[int, typer.Option(min=1, help="Processes at once.")] = os.cpu_count() or 1,
    memory: Annotated[float, typer.Option(min=1, help="The GiB that they may share.")] = 78,
    lock: Annotated[Path | None, typer.Option(help="A file to lock while timing.")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("out"),
) -> None:
    """Time the workloads, and confirm that each timed program is right."""
    for given, known in ((workloads, WORKLOADS), (only, _CONTESTANTS)):
        if unknown := set(given or ()) - set(known):
            raise typer.BadParameter(f"{sorted(unknown)} is not among {list(known)}")
    names = workloads or list(STANDARD)
    chosen = [contestant for contestant in _CONTESTANTS if contestant in (only or _STANDARD)]
    # A start from the cache waits for the one that fills it.
    phases = [[c for c in chosen if (c == "cached") == late] for late in (False, True)]
    rows: dict[str, Any] = {name: {} for name in names}
    results: dict[str, Any] = {"together": together, "layers": layers, "workloads": rows}
    samples, failed, start = defaultdict[str, dict[str, Any]](dict), False, time.perf_counter()
    (logs := out / "logs").mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The benchmark was ended early."))
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        stack.callback(draw_chart, results, out / "chart.png")
        stack.callback(lambda: print(f"\n{profiles(results)}{tables(results)}"))
        pool = Pool(Path(scratch), together, memory, partial(locked, lock), _PRELOAD, logs)
        for phase in phases:
            pairs = [(n, c) for n in names for c in phase if _applies(n, c)]
            jobs = [_job(*pair, layers, profile) for pair in sorted(pairs, key=lambda p: _rank(*p))]
            for job, found in stack.enter_context(contextlib.closing(pool.run(jobs))):
                if found is None:
                    failed = True
                    continue
                name = job.name.partition("+")[0]
                results |= found.pop("machine")
                record(rows[name], samples[name], found)
                (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
                (out / "results.md").write_text(tables(results) + profiles(results))
                seconds = time.perf_counter() - start
                print(f"[{seconds:.0f} s] {job.name}: {_summary(found)}", flush=True)
    failed |= any(figures.get("ok") is False for row in rows.values() for figures in row.values())
    raise typer.Exit(int(failed))


def _summary(found: dict[str, Any]) -> str:
    numbers = (item for figures in found.values() for item in figures.items())
    return ", ".join(f"{name} {x:.5g}" for name, x in numbers if isinstance(x, float)) or "done"


if __name__ == "__main__":
    typer.run(main)
