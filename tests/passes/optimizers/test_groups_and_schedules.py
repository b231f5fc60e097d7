"""Groups can differ in every setting, and `scheduled` ones can change between runs."""

import pytest
import torch

import stepgraph as sg
from samples.lion import Lion
from stepgraph import passes as P
from tests.support.updates import (
    as_feed,
    assert_kernels_ran,
    fed_program,
    random_like,
    run_updates,
    state_of,
)

ADAM = {"betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.3}
CASES = {
    "adamw": (P.AdamW, torch.optim.AdamW, ADAM),
    "adam": (P.Adam, torch.optim.Adam, ADAM),
    "sgd": (P.Sgd, torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
}
both_forms = pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])


def tensors():
    return {"a": torch.randn(9000), "b": torch.randn(()), "c": torch.randn(5, 3)}


@both_forms
@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_groups_follow_torch(name, scheduled, fuse, device):
    ours, theirs, settings = CASES[name]
    start, groups = tensors(), [{"params": ["a", "b"], "lr_scale": 0.5, **settings}]
    optimizer = ours(0.1, weight_decay=0.01, groups=groups, scheduled=scheduled)
    exe = sg.Executor(fed_program(start, optimizer, *fuse), device=device, backend="reference")
    a, b, c = weights = [tensor.clone() for tensor in start.values()]
    stock = [{"params": [a, b], "lr": 0.05, **settings}, {"params": [c]}]
    stock = theirs(stock, 0.1, weight_decay=0.01)
    for run in range(4):
        if scheduled:
            first, rest = stock.param_groups
            first["lr"], rest["weight_decay"] = 0.1 * (run + 1), 0.1 * run
            exe.scope["@group0.lr_scale"], exe.scope["@weight_decay"] = run + 1, 0.1 * run
            beta = 0.2 * (run + 1)
            first |= {"momentum": beta} if name == "sgd" else {"betas": (beta, 0.7)}
            exe.scope["@group0.momentum" if name == "sgd" else "@group0.betas.0"] = beta
        gradients = random_like(start)
        for weight, gradient in zip(weights, gradients.values(), strict=True):
            weight.grad = gradient.clone()
        exe.run(as_feed(gradients))
        stock.step()
    assert_kernels_ran(exe)
    torch.testing.assert_close([exe.scope[key].cpu() for key in start], weights)


@pytest.mark.parametrize("kind", [P.Lamb, Lion])
def test_a_schedule_is_the_same_fused_and_replayed(kind, device):
    start, groups = tensors(), [{"params": ["a"], "betas": (0.5, 0.7)}]
    optimizer = kind(0.1, weight_decay=0.2, no_decay="b", groups=groups, scheduled=True)
    program = fed_program(start, optimizer, P.FuseOptimizer())
    fused, unfused = (
        sg.Executor(program, device=device),
        sg.Executor(program.baseline(), device="cpu"),
    )
    for run in range(5):
        gradients = as_feed(random_like(start))
        for exe in fused, unfused:
            exe.scope["@group0.betas.1"] = exe.scope["@weight_decay"] = 0.1 * (run + 1)
            exe.run(gradients)
    torch.testing.assert_close(state_of(fused), state_of(unfused))


@pytest.mark.parametrize(("name", "value"), [("@betas.1", 1), ("@eps", 0), ("@weight_decay", -1)])
def test_a_schedule_is_checked_as_the_options_are(name, value):
    exe = sg.Executor(fed_program(tensors(), P.AdamW(0.1, scheduled=True)), device="cpu")
    with pytest.raises(sg.StepgraphError, match="would ruin the training"):
        exe.scope[name] = value


def test_an_overflow_in_one_kind_of_update_skips_all(device):
    start, groups = tensors(), [{"params": ["a"], "momentum": 0.5}]
    program = fed_program(start, P.Sgd(0.1, groups=groups), P.FuseOptimizer())
    assert program.op_counts()["distributed_fused_sgd"] == 2
    exe = run_updates(program, [random_like(start) | {"b": torch.tensor(torch.inf)}], device)
    torch.testing.assert_close({name: exe.scope[name].cpu() for name in start}, start)
    assert exe.scope["@skipped"] and exe.scope["@step"] == 0


@pytest.mark.parametrize(
    ("group", "message"), [({"betas": (0.5, 1)}, "below 1"), ({"lr": 0.1}, "'lr_scale', 'betas'")]
)
def test_a_group_is_checked_as_the_options_are(group, message):
    with pytest.raises(sg.StepgraphError, match=message):
        P.AdamW(0.1, groups=[{"params": "a", **group}])
