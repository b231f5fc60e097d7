import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import train, written
from tests.support.moe import batch_of, export_fixed, mixture, mlp, step
from tests.support.sharding import eager

DYNAMIC = {name: ["batch", "seq", None] for name in ("x", "cotangent")}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate = nn.Linear(8, 6, bias=False), nn.Linear(8, 6, bias=False)
        self.down, self.scale = nn.Linear(6, 8), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x)) * self.scale


class Crossed(nn.Module):
    def __init__(self, flipped):
        super().__init__()
        self.first, self.second, self.flipped = nn.Linear(8, 8), nn.Linear(8, 8), flipped

    def forward(self, x):
        b = self.second(a := self.first(x))
        return b - a if self.flipped else a - b


EXPERTS = {  # and how many fused layers and grouped matmuls they give
    "mlp": (lambda: [mlp(8) for _ in range(3)], 1, 0),
    "gated, scaled and with a residual": (lambda: [Gated() for _ in range(3)], 0, 4),
    "with a norm": (lambda: [mlp(8, 12, nn.LayerNorm(12)) for _ in range(3)], 0, 4),
    "across rows": (lambda: [mlp(8, 12, nn.Softmax(0)) for _ in range(3)], 0, 0),
    "one module": (lambda: [mlp(8)] * 3, 0, 0),
    "identities": (lambda: [nn.Identity() for _ in range(3)], 0, 0),
    "unlike": (lambda: [mlp(8, 4), mlp(8, 6), nn.Identity()], 0, 0),
    "crossed": (lambda: [Crossed(False), Crossed(True)], 0, 0),
}


def assert_equals_eager(layer, program, batches, device="cpu", backend="reference"):
    exe = sg.Executor(program, device=device, backend=backend)
    for batch in batches:
        expected = eager(layer, batch, step)
        found = exe.run(batch, list(expected))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.quick(2)
@pytest.mark.parametrize("kind", EXPERTS)
def test_experts_of_one_shape_are_grouped(kind, device):
    experts, layers, matmuls = EXPERTS[kind]
    layer, batch = sg.nn.MoE(8, experts(), capacity_factor=0.8), batch_of(20, 8)
    fused = export_fixed(layer, batch).apply(P.FuseMoe())
    counts = fused.op_counts()
    assert (counts.get("expert_mlp", 0), counts.get("expert_linear", 0)) == (layers, matmuls)
    assert ("fused_moe_route" if layers or matmuls else "fused_moe_route_dispatch") in counts
    assert ("not fused by FuseMoe" in fused.explain()) == (not layers)
    assert_equals_eager(layer, fused.apply(P.Backward()), [batch], device)


def test_experts_deeper_than_the_recursion_limit_allows():
    experts = [mlp(8, 12, *[nn.Tanh()] * 350) for _ in range(2)]
    fused = export_fixed(sg.nn.MoE(8, experts), batch_of(20, 8)).apply(P.FuseMoe())
    assert (fused.op_counts()["expert_linear"], fused.op_counts()["tanh"]) == (2, 350)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.25, pytest.param(None, marks=pytest.mark.slow)])
def test_any_number_of_tokens_also_from_a_file(tmp_path, factor):
    layer = mixture(capacity_factor=factor)
    forward = sg.export(layer, batch_of(3, 7, 8), fn=step, dynamic=DYNAMIC)
    forward.apply(P.FuseMoe(), P.Backward()).save(tmp_path / "moe.sgp")
    batches = [batch_of(*sizes, 8) for sizes in ((3, 7), (1, 1), (2, 2), (5, 11))]
    assert_equals_eager(layer, sg.load(tmp_path / "moe.sgp"), batches)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "bf16"])
def test_training_agrees_with_its_baseline(precision):
    layer = sg.nn.MoE(8, [mlp(8, 16, nn.Dropout(0.2)) for _ in range(3)], noise="jitter")
    batches = [batch_of(24, 8) for _ in range(2)]
    passes = P.training(P.Lamb(1e-2), precision=precision, max_norm=1.0)
    program = export_fixed(layer, batches[0]).apply(*passes)
    assert program.op_counts()["expert_mlp"] == 1
    report = sg.compare(program, batches, device="cpu")
    assert report.ok, report


@pytest.mark.slow
def test_a_training_step_as_an_onnx_file(tmp_path):
    forward = sg.export(mixture(renormalize="after"), batch_of(3, 7, 8), fn=step, dynamic=DYNAMIC)
    program = forward.apply(P.FuseMoe(), P.Backward(), P.Sgd(0.1))
    batches = [batch_of(3, 7, 8), batch_of(2, 2, 8)]
    _, state = train(written(program, tmp_path / "moe.onnx"), batches)
    exe = sg.Executor(program, device="cpu")
    for batch in batches:
        exe.run(batch)
    torch.testing.assert_close(state, {name: exe.scope[name] for name in state})


@pytest.mark.gpu
def test_the_compiled_step_equals_eager():
    layer, batches = mixture(16, capacity_factor=1.0), [batch_of(200, 16) for _ in range(4)]
    program = export_fixed(layer, batches[0]).apply(P.FuseMoe(), P.Backward())
    assert_equals_eager(layer, program, batches, "cuda", "compiled")
