"""What export takes, and what it says of arguments that it cannot take."""

import numpy
import pytest
import torch
from torch import nn

import stepgraph as sg
from tests.frontend.toys import Toy


def shared_memory():
    model = Toy()
    model.b.weight.data = model.a.weight.data
    return model


def hooked_parameter():
    model = Toy()
    model.a.bias.register_hook(torch.neg)
    return model


def hooked_accumulator():
    model = Toy()
    model.node = torch.autograd.graph.get_gradient_edge(model.a.bias).node
    model.node.register_prehook(lambda gradients: (-gradients[0],))
    return model


X = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (lambda: print, {"x": X}, {}, "must be a torch.nn.Module"),
        (lambda: nn.DataParallel(Toy()), {"x": X}, {}, "export its .module"),
        (lambda: nn.LazyLinear(2), {"input": X}, {}, "no shape yet"),
        (Toy, {"x": X.to("meta")}, {}, "meta device"),
        (shared_memory, {"x": X}, {}, "share memory"),
        (hooked_parameter, {"x": X}, {}, "'a.bias' has a hook"),
        (hooked_accumulator, {"x": X}, {}, "'a.bias' has a hook"),
        (Toy, {"x": X}, {"check": "no"}, "pass True or False"),
        (Toy, (X,), {}, "must map feed names"),
        (Toy, {"x": 3}, {}, "'x' is an int"),
        (Toy, {"x@1": X}, {}, "cannot be named"),
        (Toy, {"x": X.to_sparse()}, {}, "sparse"),
        (Toy, {"y": X}, {}, r"forward takes \(x\), but is called with \(y=\)"),
        (Toy, {"x": X}, {"fn": lambda x: x}, r"fn takes \(x\), but .* \(the model, x=\)"),
        (Toy, {"x": torch.ones(3, 5)}, {}, "fails while it is traced"),
        (Toy, {"total": X}, {"fn": lambda m, total: m(total)}, "like a feed"),
        (Toy, {"x": X}, {"fn": "step"}, "fn must be a function"),
        (Toy, {"x": X}, {"fn": lambda m, x: (m(x), x)}, "returns a tuple"),
        (Toy, {"x": X}, {"fn": lambda m, x: {"a@b": x}}, "cannot be named"),
        (Toy, {"x": X}, {"dynamic": ["batch"]}, "not a mapping"),
        (Toy, {"x": X}, {"dynamic": {"xx": ["batch"]}}, "did you mean 'x'"),
        (Toy, {"x": X}, {"dynamic": {"x": "ab"}}, "dynamic gives"),
        (Toy, {"x": X}, {"dynamic": {"x": ["a", "b", "c"]}}, "dynamic gives"),
        (Toy, {"x": X}, {"dynamic": {"x": ["max"]}}, "cannot be named"),
        (Toy, {"x": X}, {"dynamic": {"x": ["n", "n"]}}, "but 3 elsewhere"),
    ],
)
def test_bad_arguments(model, inputs, options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        sg.export(model(), inputs, **options)


def test_arrays_are_examples_too():
    program = sg.export(Toy(), {"x": numpy.ones((3, 4), "float32")})
    assert str(program.feeds["x"]) == "f32[batch,4]"
