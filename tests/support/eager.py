"""Checks an exported program against the model that it came from."""

import copy

import torch

import stepgraph as sg
from stepgraph import passes as P


def eager_step(model, batch, fn=None):
    """The outputs of one call, with the gradients of its loss as `NAME@GRAD`."""
    model.zero_grad()
    inputs = {name: tensor.clone() for name, tensor in batch.items()}
    result = fn(model, **inputs) if fn else model(**inputs)
    result = {"loss": result} if isinstance(result, torch.Tensor) else result
    result["loss"].backward()
    outputs = {name: x.detach() for name, x in result.items() if isinstance(x, torch.Tensor)}
    trained = ((name, p) for name, p in model.named_parameters() if p.grad is not None)
    return outputs | {f"{name}@GRAD": parameter.grad for name, parameter in trained}


def assert_runs_like_eager(program, model, batches, fn=None, **tolerance):
    """Outputs, gradients and state, batch after batch. Both sides draw the same random numbers."""
    model = copy.deepcopy(model)
    exe = sg.Executor(program.apply(P.Backward()), device="cpu", backend="reference")
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        expected = eager_step(model, batch, fn)
        torch.manual_seed(seed)
        torch.testing.assert_close(exe.run(batch, fetch=list(expected)), expected, **tolerance)
        torch.testing.assert_close(exe.state_dict(), model.state_dict(), **tolerance)
