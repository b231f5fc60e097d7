"""No failure of a save loses the previous checkpoint, and no damage gets past a load."""

import collections
import errno
import itertools
import json
import os
import random
import resource
import shutil
import time
from unittest import mock

import pytest
import torch

import stepgraph as sg
from stepgraph._runtime.checkpoints import saving
from stepgraph._runtime.checkpoints.reader import Reader, read_checkpoint
from tests.support.distributed import assert_identical, error_of, program, rank, state, train
from tests.support.forks import forked_ranks, in_warm_process

NAMES = ("first.weight", "first.weight@m", "middle.weight@v", "last.bias", "@lr")


def executor():
    return sg.Executor(program(), device="cpu")


def stamp(exe, number):
    """Put `number` into state that lies in every rank's files."""
    for name in NAMES:
        exe.scope[name] = torch.full(exe._body.variables[name].whole_shape, float(number))


def stamp_in(folder, exe=None):
    exe = exe or executor()
    number = exe.load(folder)
    assert all((exe.scope[name] == number).all() for name in NAMES)
    return number


def kill_saves(root, kills):
    """Returns how many of the kills left the files of an unfinished save behind."""
    draw, reader, interrupted = random.Random(0), executor(), 0
    saving.FILE_BYTES = 2000  # several files from each rank

    def save_for_ever(pipe):
        exe = executor()
        for number in itertools.count(first):
            stamp(exe, number)
            pipe.send(number)
            exe.save(folder, number)

    for kill in range(kills):
        folder, first = root / f"{kill // 10}" / "checkpoint", 1000 * kill
        previous = stamp_in(folder, reader) if folder.exists() else None
        with forked_ranks(2, save_for_ever) as ranks:
            pipe = ranks[0][1]
            pipe.recv()
            if kill % 10:  # otherwise, hit the folder's very first save
                began, previous = time.monotonic(), pipe.recv() - 1
                duration = time.monotonic() - began
            time.sleep(draw.uniform(0, duration if kill else 0.01))
            draw.choice(ranks)[0].kill()
            time.sleep(draw.choice([0, 0.01]))
        if previous is not None or folder.exists():
            assert stamp_in(folder, reader) >= (previous or 0)
        tokens = {path.name.split("-")[1] for path in folder.parent.rglob("state-*")}
        interrupted += len(tokens) > folder.exists()
    reader.save(folder, 0)
    return interrupted, sorted(path.name for path in folder.parent.rglob("*"))


def test_fifty_kills_each_leave_a_whole_checkpoint(tmp_path):
    interrupted, left = in_warm_process(kill_saves, tmp_path, 50)
    print(f"FIGURE {interrupted} of 50 kills left an unfinished save behind")
    assert interrupted >= 5
    assert len({name.split("-")[1] for name in left if "-" in name}) == 1
    assert [name for name in left if "-" not in name] == ["checkpoint", "manifest.json"]


@pytest.mark.parametrize("exists", [True, False], ids=["replacing", "first"])
@pytest.mark.parametrize("call", ["fsync", "replace", "rename"])
def test_a_disk_that_fills_at_any_step_leaves_a_whole_checkpoint(tmp_path, call, exists):
    exe, real = executor(), getattr(os, call)
    for failing in itertools.count():
        folder, calls = tmp_path / str(failing) / "checkpoint", itertools.count()
        if exists:
            stamp(exe, 1)
            exe.save(folder, 1)

        def full(*args, failing=failing, calls=calls):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args)

        stamp(exe, 2)
        with mock.patch.object(os, call, full):
            error = error_of(exe.save, folder, 2)
        if error == "no error":
            break
        assert "No space left on device" in error
        if exists or folder.exists():
            assert stamp_in(folder) in (1, 2)
        else:
            assert not list(folder.parent.iterdir())
    assert stamp_in(folder) == 2


def save_with_no_room_on_rank_1(folder):
    exe, limits = executor(), resource.getrlimit(resource.RLIMIT_FSIZE)
    stamp(exe, 1)
    exe.save(folder, 1)
    stamp(exe, 2)
    write = saving._Share.write

    def limited(*args):  # the kernel cuts the write short, as it does on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (100 if rank() == 1 else limits[0], limits[1]))
        try:
            return write(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(saving._Share, "write", limited):
        return error_of(exe.save, folder, 2), stamp_in(folder, exe)


def test_one_ranks_failed_write_is_an_error_on_all(on_ranks, tmp_path):
    for error, number in on_ranks(2, save_with_no_room_on_rank_1, tmp_path):
        assert error.startswith("On rank 1: The checkpoint could not be written")
        assert number == 1
    assert len(list(tmp_path.iterdir())) == 3  # the failed save's files are gone


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def test_any_damage_is_found_before_state_changes(tmp_path):
    good, exe = tmp_path / "good", executor()
    train(exe, range(2))
    exe.save(good)
    saved = state(exe)
    train(exe, [2])
    before, draw, outcomes = state(exe), random.Random(0), collections.Counter()
    harms = [
        os.remove,
        lambda path: path.write_bytes(b""),
        lambda path: os.truncate(path, path.stat().st_size - 3),
        *[lambda path: flip(path, draw.randrange(path.stat().st_size))] * 40,
    ]
    for index, (harm, name) in enumerate(itertools.product(harms, os.listdir(good))):
        folder = shutil.copytree(good, tmp_path / str(index))
        harm(folder / name)
        generator = torch.get_rng_state()
        refused = error_of(exe.load, folder) != "no error"
        outcomes[refused] += 1
        # A flip can be harmless, such as one from F32 to a type of the same size.
        assert_identical(state(exe), before if refused else saved)
        assert not refused or torch.equal(torch.get_rng_state(), generator)
        before = state(exe)
    assert outcomes[True] >= 80


def load_with_rank_1s_file_damaged(folder):
    exe = executor()
    train(exe, range(2))
    exe.save(folder)
    train(exe, [2])
    if rank() == 0:
        (path,) = folder.glob("*rank1*")
        header = int.from_bytes(path.read_bytes()[:8], "little")
        tensors = json.loads(path.read_bytes()[8 : 8 + header])
        moment = next(entry for key, entry in tensors.items() if "@m/" in key)
        flip(path, 8 + header + moment["data_offsets"][0])
    before = state(exe)
    error = error_of(exe.load, folder)
    assert_identical(state(exe), before)
    return error


def test_damage_in_one_ranks_share_changes_no_rank(on_ranks, tmp_path):
    for error in on_ranks(2, load_with_rank_1s_file_damaged, tmp_path):
        assert error.startswith("On rank 1:") and "does not match its checksum" in error


def test_a_load_that_a_save_overtakes_says_so(tmp_path):
    reading, writing, check = executor(), executor(), Reader.check_sizes
    writing.save(tmp_path)

    def overtaken(reader, names):
        check(reader, names)
        writing.save(tmp_path)

    with mock.patch.object(Reader, "check_sizes", overtaken):
        assert "load it again" in error_of(reading.load, tmp_path)


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    exe = executor()
    exe.save(tmp_path)
    exe.save(tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 3
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    assert "is not the manifest of a stepgraph checkpoint" in error_of(exe.save, tmp_path)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "my app"}'
    assert "could not be written" in error_of(exe.save, tmp_path / "model.safetensors")


def test_what_is_not_a_checkpoint_is_named(tmp_path):
    exe = executor()
    assert "There is no checkpoint in" in error_of(exe.load, tmp_path / "absent")
    assert "not the name of a folder" in error_of(exe.save, None)
    exe.save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    assert "format version 2" in error_of(read_checkpoint, tmp_path)
