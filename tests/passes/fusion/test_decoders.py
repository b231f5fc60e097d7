"""The fusions of a decoder together, through ONNX Runtime and under tensor parallelism."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.passes.attention.test_projections import ANGLES, LENGTH, cut, neighbours
from tests.passes.fusion.test_fuse_adapters import Adapted

FUSED = ("adapted_linear", "norm_rotary", "modulated_norm", "gated_mlp", "linear_token_losses")


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "q", "k", "v", "o", "gate", "up", "down":
            setattr(self, name, Adapted(32, 32))
        self.of_heads, self.head = nn.RMSNorm(16, 1e-5), nn.Linear(32, 12)
        self.before, self.after = nn.RMSNorm(32, 1e-5), nn.RMSNorm(32, 1e-5)
        self.register_buffer("angles", ANGLES)

    def forward(self, x, label):
        q, k = (neighbours(self.of_heads(cut(fc(x))), *self.angles) for fc in (self.q, self.k))
        mixed = F.scaled_dot_product_attention(q, k, cut(self.v(x)), is_causal=True)
        y = self.after(x + self.before(self.o(mixed.transpose(1, 2).flatten(2))))
        logits = 3 * torch.tanh(self.head(self.down(F.silu(self.gate(y)) * self.up(y))) / 3)
        loss = F.cross_entropy(logits[:, 1:].flatten(0, 1), label[:, 1:].flatten())
        return loss + 0.1 * logits.logsumexp(-1).square().mean()


@pytest.fixture(scope="module")
def forward():
    torch.manual_seed(0)
    feed = {"x": torch.randn(2, LENGTH, 32), "label": torch.randint(12, (2, LENGTH))}
    return sg.export(Decoder(), feed)


def training(forward, precision):
    return forward.apply(*P.training(P.Sgd(0.1), precision=precision, weight=None))


@pytest.mark.quick(0)
def test_all_of_them_act_and_agree_with_the_baseline(forward, device):
    program = training(forward, "bf16")
    assert [name for name in FUSED if not program.op_counts()[name]] == []
    sg.testing.assert_matches_baseline(program, device=device)


@pytest.mark.slow
def test_onnx_runtime_trains_it(forward):
    program = training(forward, "fp16")
    sg.testing.assert_matches_baseline(program, device="cpu", backend="onnxruntime")


@pytest.mark.slow
def test_tensor_parallelism_goes_before_them(forward):
    program = training(forward.apply(P.TensorParallel(2)), "bf16")
    sg.testing.assert_matches_baseline(program, ranks=2, device="cpu")
