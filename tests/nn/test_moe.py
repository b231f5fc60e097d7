import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.moe import batch_of, export_fixed, mixture, step, step_by_loop
from tests.support.sharding import eager


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 1, "capacity_factor": 0.5, "fp32_gate": False},
        {"k": 3, "capacity_factor": 0.7, "renormalize": "after", "aux": "first"},
        {"capacity_factor": None, "renormalize": "before"},
    ],
    ids=str,
)
def test_the_layer_equals_a_loop_over_tokens(options):
    layer, batch = mixture(**options).double(), batch_of(30, 8, dtype=torch.float64)
    torch.testing.assert_close(eager(layer, batch, step), eager(layer, batch, step_by_loop))
    assert [tensor.shape for tensor in layer(batch["x"].view(5, 6, 8))] == [(5, 6, 8), ()]


def test_capacity():
    layer = mixture(capacity_factor=1.0)
    assert [layer.capacity(tokens) for tokens in (1, 32, 33, 34, 36)] == [4, 16, 16, 18, 18]
    assert layer.eval().capacity(32) == 32
    assert mixture(capacity_factor=None).capacity(3) == 3
    assert mixture(k=1, experts=1, capacity_factor=0.58).capacity(50) == 30  # 0.58 * 50 < 29


def test_every_token_to_one_expert():
    layer, batch = mixture(k=1, capacity_factor=1.0), batch_of(24, 8)
    nn.init.zeros_(layer.gate.weight)
    found = eager(layer, batch, step)
    assert (found["load"].tolist(), found["dropped"].tolist()) == ([24, 0, 0, 0], [18, 0, 0, 0])
    assert found["y"][:6].all() and not found["y"][6:].any()
    assert found["experts.0.2.bias@GRAD"].all() and found["aux"] == 1
    assert not any(p.grad.any() for p in layer.experts[1:].parameters())


@pytest.mark.parametrize("noise", ["normal", "jitter"])
def test_noise_is_small_and_only_in_training(noise):
    layer, x = mixture(noise=noise, k=4), torch.randn(20, 8)
    noisy, exact = layer(x)[0], layer.eval()(x)[0]
    assert 0 < (noisy - exact).abs().max() < 0.1
    assert torch.equal(layer(x)[0], exact)


def test_the_gate_stays_in_fp32_under_autocast_and_amp():
    layer, batch = mixture(), batch_of(30, 8)
    expected = layer(batch["x"])[1]
    with torch.autocast("cpu", torch.bfloat16):
        y, aux = layer(batch["x"])
    program = export_fixed(layer, batch).apply(P.Amp("bf16", level="O2"))
    found = sg.Executor(program, device="cpu").run(batch)
    assert aux == expected == found["aux"]
    assert y.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 5}, "k=5 of 4 experts"),
        ({"k": 0}, "k cannot be 0"),
        ({"experts": 0}, "experts cannot be"),
        ({"min_capacity": 0}, "min_capacity cannot be 0"),
        ({"capacity_factor": float("nan")}, "capacity_factor cannot be nan"),
        ({"renormalize": True}, "'before'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        mixture(**options)


def test_bad_shapes():
    for x in (torch.ones(4, 6), torch.ones(0, 8)):
        with pytest.raises(sg.StepgraphError, match="tokens of width 8"):
            mixture()(x)
    with pytest.raises(sg.StepgraphError, match=r"Expert 1 answers \[4, 3\]"):
        sg.nn.MoE(8, [nn.Identity(), nn.Linear(8, 3)])(torch.ones(2, 8))
