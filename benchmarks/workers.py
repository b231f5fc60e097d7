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
import re
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

_CONTEXT_GIGABYTES = 0.7  # what CUDA takes in each process
_MOST_SECONDS = 1800  # between two needs
_SHORTAGE = re.compile("out of memory|_ALLOC_FAILED")
_MORE_ROOM = 1, 1.5, 1000  # for each attempt of a job that runs out of memory: in the end, all


@dataclass(frozen=True)
class Need:
    """The GPU memory that a contestant holds until its next need, and whether it is timed."""

    gigabytes: float
    alone: bool = False
    keeps_cache: bool = False  # the allocator's, for one who is timed without a new warm-up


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
    factor: float  # on what it asks for
    most: float
    held: float = 0  # more than 0 once it has begun, for its context
    wanted: Need | None = None

    def send_signal(self, number: signal.Signals) -> None:
        """To its compilers too. It has no group before it has started, or after it has ended."""
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


@dataclass
class Pool:
    scratch: Path
    together: int  # a job begins only while fewer are at work
    gigabytes: float
    timing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    preload: Sequence[str] = ()  # modules that are imported once for all; none may touch the GPU
    logs: Path | None = None  # a folder for each job's output, which otherwise is not kept
    _workers: list[_Worker] = field(default_factory=list)
    _server: Any = field(default_factory=lambda: multiprocessing.get_context("forkserver"))

    def __post_init__(self) -> None:
        self._stopped_seconds = self._server.RawValue("d")
        self._server.set_forkserver_preload(list(self.preload))
        threads = (os.cpu_count() or 1) // self.together
        os.environ.update(  # torch reads these as it is imported
            TORCHINDUCTOR_COMPILE_THREADS=str(max(4, threads)),
            OMP_NUM_THREADS=str(max(2, threads)),
            PYTORCH_NVML_BASED_CUDA_CHECK="1",  # so that asking for a GPU does not forbid a fork
        )

    def run(self, jobs: Iterable[Job]) -> Generator[tuple[Job, Figures | None], None, None]:
        """Each job's figures as they come, or None if it fails. They begin in the given order.
        One that runs out of memory starts again with more."""
        attempts = Counter[str]()
        try:
            for job in jobs:
                self._workers.append(self._started(job, _MORE_ROOM[0]))
            while self._workers:
                worker, answer = self._next_answer()
                if isinstance(answer, Need):
                    needed = min(worker.factor * answer.gigabytes + _CONTEXT_GIGABYTES, worker.most)
                    worker.wanted = Need(needed, answer.alone)
                    continue
                self._end(worker)
                job = worker.job
                log = self._log(job).read_text(errors="replace") if answer is None else ""
                attempts[job.name] += 1
                if _SHORTAGE.search(log) and attempts[job.name] < len(_MORE_ROOM):
                    print(f"{job.name} ran out of memory, and starts again", file=sys.stderr)
                    shutil.rmtree(self.scratch / job.name, ignore_errors=True)  # it stays cold
                    self._log(job).rename(self._log(job).with_suffix(".short.log"))
                    is_last = attempts[job.name] == len(_MORE_ROOM) - 1
                    again = self._started(job, _MORE_ROOM[attempts[job.name]])
                    self._workers.insert(len(self._workers) if is_last else 0, again)
                    continue
                if answer is None:
                    print(f"{job.name} failed:\n{log[-3000:]}", file=sys.stderr)
                yield job, answer
        finally:
            for worker in list(self._workers):
                self._end(worker)

    def _next_answer(self) -> tuple[_Worker, Need | Figures | None]:
        """Resume whoever can go on, and wait until one of them has something to say."""

        def urgency(pair: tuple[_Worker, Need]) -> tuple[bool, bool]:
            """Whoever gives memory back goes first, and then whoever has begun."""
            return pair[1].gigabytes > pair[0].held, not pair[0].held

        asking = [(worker, worker.wanted) for worker in self._workers if worker.wanted]
        for worker, need in sorted(asking, key=urgency):
            at_work = sum(not w.wanted for w in self._workers if w.held)
            is_next = worker is next((w for w in self._workers if not w.held), None)
            claims = [(need.gigabytes if w is worker else w.held, w.most) for w in self._workers]
            has_turn = worker.held or (is_next and at_work < self.together)
            if not (has_turn and can_all_finish(claims, self.gigabytes)):
                continue
            worker.held, worker.wanted = need.gigabytes, None
            with self._others_stopped(worker) if need.alone else contextlib.nullcontext():
                with contextlib.suppress(BrokenPipeError):  # its answer will say that it has died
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
        return (self.logs or self.scratch) / f"{job.name}.log"

    def _started(self, job: Job, factor: float) -> _Worker:
        cache = self.scratch / (job.cache or job.name)
        caches = {
            "STEPGRAPH_CACHE": str(cache / "stepgraph"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
        }
        ours, theirs = self._server.Pipe()
        self._log(job).write_text("")
        arguments = job, caches, theirs, self._log(job), self._stopped_seconds, _MOST_SECONDS
        process = self._server.Process(target=_work, args=arguments)
        process.start()
        theirs.close()
        most = min(factor * job.gigabytes + _CONTEXT_GIGABYTES, self.gigabytes)
        return _Worker(job, process, ours, factor, most)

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
    except (EOFError, ConnectionError):
        return None


_stopped: Any = None
_pipe: Any = None


def clock() -> float:
    """Seconds, without those for which this process was stopped."""
    return time.perf_counter() - (_stopped.value if _stopped else 0)


def wait_for(need: Need) -> None:
    """What yielding `need` does, for a contestant inside another library's loop."""
    if not need.keeps_cache:
        _give_back()
    _note(f"asks for {need.gigabytes:.1f} GiB")
    _pipe.send(need)
    _pipe.recv()
    _note("goes on")


def _give_back() -> None:
    """The log shows the memory that was taken, to check the estimates by."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
        now, most = torch.cuda.memory_reserved() / 2**30, torch.cuda.max_memory_reserved() / 2**30
        _note(f"holds {now:.1f} GiB, after at most {most:.1f}")
        torch.cuda.reset_peak_memory_stats()


def _note(text: str) -> None:
    print(time.strftime("%X"), text, flush=True)


def _work(
    job: Job,
    caches: Mapping[str, str],
    pipe: Connection,
    log: Path,
    stopped: Any,
    most_seconds: float,
) -> None:
    global _stopped, _pipe
    _stopped, _pipe = stopped, pipe
    os.setpgid(0, 0)
    os.environ.update(caches)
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
