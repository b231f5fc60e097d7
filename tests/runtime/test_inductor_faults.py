"""Programs for which Inductor, left to itself, gives a wrong result."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import fresh_cache

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.compiled.backend import CompiledBackend


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        for name in "abc":
            self.register_buffer(name, torch.randn(4, 4))

    def forward(self, x):
        return self.function(self, x)


def shift_up(m, x):
    m.c.copy_(m.b), m.b.copy_(m.a), m.a.copy_(x)
    return x + 1


def shift_down(m, x):
    m.a.copy_(m.b.T), m.b.copy_(m.c), m.c.add_(x)
    return x + 1


def swap(m, x):
    m.a, m.b = m.b.clone(), m.a.clone()
    return x + 1


def count(m, x):
    m.a.index_add_(0, x.argmax(1), x)
    return m.a.clone()


@pytest.mark.parametrize("function", [shift_up, shift_down, swap, count])
def test_state_and_results_are_not_each_others_memory(function, device):
    model, feeds = Stateful(function), [{"x": torch.randn(4, 4)} for _ in range(4)]
    eager = copy.deepcopy(model)
    exe = sg.Executor(sg.export(model, feeds[0]), device=device, backend="compiled")
    found = [(exe.run(feed)["output"], exe.state_dict()) for feed in feeds]
    expected = [(eager(**feed), copy.deepcopy(eager.state_dict())) for feed in feeds]
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("pool", [F.avg_pool1d, F.avg_pool2d, F.avg_pool3d], ids=["1", "2", "3"])
@pytest.mark.parametrize("padding", [0, 1])
def test_the_gradient_of_an_average_whose_last_window_overhangs(pool, padding, device):
    def loss(m, x):
        return pool(m[0] * x, 3, 2, padding, ceil_mode=True).square().sum()

    shape = 2, 2, *[6] * int(pool.__name__[-2])
    model, feed = nn.ParameterList([torch.randn(shape)]), {"x": torch.randn(shape)}
    program = sg.export(model, feed, fn=loss).apply(P.Backward())
    found = sg.Executor(program, device=device, backend="compiled").run(feed, ["0@GRAD"])
    loss(model, **feed).backward()
    torch.testing.assert_close(found["0@GRAD"], model[0].grad, check_device=False)


def test_a_second_start_does_not_get_code_that_was_compiled_for_other_sizes(
    device, monkeypatch, tmp_path
):
    """Inductor stores all versions of a graph under one key, and an artifact carries that key."""

    def function(_, x):
        return F.adaptive_avg_pool1d(x, 4).sin()

    monkeypatch.setenv("STEPGRAPH_CACHE", str(tmp_path))
    feeds = [{"x": torch.randn(2, 3, length)} for length in (8, 12, 10, 16, 7, 12, 10)]
    program = sg.export(nn.Identity(), feeds[0], fn=function, dynamic={"x": [None, None, "seq"]})
    with fresh_cache():
        for _ in range(2):
            exe = sg.Executor(program, device=device)
            exe._backend = CompiledBackend(program._body, exe._storage, generalize=True)
            for feed in feeds:
                expected = function(None, **feed)
                torch.testing.assert_close(exe.run(feed)["output"], expected, check_device=False)
