"""The executor on one rank: what it fetches, what it owns, and what it refuses."""

import copy

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import assert_same_bits, global_norm, state_of


@pytest.fixture(scope="module")
def model():
    model = Mlp()
    model.norm.bias.requires_grad_(False)
    return model


@pytest.fixture(scope="module")
def forward(model):
    def step(model, x, label):
        return {"loss": model(x, label), "hidden": model.first(x)}

    return sg.export(model, mlp_batch(), fn=step)


@pytest.fixture(scope="module", params=[[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
def training(forward, request):
    scale, clip = P.LossScale(init=1024.0), P.ClipByGlobalNorm(0.01)
    return forward.apply(P.Backward(), scale, clip, P.Lamb(0.1), *request.param)


def test_the_default_fetch_is_the_loss_when_training_and_else_everything(forward, training):
    assert list(sg.Executor(training, device="cpu").run(mlp_batch())) == ["loss"]
    assert list(sg.Executor(forward, device="cpu").run(mlp_batch())) == ["loss", "hidden"]


def test_a_run_that_fetches_nothing_still_trains(training):
    silent, usual = (sg.Executor(training, device="cpu") for _ in range(2))
    batch = mlp_batch()
    assert silent.run(batch, []) == {}
    usual.run(batch)
    assert_same_bits(state_of(silent), state_of(usual))


def test_gradients_come_unscaled_and_the_norm_unclipped(model, training, device):
    eager, batch = copy.deepcopy(model), mlp_batch()
    eager(**batch).backward()
    expected = {f"{n}@GRAD": p.grad for n, p in eager.named_parameters() if p.requires_grad}
    expected |= {"@grad_norm": global_norm(expected).float(), "@skipped": torch.tensor(False)}
    found = sg.Executor(training, device=device, backend="reference").run(batch, list(expected))
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hiden", "did you mean 'hidden'"),
        ("norm.bias@GRAD", "has no gradient"),
        ("x@GRAD", "inputs="),
        ("last.bias@m", r"read exe\.scope"),
        (["loss"], "fetch takes names, and got a list"),
    ],
)
def test_a_bad_fetch_is_refused_before_the_run(training, name, message):
    exe = sg.Executor(training, device="cpu")
    with pytest.raises(sg.StepgraphError, match=message):
        exe.run(mlp_batch(), ["loss", name])
    assert exe.scope["@step"] == 0


def test_results_never_alias_feeds_or_state(device):
    def step(model, x):
        return {"loss": model(x).sum(), "fed": x.view(-1), "weight": model.weight.t()}

    linear, x = nn.Linear(2, 2), torch.ones(3, 2, device=device)
    forward = sg.export(linear, {"x": x.cpu()}, fn=step)
    program = forward.apply(P.Backward(), P.Sgd(1.0), P.FuseOptimizer())
    exe = sg.Executor(program, device=device, backend="reference")
    results = exe.run({"x": x}, ["fed", "weight", "@grad_norm"])
    assert torch.equal(results["weight"].cpu(), linear.weight.t())  # as it was before the update
    before = state_of(exe)
    for result in results.values():
        result.zero_()
    assert x.all()
    assert_same_bits(state_of(exe), before)


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["no_grad", "inference_mode", "autocast"],
)
def test_the_callers_modes_change_nothing(training, mode):
    batch, usual = mlp_batch(), sg.Executor(training, device="cpu")
    with mode():
        exe = sg.Executor(training, device="cpu")
        exe.scope["@lr"] = 0.1
        loss = exe.run(batch)["loss"]
    assert loss == usual.run(batch)["loss"]
    assert not loss.requires_grad
    exe.run(batch), usual.run(batch)
    assert_same_bits(state_of(exe), state_of(usual))


def test_training_changes_neither_the_model_nor_the_program(model, training):
    before, exe = copy.deepcopy(model.state_dict()), sg.Executor(training, device="cpu")
    exe.run(mlp_batch())
    assert not torch.equal(exe.scope["last.bias"], before["last.bias"])
    assert_same_bits(model.state_dict(), before)
    assert_same_bits(sg.Executor(training, device="cpu").state_dict(), before)


def test_the_state_dict_loads_strictly_and_has_the_models_dtypes():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).bfloat16()
    batch = {"x": torch.randn(4, 2).bfloat16()}
    forward = sg.export(model, batch, fn=lambda model, x: model(x).exp().mean())
    exe = sg.Executor(forward.apply(P.Backward(), P.Lamb(0.1), P.FuseOptimizer()), device="cpu")
    exe.run(batch)
    state = exe.state_dict()
    assert {n: x.dtype for n, x in state.items()} == {
        n: x.dtype for n, x in model.state_dict().items()
    }
    assert exe.scope["0.weight"].dtype == torch.float32
    model.load_state_dict(state, strict=True)
    assert model[1].num_batches_tracked == 1


def test_random_draws_follow_manual_seed(device):
    batch = {"input": torch.ones(4, 64)}
    exe = sg.Executor(sg.export(nn.Dropout(), batch), device=device, backend="reference")
    torch.manual_seed(1)
    first, second = (exe.run(batch)["output"] for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(exe.run(batch)["output"], first)
    assert not torch.equal(second, first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "compile"}, "did you mean 'compiled'"),
        ({"device": "tpu"}, "pass 'cpu' or 'cuda'"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"device": 99}, "torch sees|does not run on 99"),
        ({"scope": {}}, "must be a Scope, not a dict"),
    ],
)
def test_bad_options(forward, options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        sg.Executor(forward, **options)


def test_a_profile_checks_its_feed(forward):
    with pytest.raises(sg.StepgraphError, match="must map names to tensors"):
        sg.profile(forward, torch.ones(6, 4), device="cpu")


def test_a_rate_that_is_not_finite_is_refused(training):
    exe = sg.Executor(training, device="cpu")
    with pytest.raises(sg.StepgraphError, match=r"of nan .* @lr must be .* finite"):
        exe.scope["@lr"] = float("nan")
    assert exe.scope["@lr"] == 0.1


def test_a_model_is_not_a_program(model):
    with pytest.raises(sg.StepgraphError, match=r"not a Mlp\.\n.*sg\.export"):
        sg.Executor(model)
