"""Experts dealt out over gloo ranks, against one process that holds them all."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.passes.experts.expert_ranks import compared
from tests.support.moe import batch_of, export_fixed, mixture, mlp, step, step_by_loop
from tests.support.sharding import eager, traced_for_any_size

RANKS = 4


def observe(programs, batches, fetch, device):
    found = []
    for program in programs:
        exe = sg.Executor(program, device=device, backend="reference")
        found.append({n: x.cpu() for n, x in exe.run(batches[dist.get_rank()], fetch).items()})
    return found


def without_aux(function):
    def run(layer, **batch):
        found = function(layer, **batch)
        return found | {"loss": (found["y"] * batch["cotangent"]).sum()}

    return run


@pytest.mark.quick(1)
@pytest.mark.parametrize("distinct", [False, True], ids=["identities", "distinct"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [32, 144])
def test_colossalai_top_2_scenario(on_ranks, device, width, dtype, distinct):
    experts = [nn.Linear(width, width) if distinct else nn.Identity() for _ in range(RANKS)]
    layer = sg.nn.MoE(width, experts, capacity_factor=1.0).to(dtype)
    batches = [batch_of(32, width, dtype=dtype) for _ in range(RANKS)]
    ours, loop = (f if distinct else without_aux(f) for f in (step, step_by_loop))
    dealt = export_fixed(layer, batches[0], ours).apply(P.ExpertParallel(RANKS))
    programs = [dealt.apply(*fuse, P.Backward(inputs=["x"])) for fuse in ([P.FuseMoe()], [])]
    near, gate = (1e-6, 5e-5) if dtype == torch.float32 else (1e-2, 2e-1)
    limits = {"y": near, "x@GRAD": near, "aux": near, "dropped": 0, "gate.weight@GRAD": gate}
    of_experts = [f"experts.{name}@GRAD" for name, _ in layer.experts.named_parameters()]
    limits |= dict.fromkeys(of_experts, gate)
    observed = on_ranks(RANKS, observe, programs, batches, list(limits), device)

    exact, wide = [], copy.deepcopy(layer).double()
    for batch in batches:
        batch = {name: tensor.double().requires_grad_() for name, tensor in batch.items()}
        exact.append(eager(wide, batch, loop) | {"x@GRAD": batch["x"].grad})
    means = {name: sum(own[name] for own in exact) / RANKS for name in of_experts}
    assert any(own["dropped"].any() for own in exact)
    for (fused, unfused), own in zip(observed, exact, strict=True):
        for name, limit in limits.items():
            assert (fused[name] - unfused[name]).abs().max() <= limit, name
            assert (fused[name] - (own | means)[name]).abs().max() <= limit, name


def train(program, batches, load=None, save=None):
    exe = sg.Executor(program, device="cpu")
    if load:
        exe.load(load)
    for batch in batches[exe.data_rank :: exe.data_size]:
        exe.run(batch)
    if save:
        exe.save(save)
    state = {name: exe.scope[name] for name in exe.scope if "@merged" not in name}
    return state, exe.state_dict(), sum(x.numel() for x in exe._storage.tensors.values())


@functools.cache
def exported():
    torch.manual_seed(2)
    layer = mixture(capacity_factor=1.0)
    return layer, export_fixed(layer, batch_of(12, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "optimizer", "fused"),
    [
        (2, P.Lamb(0.01, no_decay=["*.bias"]), True),
        (4, P.Lamb(0.01), False),
        (2, P.AdamW(0.01), True),
        (4, P.Sgd(0.1, momentum=0.9), True),
    ],
    ids=["fused LAMB", "LAMB", "sharded AdamW", "fused SGD without replicas"],
)
def test_training_and_checkpoints_equal_one_process(on_ranks, tmp_path, size, optimizer, fused):
    layer, forward = exported()
    batches = [batch_of(12, 8) for _ in range(3 * RANKS)]
    update = (P.AllReduce(), P.ClipByGlobalNorm(0.5), optimizer)
    alone = forward.apply(P.Backward(), P.GradientMerge(RANKS), *update)
    early, late = ([P.FuseMoe()], [P.FuseOptimizer()]) if fused else ([], [])
    forward.apply(P.ExpertParallel(size), *early, P.Backward(), *update, *late).save(tmp_path / "p")
    dealt = sg.load(tmp_path / "p")
    assert dealt.parameters == forward.parameters

    # The three updates pass through a checkpoint each way: one process, four, and one again.
    train(alone, batches[:4], save=tmp_path / "first")
    ranks = on_ranks(RANKS, train, dealt, batches[4:8], tmp_path / "first", tmp_path / "second")
    expected, weights, stored = train(alone, batches[:8])
    assert expected["@grad_norm"] > 0.5
    for state, state_dict, _ in ranks:
        torch.testing.assert_close((state, state_dict), (expected, weights))
    copy.deepcopy(layer).load_state_dict(ranks[-1][1])
    assert fused or all(own < stored / size for *_, own in ranks)
    resumed = train(alone, batches[8:], load=tmp_path / "second")
    torch.testing.assert_close(resumed[0], train(alone, batches)[0])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(RANKS, marks=pytest.mark.slow)])
def test_compare_accepts_it_with_amp_dropout_and_a_merge(on_ranks, ranks):
    layer = sg.nn.MoE(8, [mlp(8, 8, nn.Dropout(0.2)) for _ in range(2)])
    batches = [batch_of(12, 8) for _ in range(4)]
    passes = P.training(P.Lamb(0.01), precision="bf16", merge_steps=2, max_norm=1.0)
    program = export_fixed(layer, batches[0]).apply(P.ExpertParallel(2), *passes)
    assert program.op_counts()["send_tokens"] == 1
    for ok, report in on_ranks(ranks, compared, program, batches):
        assert ok, report


def resume_half_a_merge(programs, batches, folder):
    whole = train(programs[0], batches)[0]
    train(programs[0], batches[:RANKS], save=folder)
    torch.testing.assert_close(train(programs[0], batches[RANKS:], load=folder)[0], whole)
    with pytest.raises(sg.StepgraphError, match="cannot carry over"):
        train(programs[1], [], load=folder)


@pytest.mark.slow
def test_half_a_merge_resumes_only_with_the_same_groups(on_ranks, tmp_path):
    passes = P.Backward(), P.GradientMerge(2), P.AllReduce(), P.Sgd(0.1)
    dealt = exported()[1].apply(P.ExpertParallel(RANKS), *passes)
    batches = [batch_of(12, 8) for _ in range(2 * RANKS)]
    on_ranks(RANKS, resume_half_a_merge, [dealt, dealt.baseline()], batches, tmp_path / "half")


def run_at_other_sizes(program, batches):
    exe, rank = sg.Executor(program, device="cpu"), dist.get_rank()
    with pytest.raises(sg.StepgraphError, match=r"\[12\] on rank [02], but \[4\] on rank [13]"):
        exe.run(batch_of(2 if rank % 2 else 9, 8))
    return exe.run(batches[rank])["y"]


@pytest.mark.slow
def test_sizes_may_vary_between_runs_but_not_between_ranks(on_ranks):
    layer, batches = mixture(experts=2), [batch_of(5, 8) for _ in range(RANKS)]
    program = sg.export(layer, batch_of(12, 8), fn=step).apply(P.ExpertParallel(2), P.FuseMoe())
    found = on_ranks(RANKS, run_at_other_sizes, program, batches)
    torch.testing.assert_close(found, [layer(batch["x"])[0] for batch in batches])


@pytest.mark.slow
def test_one_trace_serves_all_capacities(on_ranks):
    layer, batches = mixture(experts=2), [batch_of(rows, 8) for rows in (6, 9, 20, 13)]
    passes = P.ExpertParallel(2), P.FuseMoe(), P.Backward()
    program = sg.export(layer, batches[0], fn=step).apply(*passes)
    for found, traces in on_ranks(2, traced_for_any_size, program, batches):
        for run, batch in zip(found, batches, strict=True):
            expected = eager(layer, batch, step)
            torch.testing.assert_close(run, {name: expected[name] for name in run})
        assert traces == 2  # for the first size, and for all others


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([P.ExpertParallel(3)], "4 experts of the layer do not divide among 3 ranks"),
        ([P.FuseMoe(), P.ExpertParallel(2)], "before FuseMoe"),
        ([P.TensorParallel(2), P.ExpertParallel(2)], "move ExpertParallel before TensorParallel"),
        ([P.ExpertParallel(2), P.Backward(freeze=["experts.1.*"])], "covers only some"),
        ([P.ExpertParallel(2), P.Amp("bf16", skip=["experts.0"])], "covers only some"),
        ([P.ExpertParallel(2), P.Backward(weight="aux")], "each rank's own"),
        ([P.ExpertParallel(2), P.Backward(), P.ClipByGlobalNorm(1.0)], "after AllReduce"),
    ],
)
def test_pipelines_that_cannot_be_right_are_refused(passes, message):
    with pytest.raises(sg.StepgraphError, match=message):
        exported()[1].apply(*passes)


def penalized(layer, x, cotangent):
    return step(layer, x, cotangent)["loss"] + layer.experts[0][0].weight.sum()


@pytest.mark.parametrize(
    ("second", "fn", "message"),
    [
        (lambda: mlp(8, 6), step, "is unlike"),
        (lambda: mlp(8, 12, nn.BatchNorm1d(12)), step, "write state"),
        (lambda: mlp(8), penalized, "also used outside"),
    ],
)
def test_experts_that_cannot_be_dealt_out_are_refused(second, fn, message):
    layer = sg.nn.MoE(8, [mlp(8), second()])
    forward = export_fixed(layer, batch_of(12, 8), fn)
    with pytest.raises(sg.StepgraphError, match=message):
        forward.apply(P.ExpertParallel(2))


def test_one_module_as_experts_of_different_ranks_is_refused():
    a, b = mlp(8), mlp(8)
    for experts, message in (([a, a, a, b], "also used"), ([a, b, b, a], "different ranks")):
        with pytest.raises(sg.StepgraphError, match=message):
            export_fixed(sg.nn.MoE(8, experts), batch_of(12, 8)).apply(P.ExpertParallel(2))
