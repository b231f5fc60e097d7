"""A save in the background holds the state of its call, and its failure is not lost."""

import errno
import gc
import threading
import time
from concurrent import futures
from unittest import mock

import pytest
import torch

import stepgraph as sg
from stepgraph._runtime.checkpoints import folder as folders
from stepgraph._runtime.checkpoints import saving
from tests.support.distributed import assert_identical, error_of, program, rank, state, train


def saved_while_training(folder, device="cpu"):
    exe, go, write = sg.Executor(program(), device=device), threading.Event(), folders._write
    train(exe, range(2))
    before, extra = state(exe), {"done": [2]}
    with mock.patch.object(folders, "_write", lambda *args: go.wait(60) and write(*args)):
        exe.save(folder, extra, background=True)
        extra["done"].append(3)
        train(exe, range(2, 5))
        exe.state_dict()  # the ranks meet while their threads do
        assert not folder.exists()
        go.set()
        assert exe.load(folder) == {"done": [2]}
    assert_identical(state(exe), before)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_training_goes_on_and_the_checkpoint_is_of_the_call(tmp_path, device):
    saved_while_training(tmp_path / "checkpoint", device)


def fail_to_save(exe, folder, failing):
    full = OSError(errno.ENOSPC, "No space left on device")
    save = saving.save

    def at_once(*args, **options):  # it has failed before the call returns
        futures.wait([writing := save(*args, **options)])
        return writing

    with (
        mock.patch.object(folders, "_write", side_effect=full if failing else folders._write),
        mock.patch.object(saving, "save", at_once),
    ):
        exe.save(folder, "lost", background=True)


def failures(folder, failing_rank=0):
    exe = sg.Executor(program(), device="cpu")
    exe.save(folder, "kept")
    calls = lambda: train(exe, [0]), exe.wait_for_save, lambda: exe.load(folder)
    for call in (*calls, lambda: exe.save(folder, "next")):
        fail_to_save(exe, folder, rank() == failing_rank)
        error = error_of(call)
        assert "An earlier save failed in the background" in error and "No space left" in error
        assert exe.scope["@step"] == 0
        assert exe.load(folder) == ("kept" if call in calls else "next")
    train(exe, [0])
    return len(list(folder.iterdir()))


def test_the_next_call_raises_a_failure_once_and_the_old_checkpoint_stays(tmp_path):
    assert failures(tmp_path) == 2


def on_each_rank(folder):
    saved_while_training(folder / "first")
    return failures(folder / "second", failing_rank=1)


@pytest.mark.slow
def test_all_ranks_raise_in_the_same_call(on_ranks, tmp_path):
    assert on_ranks(2, on_each_rank, tmp_path) == [3, 3]


def test_a_failure_that_no_call_raises_is_a_warning_and_nan_is_refused_at_once(tmp_path):
    exe = sg.Executor(program(), device="cpu")
    exe.save(tmp_path)
    fail_to_save(exe, tmp_path, failing=True)
    exe.scope["last.bias"] = torch.full((3,), torch.nan)
    assert "NaN in 'last.bias'" in error_of(exe.save, tmp_path, background=True)
    with pytest.warns(RuntimeWarning, match="failed in the background"):
        del exe
        gc.collect()


def slow_disk():
    write = folders._write
    return mock.patch.object(folders, "_write", lambda *args: time.sleep(0.1) or write(*args))


def test_another_executor_waits_for_the_save_to_its_folder(tmp_path):
    exe, other = (sg.Executor(program(), device="cpu") for _ in range(2))
    exe.save(tmp_path, "old")
    with slow_disk():
        exe.save(tmp_path, "new", background=True)
        assert other.load(tmp_path / ".." / tmp_path.name) == "new"
        exe.save(tmp_path, "newer", background=True)
        other.save(tmp_path, "newest")
        assert exe.load(tmp_path) == "newest"


def test_the_working_directory_may_change_during_a_save(tmp_path, monkeypatch):
    exe = sg.Executor(program(), device="cpu")
    monkeypatch.chdir(tmp_path)
    exe.save("checkpoint", "old")
    with slow_disk():
        exe.save("checkpoint", "new", background=True)
        monkeypatch.chdir("checkpoint")
        assert exe.load(".") == "new"
