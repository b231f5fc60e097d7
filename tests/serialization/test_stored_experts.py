"""A stored program with fused routing and dealt-out experts keeps its meaning in later releases."""

from pathlib import Path

import torch
from torch import nn

import stepgraph as sg

STORED = Path(__file__).parents[1] / "data" / "version1-experts.sgp"


class Stored(nn.Module):
    """What the file was exported from, through ExpertParallel(2) and P.training with LAMB."""

    def __init__(self):
        super().__init__()
        self.moe = sg.nn.MoE(8, [nn.Linear(8, 8) for _ in range(4)])

    def forward(self, x):
        y, balance = self.moe(x)
        return y.square().mean() + balance


def loss_and_eager_loss():
    exe, model = sg.Executor(sg.load(STORED), device="cpu"), Stored()
    model.load_state_dict(exe.state_dict())
    x = torch.randn(2, 6, 8)[exe.data_rank]
    return exe.run({"x": x})["loss"], model(x).detach()


def test_version_1_still_computes_what_its_model_does(on_ranks):
    assert sg.load(STORED).op_counts()["send_tokens"] == 1
    for found, expected in on_ranks(2, loss_and_eager_loss):
        torch.testing.assert_close(found, expected)


def test_routing_and_dispatch_in_one_op():
    program, model = sg.load(STORED.with_name("version1-routing.sgp")), Stored()
    assert program.op_counts()["fused_moe_route_dispatch"] == 1
    exe, x = sg.Executor(program, device="cpu"), torch.randn(6, 8)
    model.load_state_dict(exe.state_dict())
    torch.testing.assert_close(exe.run({"x": x})["loss"], model(x).detach())
