import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager


def fused(function, device="cpu", **layers):
    model = Net(function, **layers)
    return assert_equals_eager(model, {"x": torch.randn(3, 5, 8)}, P.FuseLinears(), device=device)


def test_layers_with_one_input_become_one_matmul(device):
    layers = {"q": nn.Linear(8, 16), "k": nn.Linear(8, 8, bias=False), "v": nn.Linear(8, 8)}
    program = fused(lambda m, x: torch.cat([m.q(x), m.k(x).sin(), m.v(x)], -1), device, **layers)
    assert (program.op_counts()["linear"], program.op_counts()["split_linear"]) == (0, 1)


def test_a_merge_whose_input_is_another_merge():
    def function(m, x):
        h = m.a(x)
        return m.c(h) * m.d(h) + m.b(x)

    layers = {name: nn.Linear(8, 8) for name in "abcd"}
    assert fused(function, **layers).op_counts()["split_linear"] == 2


def test_a_frozen_layer_is_not_merged_with_a_trained_one():
    layers = {"base": nn.Linear(8, 8).requires_grad_(False), "adapter": nn.Linear(8, 8)}
    assert "nothing to do" in fused(lambda m, x: m.base(x) + m.adapter(x), **layers).history[-1]


def test_a_layer_that_the_model_splits_itself_with_a_part_unused(device):
    def function(m, x):
        q, _, v = torch.addmm(m.bias, x.view(-1, 8), m.weight).view(-1, 5, 24).split(8, 2)
        return q * v

    state = {"weight": nn.Parameter(torch.randn(8, 24)), "bias": nn.Parameter(torch.randn(24))}
    assert fused(function, device, **state).op_counts()["split_linear"] == 1


@pytest.mark.parametrize("activation", [F.relu, F.silu, F.gelu, nn.GELU("tanh")])
def test_the_bias_moves_into_the_activation(activation, device):
    program = fused(lambda m, x: activation(m.fc(x)), device, fc=nn.Linear(8, 16))
    assert program.op_counts()["bias_activation"] == 1


def test_a_result_that_is_also_read_before_the_activation_keeps_its_bias():
    program = fused(lambda m, x: (h := m.fc(x)) + F.gelu(h), fc=nn.Linear(8, 8))
    assert "nothing to do" in program.history[-1]
