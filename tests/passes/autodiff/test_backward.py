"""Backward and LossScale against autograd and GradScaler."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch


class Branches(nn.Module):
    """Values with several readers, ops with several results, tied and unused parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.only_compared, self.unused = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(2))

    def forward(self, x, offset):
        h = self.first(x)
        left, _ = self.second(h * h).chunk(2, 1)
        loss = (left.sort().values * h.amax(1, True)).sum() + (h * (h > self.only_compared)).sum()
        return {"loss": loss + h.detach().sum(), "other": (h + offset).mean(), "h": h}


@functools.cache
def branches():
    model, batch = Branches(), {"x": torch.randn(3, 4), "offset": torch.randn(3, 4)}
    return model, batch, sg.export(model, batch)


@functools.cache
def mlp():
    model = Mlp()
    return model, sg.export(model, mlp_batch())


@pytest.mark.parametrize("scale", [[], [P.LossScale(init=1000.0)]], ids=["plain", "scaled"])
@pytest.mark.parametrize("loss", ["loss", "other"])
def test_gradients_equal_autograds(loss, scale, device):
    model, batch, forward = branches()
    x = batch["x"].clone().requires_grad_()
    wrt = {"x": x, **dict(model.named_parameters())}
    gradients = torch.autograd.grad(
        model(x, batch["offset"])[loss], wrt.values(), allow_unused=True
    )
    expected = {f"{name}@GRAD": g for name, g in zip(wrt, gradients, strict=True) if g is not None}
    program = forward.apply(P.Backward(loss=loss, inputs=["x"]), *scale)
    exe = sg.Executor(program, device=device, backend="reference")
    torch.testing.assert_close(exe.run(batch, list(expected)), expected, check_device=False)
    assert list(exe.run(batch)) == [loss]
    for name in ("only_compared", "unused", "offset"):
        with pytest.raises(sg.StepgraphError, match="has no gradient"):
            exe.run(batch, [f"{name}@GRAD"])


def test_there_is_one_grad_op_for_each_forward_op_that_needs_one():
    forward = mlp()[1]
    assert forward.apply(P.Backward()).op_counts()["grad"] == forward.op_counts().total() == 5
    assert forward.apply(P.Backward(freeze=["first.*", "norm.*"])).op_counts()["grad"] == 2


def test_input_gradients_of_a_model_that_is_all_frozen():
    (model, forward), batch = mlp(), mlp_batch()
    program = forward.apply(P.Backward(freeze="*", inputs="x"), P.LossScale(dynamic=False))
    x = batch["x"].clone().requires_grad_()
    (expected,) = torch.autograd.grad(model(x, batch["label"]), x)
    found = sg.Executor(program, device="cpu").run(batch, ["x@GRAD"])["x@GRAD"]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("how", ["freeze", "requires_grad"])
def test_frozen_parameters_cost_no_master_no_moments_and_no_gradient(how):
    """LoRA on a bf16 base."""

    def step(model, x):
        return (model.base(x) + model.up(model.down(x))).float().square().mean()

    layers = {"base": nn.Linear(8, 8), "down": nn.Linear(8, 2), "up": nn.Linear(2, 8)}
    model, batch = nn.ModuleDict(layers).bfloat16(), {"x": torch.randn(4, 8).bfloat16()}
    model.base.requires_grad_(how == "freeze")
    backward = P.Backward(freeze=["base.*"] if how == "freeze" else [])
    program = sg.export(model, batch, fn=step).apply(backward, P.AdamW(0.1), P.FuseOptimizer())
    exe = sg.Executor(program, device="cpu")
    exe.run(batch)
    state = {name: value.dtype for name, value in exe.scope.items() if name.startswith("base")}
    assert state == {"base.weight": torch.bfloat16, "base.bias": torch.bfloat16}
    assert "base.weight@" not in str(program)
    assert torch.equal(exe.scope["base.weight"], model.base.weight)
    assert exe.scope["up.weight"].dtype == exe.scope["up.weight@m"].dtype == torch.float32


def test_updates_below_half_precision_add_up_in_the_master():
    model, batch = nn.Linear(1, 1, bias=False).bfloat16(), {"x": torch.ones(2, 1).bfloat16()}
    nn.init.ones_(model.weight)
    forward = sg.export(model, batch, fn=lambda model, x: model(x).mean())
    exe = sg.Executor(forward.apply(P.Backward(), P.Sgd(2.0**-11)), device="cpu")
    losses = [exe.run(batch)["loss"].item() for _ in range(17)]
    assert losses[1] == 1 and losses[16] == 1 - 2.0**-7


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("backend", "precision"),
    [("lowered", "fp32"), ("reference", "bf16"), ("reference", "fp16"), ("compiled", "fp32")],
)
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_complex_parameters_train_as_in_eager(backend, precision):
    def fn(model, x):
        spectrum = torch.einsum("bif,iof->bof", torch.fft.rfft(model(x)), model.mix)
        return (torch.fft.irfft(spectrum * model.shift.conj()) - x).square().mean()

    model, batch = nn.Linear(4, 4), {"x": torch.randn(3, 2, 4)}
    model.mix, model.shift = (
        nn.Parameter(torch.randn(n, 2, 3, dtype=torch.cfloat)) for n in (2, 1)
    )
    options = {"precision": precision, "max_norm": 0.1, "merge_steps": 2}
    program = sg.export(model, batch, fn=fn).apply(*P.training(P.AdamW(0.1, eps=1e-2), **options))
    exe = sg.Executor(program, device="cpu", backend=backend)
    if precision == "fp16":
        exe.scope["@loss_scale"] = 16
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-2)
    for _ in range(2):
        exe.run(batch), exe.run(batch), optimizer.zero_grad(), fn(model, **batch).backward()
        model.shift.grad = model.shift.grad.resolve_conj()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step()
    tolerance = 1e-5 if precision == "fp32" else 5e-3
    torch.testing.assert_close(exe.state_dict(), model.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "los"}, "no output 'los' to use as the loss"),
        ({"loss": "h"}, r"loss 'h' is f32\[batch,4\], not a scalar"),
        ({"weight": "h"}, "weight 'h' is .* not a scalar"),
        ({"weight": 3}, "weight=3"),
        ({"freeze": ["frist.*"]}, "in freeze matches no parameter"),
        ({"freeze": ["*"]}, "does not depend on any trained parameter"),
        ({"inputs": ["y"]}, "inputs names 'y', which is not a feed"),
        ({"inputs": ["offset"]}, "no gradient with respect to the feed 'offset'"),
    ],
)
def test_bad_options_of_backward_are_refused(options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        branches()[-1].apply(P.Backward(**options))


def test_an_integer_feed_has_no_gradient():
    with pytest.raises(sg.StepgraphError, match="only floats have gradients"):
        mlp()[1].apply(P.Backward(inputs=["label"]))


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
def test_a_dynamic_scale_moves_as_gradscalers_does(fuse, device):
    model, forward = mlp()
    scale = P.LossScale(init=1024, growth_interval=3)
    program = forward.apply(P.Backward(), scale, P.Sgd(0.1, momentum=0.9), *fuse)
    exe = sg.Executor(program, device=device, backend="reference")
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = torch.GradScaler("cpu", 1024, growth_interval=3)
    for bad in [0, 0, 0, 0, 0, 1, 0, 0, 1, 1, 0, 0, 0, 0]:
        batch = mlp_batch()
        batch["x"][0, 0] = torch.inf if bad else 0
        assert exe.run(batch, ["@skipped"])["@skipped"] == bad
        optimizer.zero_grad()
        scaler.scale(model(**batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert exe.scope["@loss_scale"] == scaler.get_scale()
    torch.testing.assert_close(exe.state_dict(), model.state_dict(), check_device=False)


def test_a_static_scale_skips_an_overflow_and_stays():
    program = mlp()[1].apply(P.Backward(), P.LossScale(init=1, dynamic=False), P.Sgd(0.1))
    exe, batch = sg.Executor(program, device="cpu"), mlp_batch()
    assert exe.run(batch | {"x": batch["x"] * torch.nan}, ["@skipped"])["@skipped"]
    assert exe.scope["@loss_scale"] == 1
    torch.testing.assert_close(exe.state_dict(), mlp()[0].state_dict(), rtol=0, atol=0)


def test_the_scale_changes_only_at_the_end_of_a_merge():
    passes = (P.LossScale(init=8, growth_interval=1), P.GradientMerge(2), P.Sgd(0.1))
    exe, scales = sg.Executor(mlp()[1].apply(P.Backward(), *passes), device="cpu"), []
    for factor in (1, 1, torch.nan, 1, 1, 1):
        exe.run(mlp_batch() | {"x": torch.ones(6, 4) * factor})
        scales.append(exe.scope["@loss_scale"].item())
    assert scales == [8, 16, 16, 8, 8, 16]


def test_the_scale_keeps_small_fp16_gradients_and_backs_off_from_large_ones(device):
    model, batch = nn.Linear(4, 4), {"x": torch.randn(3, 4), "y": torch.randn(3, 4)}
    forward = sg.export(model, batch, fn=lambda model, x, y: F.mse_loss(model(x), y) / 1e4 / 1e4)
    (expected,) = torch.autograd.grad(F.mse_loss(model(batch["x"]), batch["y"]) / 1e8, model.weight)

    def settled(*scale):
        program = forward.apply(P.Amp("fp16"), P.Backward(), *scale, P.Sgd(0.0))
        exe = sg.Executor(program, device=device, backend="reference")
        return [exe.run(batch, ["weight@GRAD", "@skipped"]) for _ in range(12)]

    assert not settled()[-1]["weight@GRAD"].any()
    first, *_, last = settled(P.LossScale(init=2.0**50))
    assert first["@skipped"] and not last["@skipped"]
    assert (last["weight@GRAD"].cpu() - expected).norm() < 2e-3 * expected.norm()


def test_a_static_scale_that_an_fp16_loss_cannot_hold_is_refused():
    forward = sg.export(nn.Linear(2, 2), {"x": torch.ones(3, 2)}, fn=lambda m, x: m(x).mean())
    with pytest.raises(sg.StepgraphError, match=r"cannot hold init=65536\.0"):
        forward.apply(P.Amp("fp16"), P.Backward(), P.LossScale(dynamic=False))


@pytest.mark.parametrize(
    "options",
    [{"init": 0}, {"init": 1e-50}, {"init": 1e39}, {"dynamic": "yes"}, {"growth_interval": 0}],
)
def test_bad_options_of_loss_scale_are_refused(options):
    with pytest.raises(sg.StepgraphError, match=f"LossScale cannot take {next(iter(options))}="):
        P.LossScale(**options)
