"""Ranks enter the same collectives in the same order, or fail with a reason in bounded time."""

import contextlib
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.distributed import groups, watchdog
from stepgraph._runtime.distributed.checksums import checksum
from tests.support.distributed import (
    assert_identical,
    batch,
    error_of,
    forward,
    program,
    rank,
    state,
    train,
)
from tests.support.forks import forked_ranks, in_warm_process
from tests.support.models import export_holder

pytestmark = pytest.mark.timeout(240)


def holder(*names):
    exported = export_holder({name: torch.ones(2) for name in names})
    return exported.apply(P.Backward(), P.AllReduce(), P.Sgd(0.1))


def clipped(max_norm):
    return forward().apply(P.Backward(), P.AllReduce(), P.ClipByGlobalNorm(max_norm), P.Sgd(0.1))


DIFFERENCES = {
    "'first.weight' is f32[37,5] on rank 0, but f32[36,5] on rank 1": lambda: program(
        width=37 - rank()
    ),
    "merge length is 2 on rank 0, but 3 on rank 1": lambda: program(merge=2 + rank()),
    "order of parameters differs: number 1 is 'a' on rank 0, but 'b'": lambda: holder(
        *("ab", "ba")[rank()]
    ),
    "'b' is missing on rank 0, but f32[2] on rank 1": lambda: holder(*("a", "ab")[rank()]),
    "2.0)` on rank 1": lambda: clipped(1.0 + rank()),
    "without AllReduce": lambda: forward().apply(P.Backward(), P.Sgd(0.1)),
}


def start(message):
    return error_of(sg.Executor, DIFFERENCES[message](), device="cpu")


@pytest.mark.parametrize("message", DIFFERENCES)
def test_both_ranks_name_the_difference_before_the_first_run(on_ranks, message):
    first, second = on_ranks(2, start, message)
    assert message in first and first == second


def start_from_own_values():
    torch.manual_seed(rank())
    exported = export_holder({"w": torch.randn(3)})
    exe = sg.Executor(
        exported.apply(P.Backward(), P.AllReduce(), P.Sgd(0.1 + rank())), device="cpu"
    )
    return exe.scope["w"], exe.scope["@lr"]


def test_every_rank_starts_from_rank_zeros_state(on_ranks):
    torch.manual_seed(0)
    expected = (torch.randn(3), torch.tensor(0.1, dtype=torch.float64))
    assert_identical(on_ranks(2, start_from_own_values), [expected] * 2)


def uneven_then_flush():
    exe = sg.Executor(program(merge=4), device="cpu")
    train(exe, range(5 - rank()))
    return error_of(exe.flush)


def test_a_flush_after_five_and_four_batches_is_refused(on_ranks):
    for error in on_ranks(2, uneven_then_flush):
        assert "rank 0 in flush() after 5 runs; rank 1 in flush() after 4 runs" in error


def different_calls(folder):
    exe = sg.Executor(program(), device="cpu")
    errors = [
        error_of(exe.state_dict) if rank() else error_of(exe.save, folder),
        error_of(exe.scope.__getitem__, f"last.bias@{'mv'[rank()]}"),
    ]
    return errors, train(exe, [0]), exe.state_dict()


def test_different_collective_calls_are_named_and_training_goes_on(on_ranks, tmp_path):
    first, second = on_ranks(2, different_calls, tmp_path)
    assert first[0] == second[0]
    assert f"rank 0 in save({str(tmp_path)!r}); rank 1 in state_dict()" in first[0][0]
    assert "'last.bias@m'; rank 1 in a read of the sharded 'last.bias@v'" in first[0][1]
    assert_identical(first[2], second[2])


def assignments(folder):
    exe, errors = sg.Executor(program(batch_norm=True), device="cpu"), []
    before = state(exe)
    if rank() == 0:
        exe.scope["@lr"] = 0.0
    errors += [error_of(train, exe, [0]), error_of(exe.save, folder), error_of(exe.state_dict)]
    exe.scope["@lr"] = torch.tensor(0.02, dtype=torch.float64) if rank() else 0.02
    exe.scope["last.bias"] = before["last.bias"] + rank()
    errors.append(error_of(train, exe, [0]))
    exe.scope["last.bias"] = before["last.bias"]
    assert_identical(state(exe), before)
    exe.scope["norm.running_mean"] = torch.full((37,), rank())  # each rank has its own
    errors.append(error_of(train, exe, [0]))
    filled = sg.Scope()
    filled["last.bias"] = torch.full((3,), rank())
    return [*errors, error_of(train, sg.Executor(program(), device="cpu", scope=filled), [0])]


def test_assignments_that_differ_between_ranks_train_and_save_nothing(on_ranks, tmp_path):
    first, second = on_ranks(2, assignments, tmp_path / "saved")
    expected = ["'@lr' in the scope, but rank 1 has assigned nothing"] * 3
    differs = "'last.bias' in the scope, but rank 1 has assigned another value"
    for error, words in zip(first, [*expected, differs, "no error", differs], strict=True):
        assert words in error
    assert first == second and not (tmp_path / "saved").exists()


def tensor_group_parts_ways():
    passes = P.TensorParallel(2), P.Backward(), P.Sgd(0.1)
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    exported = sg.export(model, batch(0), fn=lambda m, x, label: F.cross_entropy(m(x), label))
    exe = sg.Executor(exported.apply(*passes), device="cpu")
    train(exe, range(2))
    return error_of(train, exe, [2 + rank()]), int(exe.scope["@step"])


def test_a_tensor_groups_feeds_are_compared_in_every_run(on_ranks):
    for error, updates in on_ranks(2, tensor_group_parts_ways):
        assert "their feeds 'x' differ" in error and updates == 2


def gathered_among(peers):
    world = groups.join_world(torch.device("cpu"))
    return rank() in peers and world.gather_on_hosts(peers, torch.tensor([rank(), 7])).tolist()


@pytest.mark.parametrize("peers", [[0, 1, 2, 3], [0, 2, 3], [1, 3]])
def test_any_set_of_hosts_gathers_in_order(on_ranks, peers):
    found = on_ranks(4, gathered_among, peers)
    assert [found[peer] for peer in peers] == [[[peer, 7] for peer in peers]] * len(peers)


def test_a_checksum_sees_any_change_and_no_layout(device):
    x = torch.randn(40, 300)
    swapped, nudged = x[[1, 0, *range(2, 40)]], x.clone()
    nudged[17, 3] = nudged[17, 3].nextafter(torch.tensor(9.0))
    assert len({checksum(each) for each in (x, -x, swapped, nudged, x.roll(1), x[:0])}) == 6
    shifted = torch.cat([x.new_zeros(1), x.flatten()]).half()[1:]
    assert checksum(shifted) == checksum(x.half().to(device).t().contiguous().t())


@pytest.mark.parametrize(("gpus", "apart"), [("abc", True), ("aba", False)])
def test_nccl_is_chosen_by_which_gpus_the_ranks_have(gpus, apart):
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as threads:
        found = threads.map(lambda r: groups.all_differ(store, r, 3, gpus[r]), range(3))
    assert list(found) == [apart] * 3 and store.num_keys() == 0


def outcomes(scenario, *args):
    """What each of two forked ranks returns; None for one that dies."""
    options = {"precision": "bf16", "merge": 2}
    program(**options)  # built once, before the fork

    def work(pipe):
        exe = sg.Executor(program(**options), device="cpu")
        pipe.send(scenario(exe, *args))
        time.sleep(60)  # its connections stay open until the test ends it

    with forked_ranks(2, work) as ranks:
        results = []
        for _, pipe in ranks:
            assert pipe.poll(30), "a rank hangs"
            try:
                results.append(pipe.recv())
            except EOFError:
                results.append(None)
        return results


def with_short_timeout(exe):
    """An evaluator. The timeout is cut last, so that a busy machine cannot make it strike early."""
    evaluator = sg.Executor(forward(), device="cpu", scope=exe.scope)
    train(exe, range(2))
    dist.barrier()
    groups._world.set_timeout(0.8)
    return evaluator


def alone(exe, call, caller, folder):
    evaluator = with_short_timeout(exe)
    calls = {
        "state_dict()": exe.state_dict,
        "flush()": exe.flush,
        "save(": lambda: exe.save(folder),
        "load(": lambda: exe.load(folder),
        "a read of the sharded 'last.bias@m'": lambda: exe.scope["last.bias@m"],
        "a read of another executor's sharded state": lambda: evaluator.run(batch(0)),
        "Executor()": lambda: sg.Executor(forward(), device="cpu", timeout=0.5),
    }
    return error_of(calls[call]) if rank() == caller else ""


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("call", "caller"),
    [
        ("state_dict()", 0),
        ("flush()", 1),
        ("save(", 0),
        ("load(", 1),
        ("a read of the sharded 'last.bias@m'", 0),
        ("a read of another executor's sharded state", 0),
        ("Executor()", 1),
    ],
)
def test_a_collective_call_on_one_rank_times_out_with_that_reason(tmp_path, call, caller):
    error = in_warm_process(outcomes, alone, call, caller, tmp_path)[caller]
    assert f"Rank {caller} is in {call}" in error
    seconds = 0.5 if call == "Executor()" else 0.8
    assert f"but rank {1 - caller} did not come within the timeout of {seconds} s" in error


def one_more_batch(exe):
    with_short_timeout(exe)
    return error_of(exe.state_dict) if rank() else error_of(train, exe, range(2))


def test_a_rank_with_more_batches_learns_where_the_other_is():
    first, second = in_warm_process(outcomes, one_more_batch)
    assert "Rank 0 lost the other ranks in run() after 3 runs" in first
    assert "state_dict() after 2 runs" in first
    assert "rank 0 did not come" in second


def other_rank_ends(exe, cleanly):
    if rank() == 1:
        if cleanly:
            groups._world._exit()  # forks run no exit handlers
        os._exit(0)
    return error_of(exe.state_dict) if cleanly else error_of(train, exe, range(2))


def test_a_dead_rank_is_an_error_at_once():
    error, _ = in_warm_process(outcomes, other_rank_ends, False)
    assert "Rank 0 lost the other ranks in run() after 1 run" in error


def test_nobody_waits_for_a_rank_whose_script_has_ended():
    error, _ = in_warm_process(outcomes, other_rank_ends, True)
    assert "Rank 1 has already reached the end of its script" in error


def after_the_group(exe):
    backend = exe._backend
    dist.destroy_process_group()
    return exe._backend is not backend, error_of(train, exe, [0])


def test_destroying_the_group_drops_the_back_end_with_its_graphs():
    for dropped, error in in_warm_process(outcomes, after_the_group):
        assert dropped and "has been destroyed" in error


@pytest.mark.parametrize("timeout", [0, -1, "60", float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    assert "timeout must be" in error_of(sg.Executor, forward(), timeout=timeout)


def test_the_watchdog_ends_a_stuck_rank_but_not_one_with_a_long_queue(monkeypatch):
    ended, output, began = threading.Event(), io.StringIO(), time.monotonic()
    monkeypatch.setattr(watchdog, "_SECONDS_BETWEEN_LOOKS", 0.01)
    dog = watchdog.Watchdog(3, torch.device("cpu"), lambda: "Rank 1 is elsewhere.")

    def end(status):
        dog._pending.clear()
        ended.set()

    with mock.patch.object(os, "_exit", end), contextlib.redirect_stderr(output):
        for finishes in (0.3, 0.6, 0.9, 1e9):
            event = SimpleNamespace(query=lambda at=began + finishes: time.monotonic() > at)
            dog.expect(event, 0.6)
        assert ended.wait(30)
    assert time.monotonic() - began > 1.4
    assert "rank 3 did not finish" in output.getvalue() and "elsewhere" in output.getvalue()
