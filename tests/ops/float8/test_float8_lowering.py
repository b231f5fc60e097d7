"""CastInProducers, with the GPU's kernels run by their meanings in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import ops
from stepgraph import passes as P
from stepgraph._ops.float8 import lowering
from tests.lowering.test_kernel_passes import examined
from tests.support.lowering import calls, kernels_on_the_cpu, notes


def block(m, x):
    gate, value = m["gated"](m["norm"](x)).chunk(2, -1)
    y = m["plain"](m["middle"](F.silu(gate) * value).tanh())
    return m["last"](F.gelu(y)).square().mean()


@pytest.fixture(scope="module")
def forward():
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in ("middle", "plain", "last")})
    model.update({"norm": nn.LayerNorm(16), "gated": nn.Linear(16, 32)})
    nn.init.normal_(model["norm"].bias)
    exported = sg.export(model, {"x": torch.randn(3, 16)}, fn=block, check=False)
    return exported.apply(P.Amp("bf16"), P.Float8(min_width=16), P.FuseNorm(), P.FuseLinears())


@pytest.fixture(autouse=True)
def on_the_cpu():
    with kernels_on_the_cpu(
        ops.float8_linear, ops.gated_activation, ops.bias_activation, ops.add_norm
    ):
        yield


def test_a_norm_a_gate_and_an_activation_write_only_float8(forward):
    lowered = sg.lower(forward, device="cpu")
    assert notes(lowered)["CastInProducers"] == "3 values are written only in float8"
    assert not calls(lowered, "gate") + calls(lowered, "bias_activation_forward")
    assert not calls(lowered, "add_norm_forward")[0]["half"]
    assert not examined(forward).diverged


@pytest.mark.slow
def test_a_lost_shift_is_blamed_on_the_pass(forward, monkeypatch):
    def losing(graph, producers=lowering._producers):
        return ((result, source._replace(shift=None)) for result, source in producers(graph))

    monkeypatch.setattr(lowering, "_producers", losing)
    assert examined(forward).culprit == "CastInProducers"


def test_the_meaning_of_a_gates_backward():
    z, cotangent = torch.randn(3, 8, requires_grad=True), torch.randn(3, 4)
    hidden = z[:, :4] * F.silu(z[:, 4:])
    with torch.no_grad():
        found = lowering._gate(z.detach(), cotangent, "silu", 1, True)
    torch.testing.assert_close(found, (torch.autograd.grad(hidden, z, cotangent)[0], hidden))
