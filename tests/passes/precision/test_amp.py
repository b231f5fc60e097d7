"""Amp's levels and options. The numbers are checked against casts written by hand."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.passes.precision.autocast import DTYPES, dtypes_of

f16, f32 = torch.float16, torch.float32


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.LayerNorm(8))
        self.head = nn.Linear(8, 3)

    def forward(self, token):
        logits = self.head(self.body(self.embed(token)).relu())
        return {"loss": logits.softmax(-1)[:, 0].mean(), "logits": logits}


def by_hand(model, token, half, level):
    first, batch_norm, _, layer_norm = model.body
    table = model.embed.weight.to(half) if level == "O2" else model.embed.weight
    x = F.linear(F.embedding(token, table).to(half), first.weight.to(half), first.bias.to(half))
    x = layer_norm(batch_norm(x).tanh().float())
    x = x.to(half).relu() if level == "O2" else x.relu().to(half)
    logits = F.linear(x, model.head.weight.to(half), model.head.bias.to(half)).float()
    return {"loss": logits.softmax(-1)[:, 0].mean(), "logits": logits}


BATCH = {"token": torch.tensor([1, 4, 4, 7, 9, 0])}


@functools.cache
def exported(dtype=f32):
    torch.manual_seed(0)
    model = Net().to(dtype)
    return model, sg.export(model, BATCH)


def converted(*args, **options):
    return exported()[1].apply(P.Amp(*args, **options))


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_training_equals_casts_written_by_hand(dtype, level, fuse, device):
    model = copy.deepcopy(exported()[0]).to(device)
    program = converted(dtype, level=level).apply(P.Backward(), P.Sgd(0.5), *fuse)
    exe = sg.Executor(program, device=device, backend="reference")
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with torch.backends.cudnn.flags(enabled=False):  # the same batch norm on both sides
        for _ in range(3):
            expected = by_hand(model, BATCH["token"].to(device), DTYPES[dtype], level)
            optimizer.zero_grad()
            expected["loss"].backward()
            optimizer.step()
            torch.testing.assert_close(exe.run(BATCH, ["loss", "logits"]), expected)
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


def test_o1_casts_weights_and_o2_holds_them():
    o1, o2 = converted("fp16"), converted("fp16", level="O2")
    ops = ("embedding", "linear", "batch_norm", "layer_norm", "relu", "softmax")
    assert [dtypes_of(o1, op)[0] for op in ops] == [f32, f16, f16, f32, f32, f32]
    assert [dtypes_of(o2, op)[0] for op in ops] == [f16, f16, f16, f32, f16, f32]
    held = {name for name in o2._body.variables if name.endswith("@f16")}
    layers = ("body.0.weight", "body.0.bias", "head.weight", "head.bias", "embed.weight")
    assert held == {f"{name}@f16" for name in layers}
    assert not any("@" in name for name in o1._body.variables)
    assert o2.parameters == o1.parameters == exported()[1].parameters


def test_o2_reduces_in_fp32():
    model, batch = nn.Linear(1, 1, bias=False), {"x": torch.tensor([[400.0], [-400.0]])}
    nn.init.ones_(model.weight)
    forward = sg.export(model, batch, fn=lambda model, x: model(x).var())
    assert sg.Executor(forward.apply(P.Amp("fp16", level="O2"))).run(batch)["loss"] == 320_000


def test_o2_sees_a_weight_that_is_assigned():
    exe = sg.Executor(converted("bf16", level="O2"), backend="reference")
    exe.scope["head.weight"], exe.scope["head.bias"] = torch.zeros(3, 8), torch.ones(3)
    assert exe.run(BATCH)["logits"].eq(1).all()


def test_allow_and_deny_move_ops_between_the_lists():
    assert dtypes_of(converted("fp16", allow=["softmax"]), "softmax") == [f16]
    assert dtypes_of(converted("fp16", allow="relu"), "relu") == [f16]
    assert dtypes_of(converted("fp16", deny=["tanh"]), "tanh") == [f32]
    assert dtypes_of(converted("fp16", deny=["batch_norm"]), "batch_norm") == [f32]
    assert dtypes_of(converted("fp16", level="O2", deny=["layer_norm"]), "relu") == [f32]
    denied = converted("fp16", deny=["linear"])
    assert "nothing to do" in denied.history[-1]


def test_an_allowed_norm_keeps_fp32_parameters_and_gives_half():
    program = converted("fp16", level="O2", allow=["layer_norm", "batch_norm"])
    assert not {"body.1.weight@f16", "body.3.weight@f16"} & program._body.variables.keys()
    assert dtypes_of(converted("fp16", allow=["layer_norm"]), "relu") == [f16]


def test_the_history_names_listed_ops_that_the_program_lacks():
    assert "names conv2d, which it did not meet" in converted("fp16", deny=["conv2d"]).history[-1]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("options", "linears"),
    [
        ({"only": ["head"]}, [f32, f16]),
        ({"only": ["body"]}, [f16, f32]),
        ({"skip": ["h*"]}, [f16, f32]),
        ({"only": ["*"], "skip": ["body.0"]}, [f32, f16]),
    ],
)
def test_only_and_skip_choose_modules(options, linears, level):
    program = converted("fp16", level=level, **options)
    assert dtypes_of(program, "linear") == linears
    left = "head" if linears[0] == f16 else "body.0"
    assert f"{left}.weight@f16" not in program._body.variables
    expected = copy.deepcopy(exported()[0])(**BATCH)
    found = sg.Executor(program, device="cpu").run(BATCH)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_region_with_autocast_off_stays_fp32(level):
    def step(model, x):
        hidden = model[0](x)
        with torch.autocast(x.device.type, enabled=False):
            hidden = model[1](hidden.float())
        return model[2](hidden)

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    program = sg.export(model, {"x": torch.randn(2, 4)}, fn=step).apply(P.Amp("fp16", level=level))
    assert dtypes_of(program, "linear") == [f16, f32, f16]


@pytest.mark.quick(3)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("own", DTYPES)
def test_a_model_that_is_already_in_half_precision(own, dtype, level, device):
    model, forward = exported(DTYPES[own])
    program = forward.apply(P.Amp(dtype, level=level), P.Backward(), P.Sgd(0.1), P.FuseOptimizer())
    assert dtypes_of(program, "linear") == [DTYPES[dtype]] * 2
    assert dtypes_of(program, "softmax") == dtypes_of(program, "layer_norm") == [f32]
    exe = sg.Executor(program, device=device, backend="reference")
    found = exe.run(BATCH, ["logits", "head.weight@GRAD"])
    wide = copy.deepcopy(model).float()
    expected = wide(**BATCH)
    expected["loss"].backward()
    assert found["logits"].dtype == DTYPES[own]
    torch.testing.assert_close(found["logits"].cpu().float(), expected["logits"], rtol=0, atol=5e-2)
    error = found["head.weight@GRAD"].cpu() - wide.head.weight.grad
    assert error.norm() < 5e-2 * wide.head.weight.grad.norm()
    assert exe.scope["head.weight"].dtype == f32
    dtypes = {name: tensor.dtype for name, tensor in exe.state_dict().items()}
    assert dtypes == {name: tensor.dtype for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_custom_backward_runs_on_the_dtypes_that_it_was_written_for(level):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, cotangent):
            x, weight = ctx.saved_tensors
            return -cotangent @ weight.t(), x.t() @ cotangent

    def step(model, x):
        return Reversed.apply(model(x), model.weight).square().mean()

    model, batch = nn.Linear(4, 4), {"x": torch.randn(3, 4)}
    program = sg.export(model, batch, fn=step).apply(P.Amp("fp16", level=level), P.Backward())
    (found,) = sg.Executor(program, device="cpu").run(batch, ["weight@GRAD"]).values()
    step(model, **batch).backward()
    torch.testing.assert_close(found, model.weight.grad, rtol=0, atol=2e-3)


def test_float64_is_left_alone():
    assert "nothing to do" in exported(torch.float64)[1].apply(P.Amp("fp16")).history[-1]


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_lstm_runs_in_half_precision(dtype, device):
    model, batch = nn.LSTM(4, 4, batch_first=True), {"x": torch.randn(2, 3, 4)}
    forward = sg.export(model, batch, fn=lambda model, x: model(x)[0].sum())
    program = forward.apply(P.Amp(dtype), P.Backward())
    assert dtypes_of(program, "lstm") == [DTYPES[dtype]]
    exe = sg.Executor(program, device=device, backend="reference")
    model(batch["x"])[0].sum().backward()
    (found,) = exe.run(batch, ["weight_hh_l0@GRAD"]).values()
    assert (found.cpu() - model.weight_hh_l0.grad).norm() < 5e-2 * model.weight_hh_l0.grad.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "fp8"}, "dtype='fp8'"),
        ({"dtype": torch.float16}, "one of 'fp16', 'bf16'"),
        ({"level": "O3"}, "level='O3'"),
        ({"allow": ["sofmax"]}, "(?s)allow names 'sofmax'.*did you mean 'softmax'"),
        ({"deny": ["__doc__"]}, "deny names"),
        ({"deny": [torch.exp]}, "deny="),
        ({"allow": ["exp"], "deny": ["exp"]}, "exp in both allow and deny"),
        ({"allow": ["dropout"], "deny": ["native_dropout"]}, "dropout in both"),
        ({"only": ["head"], "skip": ["head"]}, "head in both only and skip"),
        ({"only": ["body.0"], "skip": ["body"]}, "skip covers every module in only"),
        ({"only": ["haed"]}, "(?s)'haed' in only matches no module.*'head'"),
        ({"skip": ["*.norm"]}, "in skip matches no module"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        converted(**{"dtype": "fp16", **options})


@pytest.mark.quick(3)
@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize(
    ("dtype", "amp"), [(torch.float32, [P.Amp("bf16", level="O2")]), (torch.bfloat16, [])]
)
def test_a_weight_that_the_forward_clips_keeps_the_precision_of_its_master(dtype, amp, fuse):
    def clipping(m, x):
        with torch.no_grad():
            m.weight.clamp_(max=2)
        return m(x).sum()

    model, batch = nn.Linear(2, 1, bias=False).to(dtype), {"x": torch.ones(1, 2, dtype=dtype)}
    model.weight.data = torch.tensor([[1.0, 3.0]], dtype=dtype)
    program = sg.export(model, batch, fn=clipping).apply(*amp, P.Backward(), P.Sgd(1e-4), *fuse)
    exe = sg.Executor(program, device="cpu")
    for _ in range(10):  # each step is far below what bf16 can show
        exe.run(batch)
    torch.testing.assert_close(exe.scope["weight"], torch.tensor([[0.999, 1.999]]))
    assert sg.compare(program, device="cpu")
