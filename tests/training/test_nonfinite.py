"""`step.find_nonfinite` takes a batch as the step does, and changes nothing."""

import copy

import pytest
import torch

import stepgraph as sg
from tests.support.loops import Net, Pair, adamw, assert_close, batch


def rooted(model, rows, weight):
    x, y = rows
    return model(x, y) + (weight * model.logits(x).square()).sqrt().mean()


def test_a_nested_batch_with_a_number():
    pair, rows = Pair(fn=rooted), tuple(batch().values())
    assert pair.step.find_nonfinite((rows, 1.0)) is None
    pair.train((rows, 1.0))
    before = copy.deepcopy(pair.ours.model.state_dict())
    assert pair.step.find_nonfinite((rows, 0.0)).op == "grad[sqrt]"
    assert pair.step.find_nonfinite((rows, -1.0)).op == "sqrt"
    assert_close(pair.ours.model.state_dict(), before, 0)
    pair.train((rows, 2.0))
    pair.ours.model.first.bias.data = torch.full((8,), torch.nan)
    assert pair.step.find_nonfinite((rows, 1.0)).name == "first.bias"


def test_by_default_it_takes_the_batch_of_the_call_that_failed():
    model, rows = Net(), tuple(batch().values())
    step = sg.TrainStep(model, adamw(model), rooted)
    with pytest.raises(sg.StepgraphError, match="no batch"):
        step.find_nonfinite()
    for _ in range(24):
        step((rows, -1.0))
    with pytest.raises(sg.StepgraphError, match=r"step\.find_nonfinite\(\)"):
        step((rows, 0.0))
    assert step.find_nonfinite().op == "grad[sqrt]"
