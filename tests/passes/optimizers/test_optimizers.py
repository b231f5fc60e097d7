"""Adam, AdamW and Sgd, fused and not, against torch.optim."""

import copy
import functools

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import assert_kernels_ran

RULES = {
    "adam": (P.Adam, torch.optim.Adam, {}),
    "adam-options": (
        P.Adam,
        torch.optim.Adam,
        {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 1},
    ),
    "adamw": (P.AdamW, torch.optim.AdamW, {}),
    "adamw-no-momentum": (P.AdamW, torch.optim.AdamW, {"betas": (0.0, 0.5), "weight_decay": 0.3}),
    "sgd": (P.Sgd, torch.optim.SGD, {}),
    "sgd-momentum": (P.Sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "sgd-nesterov": (P.Sgd, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
}
MOMENTS = {"exp_avg": "m", "exp_avg_sq": "v", "momentum_buffer": "m"}
fused_and_not = pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])


@functools.cache
def exported():
    torch.manual_seed(0)
    model = Mlp()
    return model, sg.export(model, mlp_batch()).apply(P.Backward())


def assert_trains_alike(exe, model, optimizer, rates):
    scales = [group["lr"] / rates[0] for group in optimizer.param_groups]
    for rate in rates:
        batch, exe.scope["@lr"] = mlp_batch(), rate
        for group, scale in zip(optimizer.param_groups, scales, strict=True):
            group["lr"] = rate * scale
        exe.run(batch)
        model.zero_grad()
        model(**batch).backward()
        optimizer.step()
    assert_kernels_ran(exe)
    assert exe.scope["@step"] == len(rates)
    for name, parameter in model.named_parameters():
        update = parameter - exported()[0].get_parameter(name)
        assert (exe.scope[name].cpu() - parameter).norm() <= 5e-4 * update.norm(), name
        for key in optimizer.state[parameter].keys() & MOMENTS:
            found, moment = exe.scope[f"{name}@{MOMENTS[key]}"], optimizer.state[parameter][key]
            assert (found.cpu() - moment).norm() <= 5e-4 * moment.norm(), (name, key)


@fused_and_not
@pytest.mark.parametrize("rule", RULES)
def test_updates_equal_torchs_under_a_changing_rate(rule, fuse, device):
    (ours, torchs, options), model = RULES[rule], copy.deepcopy(exported()[0])
    program = exported()[1].apply(ours(0.02, **options), *fuse)
    op = "sgd" if ours is P.Sgd else "adam"
    counts = program.op_counts()
    assert (counts[op], counts[f"distributed_fused_{op}"]) == ((0, 1) if fuse else (6, 0))
    exe = sg.Executor(program, device=device, backend="reference")
    assert exe.scope["@lr"] == 0.02
    assert ("first.weight@m" in exe.scope) == (rule != "sgd")
    optimizer = torchs(model.parameters(), 0.02, **options)
    assert_trains_alike(exe, model, optimizer, [0.02, 0.04, 0.0, 0.03, 0.01])


@fused_and_not
@pytest.mark.parametrize("rule", ["adam", "adamw", "sgd-nesterov"])
def test_the_first_group_that_matches_wins_and_no_decay_wins_over_it(rule, fuse, device):
    (ours, torchs, options), model = RULES[rule], copy.deepcopy(exported()[0])
    groups = [
        {"params": ["first.*"], "lr_scale": 0.1, "weight_decay": 2.0},
        {"params": "norm.bias", "lr_scale": 0},
        {"params": ["first.weight", "norm.*"], "lr_scale": 3},
    ]
    chosen = ours(0.02, weight_decay=0.5, no_decay=["*.bias"], groups=groups, **options)
    groups[0]["lr_scale"] = 100  # the pass keeps its own copy
    exe = sg.Executor(exported()[1].apply(chosen, *fuse), device=device, backend="reference")
    settings = {
        "first.weight": (0.1, 2.0),
        "first.bias": (0.1, 0.0),
        "norm.weight": (3, 0.5),
        "norm.bias": (0, 0.0),
        "last.weight": (1, 0.5),
        "last.bias": (1, 0.0),
    }
    torch_groups = [
        {"params": [model.get_parameter(name)], "lr": 0.02 * scale, "weight_decay": decay}
        for name, (scale, decay) in settings.items()
    ]
    assert_trains_alike(exe, model, torchs(torch_groups, **options), [0.02, 0.02, 0.01])


@pytest.mark.gpu
def test_the_rate_is_live_in_a_captured_step():
    model = copy.deepcopy(exported()[0])
    program = exported()[1].apply(P.AdamW(0.001), P.FuseOptimizer())
    exe = sg.Executor(program, device="cuda", backend="compiled")
    rates = [0.001 * min(step, 21 - step) for step in range(1, 21)]
    assert_trains_alike(exe, model, torch.optim.AdamW(model.parameters(), 0.001), rates)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: P.Adam(-1e-3), "Adam cannot take lr=-0.001"),
        (lambda: P.Adam(float("nan")), "lr=nan"),
        (lambda: P.AdamW("1e-3"), "lr='1e-3'"),
        (lambda: P.AdamW(1e-3, betas=(0.9, 1.0)), "betas=1.0"),
        (lambda: P.AdamW(1e-3, betas=0.9), "betas=0.9"),
        (lambda: P.Adam(1e-3, eps=0), "eps=0"),
        (lambda: P.Adam(1e-3, eps=1e-50), "eps=1e-50"),  # zero in fp32, and then 0 / 0
        (lambda: P.Adam(1e-3, weight_decay=-1), "weight_decay=-1"),
        (lambda: P.Sgd(0.1, momentum=-0.5), "momentum=-0.5"),
        (lambda: P.Sgd(0.1, nesterov=True), "nesterov=True"),
        (lambda: P.Sgd(0.1, no_decay=["*.gamma"]), "in no_decay matches no parameter"),
        (lambda: P.Sgd(0.1, groups={"params": ["*"]}), "a list of dicts"),
        (lambda: P.Sgd(0.1, groups=[{"params": ["*"], "lr": 0.1}]), "lr_scale"),
        (lambda: P.Sgd(0.1, groups=[{"params": ["*"], "lr_scale": -1}]), "lr_scale=-1"),
        (lambda: P.Sgd(0.1, groups=[{"params": Mlp().parameters()}]), "a list of strings"),
        (lambda: P.Sgd(0.1, groups=[{"params": ["head.*"]}]), "in groups matches no parameter"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(sg.StepgraphError, match=message):
        exported()[1].apply(make())


def test_no_decay_needs_only_one_pattern_to_match():
    model = nn.ModuleDict({"layer": nn.Linear(4, 4, bias=False), "norm": nn.RMSNorm(4)})
    batch = {"x": torch.randn(2, 4)}
    forward = sg.export(model, batch, fn=lambda m, x: m["norm"](m["layer"](x)).sum() * 0)
    program = forward.apply(
        P.Backward(), P.Sgd(1.0, weight_decay=0.5, no_decay=["*.bias", "*norm*"])
    )
    assert "'*.bias' matches no parameter" in program.history[-1]
    exe = sg.Executor(program, device="cpu")
    exe.run(batch)
    torch.testing.assert_close(exe.scope["norm.weight"], torch.ones(4))
    torch.testing.assert_close(exe.scope["layer.weight"], model["layer"].weight / 2)
    with pytest.raises(sg.StepgraphError, match="matches no parameter"):
        forward.apply(P.Backward(), P.Sgd(1.0, no_decay=["*.bias", "*ln*"]))
