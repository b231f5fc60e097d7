"""A small model for the tests to call in their own ways."""

import inspect

import pytest
import torch
from torch import nn

import stepgraph as sg
from tests.support.eager import assert_runs_like_eager


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("total", torch.rand(4))

    def forward(self, x):
        return self.b(self.a(x).tanh()).square().mean()


def rows(count):
    return {"x": torch.randn(count, 4)}


def scored(fn):
    """`fn` with a loss that gives every element of its result a weight of its own."""

    def step(model, x):
        y = fn(model, x)
        weights = torch.arange(y.numel(), device=y.device).reshape(y.shape).cos()
        return {"loss": (y * weights).sum(), "y": y}

    return step


def check(fn, model=None, sizes=(3, 5, 1), example=3):
    """Exports `fn(model, x)`, checks it against eager at each size, and returns the program."""
    model = model or Toy()
    program = sg.export(model, rows(example), fn=scored(fn))
    assert_runs_like_eager(program, model, [rows(size) for size in sizes], scored(fn))
    return program


def marked_line(code):
    """The `file:line` of the line in a function or class that ends in `# here`."""
    lines, first = inspect.getsourcelines(code)
    (offset,) = (i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))
    return f"{inspect.getsourcefile(code)}:{first + offset}"


def refused(fn, match, model=None, at=None, **options):
    """Export must refuse `fn`, and name the marked line of `at`, by default of `fn`."""
    with pytest.raises(sg.StepgraphError, match=match) as caught:
        sg.export(model or Toy(), rows(3), fn=scored(fn), **options)
    assert caught.value.cause.endswith(marked_line(at or fn))
