"""Under a loss scale, a custom backward gives what it gives without one."""

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.eager import eager_step

BACKWARDS = {
    "seeds another loss": lambda g, x: (g, g.new_ones(())),
    "adds a penalty": lambda g, x: (g + 0.01 * x, None),
    "adds a number": lambda g, x: (g - 0.01, g.sum()),
    "fills": lambda g, x: (g.masked_fill(x > 0, 0.01), None),
    "clips": lambda g, x: (g.clamp(-1e-2, 1e-2), None),
    "normalizes": lambda g, x: (g / g.norm(), None),
    "is linear": lambda g, x: (-g * x.cos() + torch.where(x > 0, g, 0.0), (g @ x.t()).mean()),
}


def step(name):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, extra):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return BACKWARDS[name](gradient, *ctx.saved_tensors)

    def fn(model, x):
        balance = model["router"](x).softmax(-1).mean(0).square().sum()
        return Custom.apply(model["body"](x), balance).square().mean()

    return fn


@pytest.mark.quick(3)
@pytest.mark.parametrize("name", BACKWARDS)
def test_the_gradients_are_eagers(name):
    model = nn.ModuleDict({"router": nn.Linear(8, 4), "body": nn.Linear(8, 8)})
    batch = {"x": torch.randn(16, 8) + 1}
    expected = eager_step(model, batch, step(name))
    unscaled = sg.export(model, batch, fn=step(name)).apply(P.Backward(), P.Recompute(["body"]))
    scaled = unscaled.apply(P.LossScale())
    found = sg.Executor(scaled, device="cpu").run(batch, list(expected))
    torch.testing.assert_close(found, expected)
    (node,) = (n for n in scaled._body.graph.nodes if str(n.target) == "custom_gradient")
    assert ("@loss_scale" in map(str, (n.target for n in node.all_input_nodes))) == (
        name != "is linear"
    )
