"""Runs comparisons on several local ranks. Workers are fresh interpreters, not forks or spawns,
so the user's script needs no `if __name__ == "__main__"`."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stepgraph._ir.errors import StepgraphError
from stepgraph._runtime.devices import choose_device
from stepgraph._runtime.distributed import groups

from .jobs import Job

Result = TypeVar("Result")


def on_ranks(ranks: int, function: Callable[..., Result], job: Job, *args: Any) -> Result:
    """What rank 0 gets from `function(job, *args)`. One rank is this process itself."""
    if ranks == 1:
        return function(job, *args)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "call").open("wb") as file:
            pickle.dump((function, job, args), file)
        workers = [_start(folder, rank, ranks) for rank in range(ranks)]
        try:
            while any(w.poll() is None for w in workers) and not any(w.poll() for w in workers):
                time.sleep(0.05)
            failed = [rank for rank, worker in enumerate(workers) if worker.poll()]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        for error in sorted(folder.glob("error*")):
            raise pickle.loads(error.read_bytes())
        if failed:
            log = (folder / f"log{failed[0]}").read_text(errors="replace")[-2000:]
            cause = f"Rank {failed[0]} of the comparison died:\n{log}"
            raise StepgraphError(cause, "compare on one rank first, or with smaller batches")
        return pickle.loads((folder / "result").read_bytes())


def _start(folder: Path, rank: int, ranks: int) -> subprocess.Popen[bytes]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    place["OMP_NUM_THREADS"] = max(1, torch.get_num_threads() // ranks)
    environment = os.environ | {key: str(value) for key, value in place.items()}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that they import this very stepgraph
    command = [sys.executable, "-m", __name__, str(folder)]
    with (folder / f"log{rank}").open("wb") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def _work(folder: Path) -> None:
    import stepgraph._ops  # noqa: F401  (registers the ops that the jobs name)

    function, job, args = pickle.loads((folder / "call").read_bytes())
    rank = int(os.environ["RANK"])
    try:
        groups.start_process_group(choose_device(job.device), (folder / "store").as_uri())
        result = function(job, *args)
    except StepgraphError as error:
        (folder / f"partial{rank}").write_bytes(pickle.dumps(error))
        (folder / f"partial{rank}").rename(folder / f"error{rank}")
        raise
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    os._exit(0)  # tearing down NCCL while CUDA graphs hold its kernels can hang


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
