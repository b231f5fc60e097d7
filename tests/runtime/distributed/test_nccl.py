"""Compiled steps on NCCL ranks that share one GPU. This checks results, not speed."""

import json
import os
from unittest import mock

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import assert_identical, batch, lasting, program, rank, state, train

pytestmark = pytest.mark.gpu
OPTIONS = {"merge": 2, "weight": "count"}


def trained(precision, backend, options):
    options = OPTIONS | options
    exe = sg.Executor(program(precision, **options), device="cuda", backend=backend)
    before = state(exe)
    train(exe, range(4 * options["merge"]))
    if backend == "compiled":
        assert exe._storage.context.kernels["CUDA graph"] == "yes"
        assert len(exe._backend.graphs._captured) == options["merge"]  # with and without the update
    after = lasting(state(exe))
    return {name: after[name].double() - before[name].double() for name in after}


def assert_same_changes(actual, expected, tolerance):
    errors = {
        n: float((actual[n] - e).norm() / e.norm().clamp(min=1e-30)) for n, e in expected.items()
    }
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 1e-1)])
def test_two_compiled_ranks_equal_one_unfused_rank(on_ranks, precision, tolerance):
    first, second = on_ranks(2, trained, precision, "compiled", {}, backend="nccl", timeout=150)
    assert_identical(first, second)
    assert first["@step"] == 4
    assert_same_changes(first, trained(precision, "reference", {"fused": False}), tolerance)


def with_own_sizes():
    """Only rank 1's sizes vary. NCCL needs both to replay a graph in the same runs."""
    states, replays, replay = [], [], torch.cuda.CUDAGraph.replay

    def noted(graph):
        replays.append(step)
        replay(graph)

    for backend in ("auto", "reference"):
        exe = sg.Executor(program(weight="count"), device="cuda", backend=backend)
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", noted):
            for step, rows in enumerate([4, 4, 5, 6, 5, 7, 4]):
                exe.run(batch(2 * step + rank(), rows=rows if rank() else 4))
        states.append(state(exe))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)
    assert replays == [1, 4, 6] and os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == "1"


def test_ranks_may_be_fed_different_sizes(on_ranks):
    on_ranks(2, with_own_sizes, backend="nccl", timeout=150)


def straight_and_resumed(folder):
    def make():
        options = {"merge": 2, "dropout": 0.3, "batch_norm": True}
        return sg.Executor(program("fp16", **options), device="cuda", backend="compiled")

    straight, resumed = make(), make()
    train(straight, range(5))
    straight.save(folder)
    expected = train(straight, range(5, 12)), state(straight)
    torch.manual_seed(99)
    resumed.load(folder)
    assert_identical((train(resumed, range(5, 12)), state(resumed)), expected)
    straight.load(folder)  # into graphs that are already captured
    assert_identical((train(straight, range(5, 12)), state(straight)), expected)


def test_a_compiled_resume_is_bit_equal(on_ranks, tmp_path):
    on_ranks(2, straight_and_resumed, tmp_path, backend="nccl", timeout=150)


def test_a_compiled_resume_on_one_rank_is_bit_equal(tmp_path):
    straight_and_resumed(tmp_path)


def kernels_of_a_replay(folder):
    model = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(1024, 1024), nn.Tanh())))
    feed = {"x": torch.randn(8192, 1024)}
    exported = sg.export(model, feed, fn=lambda m, x: m(x).square().mean())
    passes = P.Backward(), P.AllReduce(), P.Lamb(1e-3), P.FuseOptimizer(bucket_mb=4)
    exe = sg.Executor(exported.apply(*passes), device="cuda", backend="compiled")
    feed = {"x": feed["x"].cuda()}
    for _ in range(3):
        exe.run(feed)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        exe.run(feed)
        torch.cuda.synchronize()
    trace = folder / f"{rank()}.json"
    profile.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    return [(e["name"].lower(), e["ts"]) for e in events if e.get("cat") == "kernel"]


def test_reductions_start_during_the_backward_of_a_replayed_graph(on_ranks, tmp_path):
    for kernels in on_ranks(2, kernels_of_a_replay, tmp_path, backend="nccl", timeout=150):
        reductions = [start for name, start in kernels if "reducescatter" in name]
        products = [start for name, start in kernels if "gemm" in name or "nvjet" in name]
        assert len(reductions) >= 6 and len(products) >= 17, kernels
        later = sum(start > min(reductions) for start in products)
        print(f"FIGURE {later} of {len(products)} products start after the first reduce-scatter")
        assert later >= 1


def test_the_hierarchical_reduction_in_a_cuda_graph(on_ranks):
    grouped, unfused = {"merge": 1, "group_size": 2}, {"merge": 1, "fused": False}
    results = on_ranks(4, trained, "fp32", "compiled", grouped, backend="nccl", timeout=150)
    assert_identical(results, results[:1] * 4)
    assert_same_changes(results[0], trained("fp32", "reference", unfused), 1e-3)
