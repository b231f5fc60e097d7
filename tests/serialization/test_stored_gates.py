"""A stored program with a gated MLP and a rotary embedding must keep its meaning."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from tests.passes.attention.test_fuse_attention import CASES, Attention, assert_near_eager
from tests.support.fusions import Net

STORED = Path(__file__).parents[1] / "data" / "version1-gates.sgp"


def stored_model():
    """What the file was exported from, through the FUSIONS of attention's tests and Backward."""
    layers = {"up": nn.Linear(32, 8), "gate": nn.Linear(32, 8), "down": nn.Linear(8, 4)}

    def function(m, x):
        x = m.attention(x)
        return m.down(m.up(x) * F.silu(m.gate(x))).square()

    return Net(function, attention=Attention(**CASES["as in Llama"][1]), **layers)


def test_version_1_still_computes_what_its_model_does():
    program, model = sg.load(STORED), stored_model()
    assert program.op_counts().keys() >= {"gated_mlp", "rotary"}
    exe = sg.Executor(program, device="cpu")
    model.load_state_dict(exe.state_dict())
    assert_near_eager(model, exe, {"x": torch.randn(3, 70, 32)})
