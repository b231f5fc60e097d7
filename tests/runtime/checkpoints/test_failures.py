"""No failure of a save loses the previous checkpoint, and no damage gets past a load."""

import collections
import errno
import functools
import itertools
import json
import math
import os
import random
import resource
import shutil
import time
import warnings
from unittest import mock

import pytest
import torch

import stepgraph as sg
from stepgraph._runtime.checkpoints import saving
from stepgraph._runtime.checkpoints.folder import Replacement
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


@pytest.mark.slow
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
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    assert "format version 3" in error_of(read_checkpoint, tmp_path)


@pytest.mark.parametrize("depth", [150, 990, 100_000])
def test_deep_nesting_is_refused_in_a_manifest_and_in_extra(tmp_path, depth):
    exe, extra = executor(), functools.reduce(lambda inner, _: [inner], range(depth), 0)
    assert "extra cannot be stored" in error_of(exe.save, tmp_path, extra)
    start = '{"format": "stepgraph-checkpoint", "version": 1, "content": {"extra": '
    (tmp_path / "manifest.json").write_text(start + "[" * depth + "]" * depth + "}}")
    assert "nested too deeply" in error_of(exe.load, tmp_path)
    deepest = functools.reduce(lambda inner, _: [inner], range(100), 0)
    exe.save(tmp_path, deepest)
    assert exe.load(tmp_path) == deepest


@pytest.mark.parametrize("exists", [True, False], ids=["replacing", "first"])
@pytest.mark.parametrize("finishes", [True, False], ids=["whole", "killed"])
def test_another_job_may_save_between_any_two_steps_of_a_save(tmp_path, exists, finishes):
    ours, theirs, reader, refusals = executor(), executor(), executor(), 0
    stamp(ours, 1), stamp(theirs, 2)
    for moment in itertools.count():
        folder, calls = tmp_path / str(moment) / "checkpoint", itertools.count()
        if exists:
            ours.save(folder, 1)

        def interleaved(real, *args, moment=moment, calls=calls, folder=folder, **options):
            if next(calls) == moment:
                theirs.save(folder, 2) if finishes else Replacement.begin(folder)
            return real(*args, **options)

        steps = ("listdir", "mkdir", "unlink", "fsync", "replace", "rename")
        wrapped = {step: functools.partial(interleaved, getattr(os, step)) for step in steps}
        with mock.patch.multiple(os, **wrapped):
            error = error_of(ours.save, folder, 1)
        assert error == "no error" or "another job saved" in error
        refusals += error != "no error"
        if exists or finishes or error == "no error":
            assert stamp_in(folder, reader) in (1, 2)
        ours.save(folder, 1)
        assert len(list(folder.parent.rglob("*"))) == 3
        if next(calls) <= moment:
            break
    assert refusals > 2


def save_what_diverged(folder, name, value):
    exe = executor()
    stamp(exe, 1)
    exe.save(folder / "run", 1)
    poisoned = exe.scope[name]
    poisoned.view(-1)[-1] = value
    exe._storage.write(name, poisoned)
    error = error_of(exe.save, folder / "run", 2)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            exe.save(folder / "elsewhere")
    return error, stamp_in(folder / "run"), [str(warning.message) for warning in said]


@pytest.mark.parametrize(
    ("name", "value", "ranks"),
    [("first.weight", math.nan, 1), ("last.bias", -math.inf, 1), ("last.bias@v", math.inf, 2)],
)
def test_a_state_that_diverged_does_not_replace_a_good_one(on_ranks, tmp_path, name, value, ranks):
    case = (tmp_path, name, value)
    found = on_ranks(2, save_what_diverged, *case) if ranks > 1 else [save_what_diverged(*case)]
    assert [name in message for message in found[0][2]] == [True]
    for error, number, _ in found:
        assert f"in {name!r}, which the checkpoint" in error
        assert number == 1


def test_state_that_is_meant_to_be_infinite_is_saved(tmp_path):
    def loss(model, x):
        model.least.copy_(torch.minimum(model.least, x.min(0).values))
        return (model(x) + model.mask).softmax(-1)[:, 0].sum()

    model, x = torch.nn.Linear(2, 2), torch.ones(3, 2)
    model.register_buffer("least", torch.full((2,), math.inf))
    model.register_buffer("mask", torch.zeros(2))
    exe = sg.Executor(sg.export(model, {"x": x}, fn=loss), device="cpu")
    exe.save(tmp_path)
    exe.scope["mask"] = [0, -math.inf]
    exe.save(tmp_path)
    assert read_checkpoint(tmp_path)["mask"].tolist() == [0, -math.inf]
    exe.scope["least"] = [math.inf, math.nan]
    assert "NaN in 'least'" in error_of(exe.save, tmp_path)
