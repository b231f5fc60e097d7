"""Runs each contestant in a process of its own, so that its memory and caches are its alone.

Contestants set up side by side. Each is a generator that yields a `Need` before it takes GPU
memory, and is resumed when that is free. While one is timed, the others are stopped.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

_CONTEXT_GIGABYTES = 0.7  # what CUDA takes in each process
_MOST_SECONDS = 1800  # between two needs


@dataclass(frozen=True)
class Need:
    """The GPU memory that a contestant holds until its next need, and whether it is timed."""

    gigabytes: float
    alone: bool = False


Figures = dict[str, Any]
Contest = Generator[Need, None, Figures]


@dataclass(frozen=True)
class Job:
    name: str
    contest: Callable[[], Contest]  # it is pickled
    gigabytes: float  # the most that it will ask for
    cache: str = ""  # the name of an earlier job whose caches it finds; by default it starts cold


@dataclass(eq=False)
class _Worker:
    job: Job
    process: BaseProcess
    pipe: Connection
    most: float
    held: float = 0
    wanted: Need | None = None

    def send_signal(self, number: signal.Signals) -> None:
        """To its compilers too. It has no group before it has started, or after it has ended."""
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


@dataclass
class Pool:
    scratch: Path
    together: int
    gigabytes: float
    timing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    _workers: list[_Worker] = field(default_factory=list)
    _spawn: Any = field(default_factory=lambda: multiprocessing.get_context("spawn"))

    def __post_init__(self) -> None:
        self._stopped_seconds = self._spawn.RawValue("d")

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Figures | None]]:
        """Each job's figures as they come, or None if it fails.

        One that runs out of memory beside the others starts again, alone, when they have ended.
        """
        waiting, crowded_out = deque(jobs), []
        crowd = min(self.together, len(waiting))
        room = self.gigabytes - crowd * _CONTEXT_GIGABYTES
        try:
            while waiting or self._workers:
                while waiting and len(self._workers) < crowd:
                    self._start(waiting.popleft(), crowd, room)
                worker, answer = self._next_answer(room)
                if isinstance(answer, Need):
                    worker.wanted = Need(min(answer.gigabytes, worker.most), answer.alone)
                    continue
                self._end(worker)
                log = self._log(worker.job).read_text() if answer is None else ""
                if crowd > 1 and "out of memory" in log:
                    print(
                        f"{worker.job.name} ran out of memory, and will run alone", file=sys.stderr
                    )
                    crowded_out.append(worker.job)
                    continue
                if answer is None:
                    print(f"{worker.job.name} failed:\n{log[-3000:]}", file=sys.stderr)
                yield worker.job, answer
        finally:
            for worker in list(self._workers):
                self._end(worker)
        for job in crowded_out:
            shutil.rmtree(self.scratch / job.name, ignore_errors=True)  # a cold start stays cold
            yield from self.run([job])

    def _next_answer(self, room: float) -> tuple[_Worker, Need | Figures | None]:
        """Resume whoever can go on, and wait until one of them has something to say."""
        # Whoever gives memory back goes first, and then whoever is about to finish.
        asking = [(worker, worker.wanted) for worker in self._workers if worker.wanted]
        asking.sort(key=lambda pair: (pair[1].gigabytes > pair[0].held, -pair[1].gigabytes))
        for worker, need in asking:
            claims = [(need.gigabytes if w is worker else w.held, w.most) for w in self._workers]
            if not can_all_finish(claims, room):
                continue
            worker.held, worker.wanted = need.gigabytes, None
            with self._others_stopped(worker) if need.alone else contextlib.nullcontext():
                worker.pipe.send(None)
                if need.alone:
                    return worker, _answer(worker)
        ready = wait([worker.pipe for worker in self._workers])
        worker = next(worker for worker in self._workers if worker.pipe in ready)
        return worker, _answer(worker)

    @contextlib.contextmanager
    def _others_stopped(self, timed: _Worker) -> Iterator[None]:
        others = [worker for worker in self._workers if worker is not timed]
        with self.timing():
            start = time.perf_counter()
            for worker in others:
                worker.send_signal(signal.SIGSTOP)
            try:
                yield
            finally:
                self._stopped_seconds.value += time.perf_counter() - start
                for worker in others:
                    worker.send_signal(signal.SIGCONT)

    def _log(self, job: Job) -> Path:
        return self.scratch / f"{job.name}.log"

    def _start(self, job: Job, crowd: int, room: float) -> None:
        cache, threads = self.scratch / (job.cache or job.name), (os.cpu_count() or 1) // crowd
        # In this process too, since the new one imports torch before it runs anything of ours.
        os.environ.update(
            STEPGRAPH_CACHE=str(cache / "stepgraph"),
            TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"),
            TRITON_CACHE_DIR=str(cache / "triton"),
            TORCHINDUCTOR_COMPILE_THREADS=str(max(4, threads)),
            OMP_NUM_THREADS=str(max(2, threads)),
        )
        ours, theirs = self._spawn.Pipe()
        self._log(job).write_text("")
        arguments = job, theirs, self._log(job), self._stopped_seconds, _MOST_SECONDS
        process = self._spawn.Process(target=_work, args=arguments)
        process.start()
        theirs.close()
        self._workers.append(_Worker(job, process, ours, min(job.gigabytes, room)))

    def _end(self, worker: _Worker) -> None:
        worker.send_signal(signal.SIGKILL)
        worker.process.kill()
        worker.process.join()  # only now is its memory free
        self._workers.remove(worker)


@contextlib.contextmanager
def locked(path: Path | None) -> Iterator[None]:
    """For a GPU that others time on too."""
    with open(path or os.devnull, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if path else fcntl.LOCK_SH)
        yield


def can_all_finish(claims: list[tuple[float, float]], room: float) -> bool:
    """The banker's algorithm. A claim is what a job holds, and the most that it will ask for."""
    free = room - sum(held for held, _ in claims)
    for held, most in sorted(claims, key=lambda claim: claim[1] - claim[0]):
        if most - held > free + 1e-6:
            return False
        free += held
    return True


def _answer(worker: _Worker) -> Need | Figures | None:
    try:
        return worker.pipe.recv()
    except EOFError:
        return None


_stopped: Any = None
_pipe: Any = None


def clock() -> float:
    """Seconds, without those for which this process was stopped."""
    return time.perf_counter() - (_stopped.value if _stopped else 0)


def wait_for(need: Need) -> None:
    """What yielding `need` does, for a contestant inside another library's loop."""
    if torch := sys.modules.get("torch"):
        gc.collect()
        torch.cuda.empty_cache()
    _pipe.send(need)
    _pipe.recv()


def _work(job: Job, pipe: Connection, log: Path, stopped: Any, most_seconds: float) -> None:
    global _stopped, _pipe
    _stopped, _pipe = stopped, pipe
    os.setpgid(0, 0)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    try:
        contest = job.contest()
        while True:
            # A compiler that hangs must not stop the rest; the log then shows where it stood.
            faulthandler.dump_traceback_later(most_seconds, exit=True)
            need = next(contest)
            faulthandler.cancel_dump_traceback_later()
            wait_for(need)
    except StopIteration as end:
        pipe.send(end.value)
    except Exception:
        traceback.print_exc()
        pipe.send(None)
    os._exit(0)  # without waiting for the compile workers
