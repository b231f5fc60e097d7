"""Amp keeps angles and positions in full precision, though the model does not ask for that."""

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

ANGLES = {
    "matmul": lambda m, at: (at[:, None].float() @ m.rates[None]).repeat(1, 2).cos(),
    "einsum": lambda m, at: torch.einsum("i,j->ij", at.float(), m.rates).sin(),
    "product": lambda m, at: (at[:, None] * m.rates).sin(),
    "fourier": lambda m, at: (at[:, None].expand(-1, 8).float() @ m.projection).sin(),
    "alibi": lambda m, at: at[:, None].float() @ m.rates[None],
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(1e4 ** -(torch.arange(8.0) / 8))  # as ONNX import leaves it
        self.register_buffer("projection", torch.randn(8, 8) / 8)
        self.layer = nn.Linear(8, 8)


@pytest.mark.quick(6)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ANGLES)
def test_late_positions_stay_apart(name, level):
    model, at = Model(), torch.arange(995, 1003)
    forward = sg.export(model, {"at": at}, fn=lambda m, at: {"y": ANGLES[name](m, at)})
    exe = sg.Executor(forward.apply(P.Amp("bf16", level=level)), device="cpu")
    torch.testing.assert_close(exe.run({"at": at})["y"], ANGLES[name](model, at).detach())


def test_a_layer_before_a_sine_is_still_half():
    forward = sg.export(Model(), {"x": torch.ones(2, 8)}, fn=lambda m, x: m.layer(x).sin().sum())
    assert "bf16[batch,8] = linear" in str(forward.apply(P.Amp("bf16")))
