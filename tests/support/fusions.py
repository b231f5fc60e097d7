"""Checks an optimizing forward pass against eager PyTorch."""

import copy

import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P


class Net(nn.Module):
    """Layers by name, and a function of them: `Net(lambda m, x: m.fc(x), fc=nn.Linear(8, 8))`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, **feed):
        y = self.function(self, **feed)
        # A random-looking cotangent: the plain mean of a norm has no gradient to speak of.
        weights = torch.arange(y.numel(), device=y.device).reshape(y.shape).cos()
        return {"loss": (y * weights).sum(), "y": y}


def assert_equals_eager(
    model, feed, *passes, device="cpu", dynamic=None, other_feeds=(), backend="reference"
):
    """Outputs, gradients and buffers after `passes`; returns the forward program that they give."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    forward = sg.export(model, feed, dynamic=dynamic).apply(*passes)
    exe = sg.Executor(forward.apply(P.Backward()), device=device, backend=backend)
    eager = copy.deepcopy(model)
    for batch in (feed, *other_feeds):
        eager.zero_grad()
        torch.manual_seed(1)
        expected = eager(**batch)
        expected["loss"].backward()
        expected |= {f"{n}@GRAD": p.grad for n, p in eager.named_parameters() if p.grad is not None}
        torch.manual_seed(1)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = exe.run(batch, list(expected))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4, check_device=False)
    torch.testing.assert_close(exe.state_dict(), eager.state_dict(), check_device=False)
    return forward
