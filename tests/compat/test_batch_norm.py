import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P


@pytest.mark.parametrize("backend", ["reference", "lowered"])
def test_a_transposed_batch_norm_in_bf16_gives_the_bias_before_it_no_gradient(backend):
    def loss(model, x):
        return (model[1](model[0](x).transpose(1, 2)) * (x.transpose(1, 2).sin() + 2)).sum()

    def is_biased(bias, weight):
        return bias.norm() > 0.001 * weight.norm()

    model = nn.ModuleList([nn.Linear(16, 16), nn.BatchNorm1d(16)])
    feed = {"x": torch.randn(8, 400, 16)}
    program = sg.export(model, feed, fn=loss).apply(P.Amp("bf16"), P.Backward())
    exe = sg.Executor(program, device="cpu", backend=backend)
    found = exe.run(feed, ["0.bias@GRAD", "0.weight@GRAD"])
    with torch.autocast("cpu"):
        loss(model, **feed).backward()
    assert not is_biased(*found.values())
    assert is_biased(model[0].bias.grad, model[0].weight.grad), "torch needs no help any more"
