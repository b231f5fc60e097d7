"""Programs for which Inductor, left to itself, gives a wrong result."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import fresh_cache

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.backends.compiled.backend import CompiledBackend


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        for name in "abc":
            self.register_buffer(name, torch.randn(8, 8))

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


def queue(m, x):
    m.a[1:] = m.a[:-1].clone()
    m.b[1:] = (m.b * 0.5)[:-1]
    return x + 1


def pass_messages(m, x):
    h = x * 2
    return h.index_add(0, torch.arange(8).flip(0), h)


def publish_and_reset(m, x):
    m.a.index_add_(0, x.argmax(1), x), m.b.copy_(m.a), m.a.zero_()
    return x + 1


def write_and_roll(m, x):
    m.a[x.argmax(1)[:1]] = x[:1]
    m.a.copy_(m.a.roll(1, 0))
    return x + 1


def average_a_covariance(m, x):
    m.a.mul_(0.9).add_(x.T @ x, alpha=0.1)
    return torch.add(x @ x, m.b, alpha=2)


CASES = [shift_up, shift_down, swap, count, queue, pass_messages, publish_and_reset, write_and_roll]
CASES += [average_a_covariance]


@pytest.mark.quick(1)
def test_state_and_results_follow_eager(device):
    assert_follows_eager(Several(map(Stateful, CASES)), device)


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES)
def test_each_alone_follows_eager(function, device):
    assert_follows_eager(Stateful(function), device)


def random_writes(seed):
    """A few writes among two buffers and a result, each of a value read from one of them."""

    def function(m, x):
        chooser, order = random.Random(seed), x[:, 0].argsort()
        values = [
            lambda source: source.clone(),
            lambda source: source.T.clone(),
            lambda source: source.roll(1, 0),
            lambda source: source * 0.5,
            lambda source: (source @ x).tanh(),
            lambda source: source[order],
        ]
        writes = [
            lambda target, value: target.copy_(value),
            lambda target, value: target.add_(value, alpha=0.5),
            lambda target, value: target[1:].copy_(value[:-1]),
            lambda target, value: target[:, 0].copy_(value[2]),
            lambda target, value: target.diagonal().copy_(value[0]),
            lambda target, value: target.index_put_([order[:3]], value[:3]),
            lambda target, value: target.index_add_(0, x.argmax(1), value),
        ]
        tensors = m.a, m.b, x @ x
        for _ in range(chooser.randint(2, 4)):
            value = chooser.choice(values)(chooser.choice(tensors))
            chooser.choice(writes)(chooser.choice(tensors), value)
        return tensors[2]

    return Stateful(function)


class Several(nn.ModuleList):
    def forward(self, x):
        return torch.stack([model(x) for model in self])


@pytest.mark.quick(0)
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (20, 40))])
def test_random_writes_follow_eager(first, device):
    assert_follows_eager(Several(map(random_writes, range(first, first + 20))), device)


@pytest.mark.slow
def test_the_gradient_of_a_table_that_is_added_to_its_own_rows(device):
    def loss(m, x, index):
        return ((m.weight + m(index)) @ x).sin().sum()

    model, feed = nn.Embedding(4, 4), {"x": torch.randn(4, 4), "index": torch.tensor([3, 0, 0, 1])}
    program = sg.export(model, feed, fn=loss).apply(P.Backward())
    found = sg.Executor(program, device=device, backend="compiled").run(feed, ["weight@GRAD"])
    loss(model, **feed).backward()
    torch.testing.assert_close(found["weight@GRAD"], model.weight.grad, check_device=False)


def assert_follows_eager(model, device):
    feeds = [{"x": torch.randn(8, 8) / 2} for _ in range(4)]
    eager = copy.deepcopy(model)
    exe = sg.Executor(sg.export(model, feeds[0]), device=device, backend="compiled")
    found = [(exe.run(feed)["output"], exe.state_dict()) for feed in feeds]
    expected = [(eager(**feed), copy.deepcopy(eager.state_dict())) for feed in feeds]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.slow
def test_the_gradient_of_an_average_whose_last_window_overhangs(device):
    cases = list(itertools.product([F.avg_pool1d, F.avg_pool2d, F.avg_pool3d], [0, 1]))

    def loss(m, x):
        pairs = zip(m, cases, strict=True)
        return sum(pool(w * x, 3, 2, p, ceil_mode=True).square().sum() for w, (pool, p) in pairs)

    model = nn.ParameterList(torch.randn(2, 2, *[6] * int(pool.__name__[-2])) for pool, _ in cases)
    feed, names = {"x": torch.randn(6)}, [f"{index}@GRAD" for index in range(len(cases))]
    program = sg.export(model, feed, fn=loss, dynamic={}).apply(P.Backward())
    found = sg.Executor(program, device=device, backend="compiled").run(feed, names)
    expected = torch.autograd.grad(loss(model, **feed), list(model))
    torch.testing.assert_close(tuple(found.values()), expected, check_device=False)


@pytest.mark.quick(0)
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


@pytest.mark.slow
def test_two_biases_with_one_gradient_in_bf16():
    def loss(model, x):
        return (model[0](x) + model[1](x.flip(0))).sin().sum()

    model, x = nn.ModuleList(nn.Linear(16, 16) for _ in range(2)), torch.randn(8, 16)
    program = sg.export(model, {"x": x}, fn=loss).apply(*P.training(P.Sgd(1.0), precision="bf16"))
    exe = sg.Executor(program, device="cpu", backend="compiled")
    exe.run({"x": x})
    loss(model, x).backward()
    wanted = {name: weight - weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(exe.state_dict(), wanted, atol=0.1, rtol=0.02)
