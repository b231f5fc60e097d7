"""Runs each contestant in a process of its own, so that memory and caches are its alone."""

from __future__ import annotations

import faulthandler
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Job = tuple[str, str]  # a workload, and a function of contestants.py
_READY, _RESULT = "READY", "RESULT "
_MOST_SETUP_SECONDS = 1800


def run_together(jobs: Sequence[Job], scratch: Path) -> Iterator[tuple[Job, dict[str, Any] | None]]:
    """Set all up at once, then measure one at a time. A job that fails gives None.

    One that runs out of memory beside the others starts again, alone, when they have ended.
    """
    workers = {job: _start(job, scratch, len(jobs)) for job in jobs}
    crowded_out = []
    try:
        for worker in workers.values():
            _read_until(worker, _READY)
        for job, worker in workers.items():
            output = worker.communicate("\n")[0]
            results = [line for line in output.splitlines() if line.startswith(_RESULT)]
            log = _log(job, scratch).read_text()
            if results:
                yield job, json.loads(results[0].removeprefix(_RESULT))
            elif len(jobs) > 1 and "out of memory" in log:
                print(f"{job} ran out of memory beside others, and will run alone", file=sys.stderr)
                crowded_out.append(job)
            else:
                print(f"{job} failed:\n{log[-3000:]}", file=sys.stderr)
                yield job, None
    finally:
        for worker in workers.values():
            worker.kill()
    for job in crowded_out:
        shutil.rmtree(_own_cache(job, scratch), ignore_errors=True)  # a cold start stays cold
        yield from run_together([job], scratch)


def _log(job: Job, scratch: Path) -> Path:
    return scratch / f"{'-'.join(job)}.log"


def _own_cache(job: Job, scratch: Path) -> Path:
    return scratch / "-".join(job)


def _start(job: Job, scratch: Path, together: int) -> subprocess.Popen[str]:
    workload, contestant = job
    # Every start is cold, except that of `check`, which finds the caches that `stepgraph` left.
    cache = _own_cache((workload, "stepgraph") if contestant == "check" else job, scratch)
    threads = str(max(4, (os.cpu_count() or 1) // together))
    environment = os.environ | {
        "STEPGRAPH_CACHE": str(cache / "stepgraph"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": threads,
        "OMP_NUM_THREADS": threads,
    }
    with _log(job, scratch).open("w") as log:
        pipe, command = subprocess.PIPE, [sys.executable, "-m", __name__, *job]
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
        )


def _read_until(worker: subprocess.Popen[str], word: str) -> None:
    assert worker.stdout
    while (line := worker.stdout.readline()) and line.strip() != word:
        pass


def _work(workload: str, contestant: str) -> None:
    import torch

    from . import contestants
    from .workloads import WORKLOADS

    torch.backends.cudnn.benchmark = True  # for every contestant alike
    contest = getattr(contestants, contestant)(WORKLOADS[workload])
    # A compiler that hangs must not stop the rest; the log then shows where it stood.
    faulthandler.dump_traceback_later(_MOST_SETUP_SECONDS, exit=True)
    next(contest)
    faulthandler.cancel_dump_traceback_later()
    torch.cuda.synchronize()
    print(_READY, flush=True)
    sys.stdin.readline()
    try:
        next(contest)
    except StopIteration as end:
        machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        print(_RESULT + json.dumps({"machine": machine, **end.value}), flush=True)
    os._exit(0)  # without waiting for the compile workers


if __name__ == "__main__":
    _work(*sys.argv[1:])
