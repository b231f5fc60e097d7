"""Runs the architectures side by side, and appends each result as it comes."""

from __future__ import annotations

import argparse
import difflib
import json
import multiprocessing
import os
import sys
import threading
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from . import __doc__ as summary
from . import table, worker

Row = dict[str, Any]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=summary.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", help="such as transformers/llama, or timm for all of a library")
    add("--backend", default="compiled", choices=table.BACKENDS)
    add("--fp32-backend", choices=table.BACKENDS, help="of the second step, if not the same")
    add("--out", type=Path, default=Path("build/breadth"), help="to go on from there")
    add("--count", type=int, default=sys.maxsize, help="stop when so many have been tried")
    add("--most-ops", type=int, default=sys.maxsize, help="leave out larger models, to save time")
    add("--workers", type=int, default=os.cpu_count())
    add("--seconds", type=int, default=600, help="the most for one architecture")
    return parser.parse_args()


def chosen(given: list[str], known: list[str]) -> list[str]:
    found = {each: [n for n in known if each in (n, n.split("/")[0])] for each in given}
    for each, names in found.items():
        if not names:
            like = ", ".join(difflib.get_close_matches(each, known, cutoff=0))
            sys.exit(f"{each!r} is no architecture or library; the nearest are {like}")
    return list(dict.fromkeys(name for names in found.values() for name in names)) or known


def is_done(row: Row, backends: dict[str, str], most_ops: int) -> bool:
    if row.get("outcome") == "trains":
        return all(table.covers(row[p], backend) for p, backend in backends.items() if p in row)
    if row.get("outcome") == "too large":
        return row["ops"] > most_ops
    return row.get("outcome") == "not built"


def new_worker() -> ProcessPoolExecutor:
    """Importing the libraries touches CUDA, so it cannot be forked."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), worker.start)


def main() -> int:
    options = parse()
    backends = {"bf16": options.backend, "fp32": options.fp32_backend or options.backend}
    options.out.mkdir(parents=True, exist_ok=True)
    (results := options.out / "results.jsonl").touch()
    rows = {row["name"]: row for row in map(json.loads, results.read_text().splitlines())}
    workers, lock = [new_worker() for _ in range(options.workers)], threading.Lock()
    known, *_ = [each.submit(worker.names) for each in workers]  # so that all start now
    names = chosen(options.names, known.result())
    waiting = deque(n for n in names if not is_done(rows.get(n, {}), backends, options.most_ops))

    def following() -> Row | None:
        with lock:
            is_enough = len(table.tried(rows.values())) >= options.count
            while waiting and is_enough and waiting[0] not in rows:
                waiting.popleft()
            return rows.get(name := waiting.popleft(), {"name": name}) if waiting else None

    def keep(row: Row) -> None:
        with lock, results.open("a") as file:
            rows[row["name"]] = row
            print(json.dumps(row), file=file, flush=True)
            (options.out / "table.md").write_text(table.page(list(rows.values())))
            message, seconds = " ".join(row.get("message", "").split()), row["seconds"].values()
            print(f"{row['name']:44} {row['outcome']:10}{sum(seconds):4.0f} s  {message:.100}")

    def work(process: ProcessPoolExecutor) -> None:
        for earlier in iter(following, None):
            try:
                limits = options.most_ops, options.seconds
                row = process.submit(worker.run, earlier, backends, *limits).result()
            except BrokenProcessPool:
                row = {"name": earlier["name"], "seconds": {}, "outcome": "failed"}
                row["message"] = "its process ended"
            keep(row)
            if not row["seconds"] or "CUDA error" in row.get("traceback", ""):
                process.shutdown()  # it is past use
                process = new_worker()
        process.shutdown()

    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            list(threads.map(work, workers))
        finally:
            waiting.clear()
    print(table.totals(list(rows.values())))
    return int(any(row["outcome"] in ("wrong", "failed") for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
