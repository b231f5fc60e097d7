"""Casts to float8 quantize, and casts to float64 ask for precision: no pass may skip either."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net

PASSES = P.Simplify(), P.FuseCrossEntropy(), P.FuseNorm(), P.FuseLinears()
TARGET, FLOAT8 = torch.arange(6), torch.float8_e4m3fn


def quantized(x):
    return x.to(FLOAT8).to(x.dtype)


def rms(h):
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)


def centered_in_float64(h):
    h = (h + 1e4).double()
    h = h - h.mean(-1, keepdim=True)
    return h / (h.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


CASES = {
    "float8 in an activation": lambda m, h: h * quantized(h.sigmoid()),
    "float8 in a norm": lambda m, h: h * torch.rsqrt(quantized(h).pow(2).mean(-1, True) + 1e-6),
    "float8 before a norm": lambda m, h: m.norm(quantized(h)),
    "float8 before a norm's gain": lambda m, h: quantized(rms(h)) * m.gain,
    "float8 logits": lambda m, h: F.cross_entropy(quantized(h), TARGET, reduction="none"),
    "a norm in float64": lambda m, h: centered_in_float64(h),
    "a loss in float64": lambda m, h: F.cross_entropy(h.double(), TARGET, reduction="none"),
}


def forward_of(case):
    parts = {
        "fc": nn.Linear(16, 16),
        "norm": nn.LayerNorm(16),
        "gain": nn.Parameter(torch.rand(16)),
    }
    model, feed = Net(lambda m, x: CASES[case](m, m.fc(x)), **parts), {"x": torch.randn(6, 16)}
    return sg.export(model, feed), feed, model(**feed)["y"]


@pytest.mark.quick(3)
@pytest.mark.parametrize("case", CASES)
def test_the_result_is_that_of_eager(case):
    forward, feed, expected = forward_of(case)
    found = sg.Executor(forward.apply(*PASSES), device="cpu").run(feed, ["y"])["y"]
    tolerance = 1e-10 if expected.dtype == torch.float64 else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", [name for name in CASES if "float8" in name])
def test_the_quantization_stays_after_amp(case):
    program = forward_of(case)[0].apply(P.Amp("bf16"), *PASSES)
    assert str(program).count("float8_e4m3fn[") == 1


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_leaves_ops_on_float8_as_they_are(level):
    def function(m, x):
        scale = m.fc(x).abs().amax() * 0 + 2
        product = torch._scaled_mm(x.to(FLOAT8), m.stored.t(), scale, scale, out_dtype=x.dtype)
        return product + F.linear(x, m.stored.to(x.dtype) * 2)

    model, feed = Net(function, fc=nn.Linear(16, 16)), {"x": torch.randn(16, 16)}
    model.register_buffer("stored", torch.randn(16, 16).to(FLOAT8))
    program = sg.export(model, feed).apply(P.Amp("bf16", level=level))
    found = sg.Executor(program, device="cpu").run(feed, ["y"])["y"]
    torch.testing.assert_close(found, model(**feed)["y"], rtol=0, atol=0.2)
