"""Runs the architectures side by side, and appends each result as it comes."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import threading
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stepgraph._ir.errors import suggest

from . import __doc__ as summary
from . import architectures, table, trial


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=summary.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", help="such as transformers/llama, or timm for all of a library")
    add("--backend", default="compiled", choices=("compiled", "lowered", "reference"))
    add("--out", type=Path, default=Path("build/breadth"), help="to go on from there")
    add("--count", type=int, help="stop when so many have been tried")
    add("--workers", type=int, default=os.cpu_count())
    add("--seconds", type=int, default=600, help="the most for one architecture")
    return parser.parse_args()


def chosen(given: list[str]) -> list[str]:
    known = architectures.names()
    found = {each: [n for n in known if each in (n, n.split("/")[0])] for each in given}
    for each, names in found.items():
        if not names:
            sys.exit(f"{each!r} is no architecture or library; {suggest(each, known)}")
    return list(dict.fromkeys(name for names in found.values() for name in names)) or known


def main() -> int:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    backend, results = options.backend, options.out / "results.jsonl"
    results.touch()
    rows = {row["name"]: row for row in map(json.loads, results.read_text().splitlines())}
    done = {name for name, row in rows.items() if row["backend"] == backend}
    done -= {name for name in done if rows[name]["outcome"] == "failed"}
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Importing the libraries touches CUDA, so workers cannot be forked. Each serves many models.
    context, lock = multiprocessing.get_context("spawn"), threading.Lock()
    waiting = deque(name for name in chosen(options.names) if name not in done)

    def following() -> str | None:
        with lock:
            outcomes = [row["outcome"] for row in rows.values() if row["backend"] == backend]
            tried = sum(outcome in table.OUTCOMES for outcome in outcomes)
            return waiting.popleft() if waiting and tried < (options.count or sys.maxsize) else None

    def keep(row: dict[str, Any]) -> None:
        with lock, results.open("a") as file:
            rows[row["name"]] = row
            print(json.dumps(row), file=file, flush=True)
            (options.out / "table.md").write_text(table.page(list(rows.values())))
            message = " ".join(row.get("message", "").split())
            print(f"{row['name']:44} {row['outcome']:10}{message:.100}", flush=True)

    def work() -> None:
        worker = ProcessPoolExecutor(1, context)
        for name in iter(following, None):
            try:
                row = worker.submit(trial.run_limited, name, backend, options.seconds).result()
            except Exception as error:
                row = {"name": name, "backend": backend, "device": "", "seconds": {}}
                row |= {"outcome": "failed", "message": f"its process ended: {error}"}
            keep(row)
            if row["outcome"] == "failed" or "CUDA error" in row.get("traceback", ""):
                worker.shutdown()  # it may be past use
                worker = ProcessPoolExecutor(1, context)
        worker.shutdown()

    with ThreadPoolExecutor(options.workers) as threads:
        try:
            for future in [threads.submit(work) for _ in range(options.workers)]:
                future.result()
        finally:
            waiting.clear()
    print(table.totals(list(rows.values())))
    return int(any(row["outcome"] in ("wrong", "failed") for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
