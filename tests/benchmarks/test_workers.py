import os
import sys
import time
from functools import partial

import pytest

from benchmarks import workers
from benchmarks.workers import Job, can_all_finish
from tests.benchmarks import contests

# A process has one fork server, which the tests of several ranks share.
Pool = partial(workers.Pool, preload=["tests.support.preload"])


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)  # or workers import pytest
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)


def test_memory_is_granted_only_if_every_job_can_still_finish():
    assert can_all_finish([(10, 50), (30, 60)], 80)
    assert not can_all_finish([(30, 60), (30, 60)], 80)


@pytest.mark.slow
def test_jobs_that_do_not_fit_together_take_turns(tmp_path):
    jobs = [Job(name, partial(contests.holding, 6), 6) for name in "ab"]
    first, second = (figures for _, figures in Pool(tmp_path, 2, 10).run(jobs))
    assert first["until"] <= second["from"]


def test_jobs_begin_in_their_order_and_only_so_many_at_once(tmp_path):
    jobs = [Job(name, partial(contests.holding, 1), 1) for name in "abc"]
    found = {job.name: figures for job, figures in Pool(tmp_path, 1, 10).run(jobs)}
    assert list(found) == ["a", "b", "c"] and found["b"]["until"] <= found["c"]["from"]


def test_the_others_are_stopped_while_one_is_timed_and_their_clocks_too(tmp_path):
    mark = tmp_path / "started"
    jobs = [Job(f.__name__, partial(f, mark), 1) for f in (contests.ticking, contests.timed)]
    found = {job.name: figures for job, figures in Pool(tmp_path, 2, 10).run(jobs)}
    start, end = found["timed"]["from"], found["timed"]["until"]
    walls, clocks = found["ticking"]["walls"], found["ticking"]["clocks"]
    assert walls[0] < start and end < walls[-1]
    assert not [wall for wall in walls if start + 0.1 < wall < end]
    assert clocks[-1] - clocks[0] < walls[-1] - walls[0] - (end - start) / 2


def test_a_set_up_that_hangs_ends_and_shows_where(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(workers, "_MOST_SECONDS", 0.2)
    start = time.perf_counter()
    assert [f for _, f in Pool(tmp_path, 1, 10).run([Job("a", contests.hanging, 1)])] == [None]
    assert "in hanging" in capsys.readouterr().err and time.perf_counter() - start < 50


def test_a_job_that_others_crowd_out_starts_again_cold_and_with_more_room(tmp_path, capsys):
    failures = {"large": 1, "huge": 3, "small": 0}
    jobs = [Job(n, partial(contests.greedy, tmp_path / n, k), 1) for n, k in failures.items()]
    found = {job.name: figures for job, figures in Pool(tmp_path, 3, 10).run(jobs)}
    assert found == {"small": {"attempts": 1}, "large": {"attempts": 2}, "huge": None}
    assert capsys.readouterr().err.count("starts again") == 3
