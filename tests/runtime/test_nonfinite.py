"""`exe.find_nonfinite` names the source of an inf or a NaN, and passes over harmless ones."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.updates import assert_same_bits, state_of


class Head(nn.Module):
    def forward(self, h, floor):
        return (h.square().sum(-1) * floor).sqrt().mean() + floor.log1p().sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), Head()

    def forward(self, x, hidden, bias, floor):
        h = F.dropout(self.norm(self.layer(x)), 0.1)
        scores = (h @ h.t()).masked_fill(hidden, -math.inf) + bias
        return self.head(scores.softmax(-1) @ h, floor)


def feed(**changes):
    x, hidden, bias = torch.randn(3, 4), torch.ones(3, 3).triu(1).bool(), torch.zeros(3, 3)
    bias[2, 0] = -math.inf
    return {"x": x, "hidden": hidden, "bias": bias, "floor": torch.ones(3)} | changes


@pytest.fixture(scope="module")
def program():
    passes = P.Backward(), P.GradientMerge(2), P.Sgd(0.1), P.FuseOptimizer()
    return sg.export(Model(), feed()).apply(*passes)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, "None"),
        ({"floor": torch.tensor([1.0, 0, 1])}, r"grad\[sqrt\] in head \(.*py:\d+\) makes inf"),
        ({"floor": torch.tensor([1.0, -0.5, 1])}, r"sqrt in head .* makes NaN"),
        ({"hidden": torch.ones(3, 3).bool(), "bias": torch.zeros(3, 3)}, "softmax .* makes NaN"),
        ({"x": torch.full((3, 4), math.nan)}, "the feed 'x' holds NaN"),
        ({"x": torch.eye(3, 4).log()}, "the feed 'x' holds inf"),
    ],
    ids=["masks", "backward", "forward", "masked row", "NaN fed", "inf fed"],
)
def test_it_names_the_source_and_changes_nothing(program, changes, text, device):
    exe, batch = sg.Executor(program, device=device, backend="reference"), feed(**changes)
    exe.run(feed())
    state, draws = state_of(exe), torch.get_rng_state()
    assert re.fullmatch(text, str(exe.find_nonfinite(batch)))
    assert_same_bits(state_of(exe), state)
    assert torch.equal(torch.get_rng_state(), draws)


def test_an_overflow_in_half_precision_and_the_weight_behind_a_copy():
    x = {"x": torch.ones(2, 4)}
    forward = sg.export(nn.Sequential(nn.Linear(4, 4)), x, fn=lambda m, x: m(x).float().mean())
    exe = sg.Executor(forward.apply(*P.training(P.Sgd(0.1), precision="fp16")), device="cpu")
    exe.scope["0.weight"] = torch.full((4, 4), 3e4)
    found = exe.find_nonfinite(x)
    assert (found.op, found.module, found.value) == ("linear", "0", "inf")
    exe.scope["0.weight"] = torch.full((4, 4), 1e5)
    assert str(exe.find_nonfinite(x)) == "the state '0.weight' holds inf"
