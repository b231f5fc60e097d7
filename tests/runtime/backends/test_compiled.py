"""The compiled back end. Its C++ for the CPU is slow to build, so the programs are tiny."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.backends.compiled import backend, compiling, cuda_graphs
from tests.support import distributed
from tests.support.lowering import Storable, without_inductor
from tests.support.models import Mlp, mlp_batch


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    forward = sg.export(model, mlp_batch(), fn=lambda m, x, label: F.cross_entropy(m(x), label))
    return forward.apply(P.Backward(), P.Sgd(0.1, momentum=0.9), P.FuseOptimizer())


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """The symbols of each trace that is made, under an empty cache."""
    monkeypatch.setenv("STEPGRAPH_CACHE", str(tmp_path))
    made, expand = [], compiling.expand
    monkeypatch.setattr(compiling, "expand", lambda *args: made.append(args[4]) or expand(*args))
    return made


def assert_follows_reference(exe, batches, rates=None):
    reference = sg.Executor(exe.program, device=exe.device, backend="reference")
    found, expected = [], []
    for index, batch in enumerate(batches):
        for executor, losses in ((exe, found), (reference, expected)):
            if rates:
                executor.scope["@lr"] = rates[index]
            losses.append(executor.run(batch))
    torch.testing.assert_close(
        found, expected, rtol=1e-4, atol=1e-5
    )  # read only now: each is its own
    torch.testing.assert_close(dict(exe.scope), dict(reference.scope), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_second_start_neither_traces_nor_compiles(program, device, traces, tmp_path, caplog):
    def start():
        exe = sg.Executor(program, device=device, backend="compiled")
        assert_follows_reference(exe, [mlp_batch() for _ in range(3)])

    start(), start()
    assert len(traces) == 1

    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    with caplog.at_level(logging.WARNING):
        start(), start()
    assert len(traces) == 2 and "damaged" in caplog.text


@pytest.mark.quick(1)
@pytest.mark.parametrize("fusion", [[P.FuseOptimizer()], []], ids=["fused", "unfused"])
def test_a_product_with_one_is_no_view_of_the_weights(fusion, device):
    def function(m, x):
        joined = torch.cat([layer.weight for layer in m])
        return {"loss": F.linear(x, joined).sin().mean(), "a": joined * 1.0, "b": m[0].weight * 1.0}

    model, feed = nn.ModuleList(nn.Linear(8, 8, False) for _ in range(2)), {"x": torch.randn(3, 8)}
    program = sg.export(model, feed, fn=function).apply(P.Backward(), P.Sgd(0.5), *fusion)
    exe = sg.Executor(program, device=device, backend="compiled")
    found = exe.run(feed, ["loss", "a", "b"])
    torch.testing.assert_close(found, function(model, **feed), check_device=False)


def test_a_changed_program_or_switch_does_not_get_the_cached_code(traces, monkeypatch):
    for factor, skipped in ((2.0, ""), (3.0, ""), (2.0, ""), (2.0, "AssignEarly")):
        monkeypatch.setenv("STEPGRAPH_SKIP_PASSES", skipped)
        scaled = sg.export(nn.Identity(), {"x": torch.ones(2)}, fn=lambda _, x, k=factor: x * k)
        exe = sg.Executor(scaled, device="cpu", backend="compiled")
        with without_inductor(Storable):
            assert exe.run({"x": torch.ones(2)})["output"].tolist() == [factor] * 2
    assert len(traces) == 3


def test_a_recompilation_says_what_caused_it(traces, caplog):
    forward = sg.export(nn.Identity(), {"x": torch.ones(2)}, fn=lambda _, x: {"a": -x, "b": x + 1})
    exe = sg.Executor(forward, device="cpu", backend="compiled")
    with without_inductor(Storable):
        for rows, fetch in (2, "a"), (2, "a"), (3, "a"), (2, "a"), (3, "b"):
            exe.run({"x": torch.ones(rows)}, fetch)
    assert [message.partition("because ")[2] for message in caplog.messages] == [
        "batch is 3 and was 2, and its code holds only where batch == 2.",
        "this run fetches b, and an earlier one fetched a.",
    ]


@pytest.mark.quick(0)
def test_varying_sizes_share_one_compilation(program, device, traces):
    exe = sg.Executor(program, device=device)
    exe._backend = backend.CompiledBackend(program._body, exe._storage, generalize=True)
    assert_follows_reference(exe, [mlp_batch(rows) for rows in (6, 7, 9, 6, 7, 12, 7, 5, 9)])
    assert traces == [[], ["batch"]]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.linalg.svdvals, "linalg_svd waits for the GPU"),
        (torch.linalg.eigvalsh, "linalg_eigh waits for the GPU"),
        (torch.linalg.pinv, "linalg_pinv waits for the GPU"),
        (torch.linalg.inv, ""),
    ],
)
def test_ops_that_no_graph_can_hold_are_known_before_a_capture(function, reason):
    feed = {"x": torch.randn(2, 4, 4)}
    program = sg.export(nn.Identity(), feed, fn=lambda _, x: function(x))
    exe = sg.Executor(program, device="cpu", backend="compiled")
    with without_inductor():
        exe.run(feed)
    ((code,),) = exe._backend.lowered.values()
    assert code.uncapturable_reason == reason


@pytest.mark.gpu
def test_the_rate_and_the_bias_correction_are_live_in_replays():
    program = sg.export(Mlp(), mlp_batch()).apply(*P.training(P.Lamb(1e-2), precision="fp32"))
    exe, rates = sg.Executor(program), [1e-3 * min(step + 1, 20 - step) for step in range(20)]
    assert_follows_reference(exe, [mlp_batch() for _ in rates], rates)
    assert len(exe._backend.graphs._captured) == 1


@pytest.mark.gpu
def test_replays_draw_new_masks_and_follow_the_generator():
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5))
    feed = {"input": torch.randn(8, 4)}
    exe = sg.Executor(sg.export(model, feed))

    def three_runs():
        torch.manual_seed(5)
        return torch.stack([exe.run(feed)["output"] for _ in range(3)])

    first = three_runs()  # the first of these is not captured, yet draws alike
    assert not torch.equal(first[1], first[2])
    assert torch.equal(first, three_runs())


@pytest.mark.gpu
def test_the_graph_cache_is_bounded_and_memory_levels_off(program, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 4)
    exe, reserved = sg.Executor(program), []
    sizes = [*torch.randint(2, 20, (60,)).tolist(), *[30] * 40]
    assert_follows_reference(exe, [mlp_batch(rows) for rows in sizes[:20]])
    for _ in range(3):
        for rows in sizes:
            exe.run(mlp_batch(rows))
        reserved.append(torch.cuda.memory_reserved())
    kept = exe._backend.graphs._captured
    assert len(kept) == 4 and any(("batch", 30) in key for key in kept)
    assert reserved[2] <= reserved[1]


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device():
    passes = P.training(P.Lamb(1e-2), precision="fp16", merge_steps=2, max_norm=1.0)
    exe = sg.Executor(sg.export(Mlp(), mlp_batch()).apply(*passes))
    batch = {name: x.cuda() for name, x in mlp_batch().items()}
    for _ in range(4):
        exe.run(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(40):
            exe.run(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert exe.scope["@step"] > 10


def test_a_profile_names_ops_and_modules(device):
    program = sg.export(Mlp(), mlp_batch()).apply(P.Backward(), P.Lamb(1e-2), P.FuseOptimizer())
    profile = sg.profile(program, device=device)
    for name in ("linear", "grad[layer_norm]", "distributed_fused_lamb"):
        assert profile.by_op[name] > 0
    assert profile.by_module["first"] > 0
    assert sum(profile.by_module.values()) == pytest.approx(sum(profile.by_op.values()))
    assert any("lamb_kernel" in name for name in profile.by_kernel) == (device == "cuda")
    assert "ms by module" in str(profile)


def test_a_profile_leaves_the_generator_as_it_was(device):
    program = sg.export(nn.Dropout(0.5), {"input": torch.ones(4, 8)})
    torch.manual_seed(3)
    expected = torch.rand(4, device=device)
    torch.manual_seed(3)
    sg.profile(program, device=device)
    assert torch.equal(torch.rand(4, device=device), expected)


@pytest.mark.gpu
def test_how_fast_kernels_happen_to_run_changes_no_bit(monkeypatch):
    monkeypatch.setenv("STEPGRAPH_CACHE", "")
    program = distributed.program("fp16", merge=2, dropout=0.3, batch_norm=True)

    def trained(sign):
        tuned = []

        def timings(tuner, *args, **kwargs):
            tuned.append(tuner)
            return {launcher: sign * place for place, launcher in enumerate(tuner.launchers)}

        monkeypatch.setattr(CachingAutotuner, "benchmark_all_configs", timings)
        torch.manual_seed(0)
        with fresh_cache():
            exe = sg.Executor(program, device="cuda", backend="compiled")
            losses = distributed.train(exe, range(12))
        assert tuned
        return losses, distributed.state(exe)

    distributed.assert_identical(trained(1), trained(-1))
