"""ClipByGlobalNorm, GradientMerge, AllReduce and FeedGradients, each against eager PyTorch."""

import copy

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import as_feed, fed_program, run_updates

both_forms = pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
SGD, PARAMETERS = P.Sgd(1.0), 6  # plain SGD, since Adam and LAMB hide a wrong factor


@pytest.fixture(scope="module")
def model():
    return Mlp()


@pytest.fixture(scope="module")
def forward(model):
    return sg.export(model, mlp_batch())


def eager_update(model, batches, *, times=1.0, max_norm=None):
    """The model after one step on all the batches as one."""
    model = copy.deepcopy(model)
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    (model(**joined) * times).backward()
    if max_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    torch.optim.SGD(model.parameters(), 1.0).step()
    return model


def train(program, *batches_by_rank):
    exe = sg.Executor(program, device="cpu")
    for batch in batches_by_rank[exe.data_rank]:
        exe.run(batch)
    return exe


def trained_state(*arguments):
    return train(*arguments).state_dict()


def update_block(program):
    return str(program).partition("\nupdate every")[2]


@pytest.mark.parametrize("max_norm", [1e-2, 1e3], ids=["clips", "leaves-alone"])
def test_clip(model, forward, max_norm):
    program, batches = forward.apply(P.Backward(), P.ClipByGlobalNorm(max_norm), SGD), [mlp_batch()]
    counts = program.op_counts()
    assert (counts["global_norm"], counts["clip_factor"], counts["scale"]) == (1, 1, PARAMETERS)
    expected = eager_update(model, batches, max_norm=max_norm).state_dict()
    torch.testing.assert_close(trained_state(program, batches), expected)


@both_forms
def test_clip_sums_half_precision_gradients_beyond_their_range(fuse, device):
    tensors = {"w": torch.zeros(1000).half()}
    program = fed_program(tensors, P.ClipByGlobalNorm(1.0), SGD, *fuse)
    scope = run_updates(program, [{"w": torch.full((1000,), 400.0).half()}], device).scope
    assert scope["@grad_norm"].item() == pytest.approx(400 * 1000**0.5)
    assert scope["w"].norm().item() == pytest.approx(1)


@pytest.mark.parametrize("avg", [True, False])
def test_merge_waits_for_its_last_run_and_then_equals_one_batch(model, forward, avg):
    program = forward.apply(P.Backward(), P.GradientMerge(3, avg=avg), SGD)
    assert update_block(program).startswith(" 3:")
    assert "accumulate(" not in update_block(program)
    assert program.op_counts()["accumulate"] == PARAMETERS + avg  # a mean also counts the runs
    exe = sg.Executor(program, device="cpu")
    for _ in range(2):
        batches = [mlp_batch() for _ in range(3)]
        for batch in batches:
            torch.testing.assert_close(exe.state_dict(), model.state_dict())
            exe.run(batch)
        model = eager_update(model, batches, times=1 if avg else 3)
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


@both_forms
def test_a_flush_applies_the_mean_of_the_runs_that_there_were(model, forward, fuse):
    batches = [mlp_batch() for _ in range(14)]
    exe = train(forward.apply(P.Backward(), P.GradientMerge(4), SGD, *fuse), batches[:10])
    exe.flush()
    exe.flush()  # has nothing left to apply
    for batch in batches[10:]:
        exe.run(batch)
    for window in (batches[:4], batches[4:8], batches[8:10], batches[10:]):
        model = eager_update(model, window)
    assert exe.scope["@step"] == 4
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


@both_forms
def test_merge_adds_half_precision_gradients_in_fp32(fuse, device):
    program = fed_program({"w": torch.zeros(1).half()}, P.GradientMerge(3, avg=False), SGD, *fuse)
    runs = [{"w": torch.tensor([value]).half()} for value in (60000.0, 60000.0, 0.125)]
    assert run_updates(program, runs, device).scope["w"] == -120000.125


def test_a_merge_of_one_says_that_it_did_nothing(forward):
    assert "nothing to do" in forward.apply(P.Backward(), P.GradientMerge(1)).history[-1]


@pytest.mark.parametrize("avg", [True, False])
def test_all_reduce_equals_one_batch_on_one_rank(model, forward, avg, on_ranks):
    program = forward.apply(P.Backward(), P.AllReduce(avg=avg), SGD)
    assert update_block(program).count("= all_reduce(") == PARAMETERS
    first, second = [mlp_batch()], [mlp_batch()]
    alone = eager_update(model, first).state_dict()
    torch.testing.assert_close(trained_state(program, first), alone)
    together = eager_update(model, first + second, times=1 if avg else 2).state_dict()
    for state in on_ranks(2, trained_state, program, first, second):
        torch.testing.assert_close(state, together)


def test_passes_before_a_merge_act_on_every_run(forward):
    merge, others = P.GradientMerge(2), (P.AllReduce(), P.ClipByGlobalNorm(1.0))
    every_run = forward.apply(P.Backward(), *others, merge, SGD)
    once = forward.apply(P.Backward(), merge, *others, SGD)
    for op in ("= all_reduce(", "= clip_factor("):
        assert op in str(every_run) and op not in update_block(every_run)
        assert op in update_block(once)


def test_fed_gradients_replace_the_forward(model, forward):
    program = forward.apply(P.FeedGradients(), P.LossScale(init=8.0), SGD)
    assert dict(program.feeds) == as_feed(program.parameters)
    assert not program.outputs
    assert program.op_counts()["linear"] == program.op_counts()["grad"] == 0
    stepped = eager_update(model, [mlp_batch()])
    feed = as_feed({name: parameter.grad for name, parameter in stepped.named_parameters()})
    exe = sg.Executor(program, device="cpu")
    torch.testing.assert_close(exe.run(feed, list(feed)), feed)
    torch.testing.assert_close(exe.state_dict(), stepped.state_dict())


def test_only_parameters_that_backward_would_reach_are_fed():
    model = Mlp()
    model.unused = torch.nn.Parameter(torch.ones(2))
    model.first.requires_grad_(False)
    program = sg.export(model, mlp_batch()).apply(P.FeedGradients())
    assert {name.split(".")[0] for name in program.feeds} == {"norm", "last"}
    with pytest.raises(sg.StepgraphError, match="No parameter is trained"):
        sg.export(model.requires_grad_(False), mlp_batch()).apply(P.FeedGradients())


@pytest.mark.parametrize(
    "make",
    [
        lambda: P.ClipByGlobalNorm(0),
        lambda: P.ClipByGlobalNorm(float("nan")),
        lambda: P.GradientMerge(0),
        lambda: P.GradientMerge(2.5),
        lambda: P.GradientMerge(2, avg="no"),
        lambda: P.AllReduce(avg=None),
    ],
)
def test_bad_options(make):
    with pytest.raises(sg.StepgraphError, match="cannot take"):
        make()


@pytest.mark.parametrize("merge_steps", [1, 2])
@pytest.mark.parametrize("poison", [torch.nan, 1e38])
def test_a_skipped_update_leaves_the_buffers_finite(poison, merge_steps):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("log_zero", torch.zeros(()))

    def step(model, x):
        model.log_zero.fill_(-torch.inf)
        return (model(x) * x).square().mean()

    x = torch.randn(6, 4)
    passes = P.training(P.Sgd(0.1), precision="fp32", merge_steps=merge_steps)
    exe = sg.Executor(sg.export(model, {"x": x}, fn=step).apply(*passes), device="cpu")
    for feed in [x * poison, x][:merge_steps]:
        exe.run({"x": feed})
    assert exe.scope["@skipped"] and exe.scope["1.running_var"].isfinite().all()
    exe.run({"x": x})
    assert exe.scope["1.running_mean"].isfinite().all() and exe.scope["log_zero"] == -torch.inf
