"""The passes that belong to no one op act only where they may, and change no result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.op import Op
from stepgraph._lowering.passes.rematerialize import saved_values
from tests.support.fusions import Net, assert_equals_eager
from tests.support.lowering import assert_runs_as_the_reference, notes

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("options", "dtype", "is_scattered"),
    [
        ({}, torch.float32, True),
        ({"padding_idx": 2}, torch.float32, True),
        ({"scale_grad_by_freq": True}, torch.float32, False),
        ({}, torch.bfloat16, False),
    ],
)
def test_rows_of_a_tied_embedding(options, dtype, is_scattered):
    def tied(m, tokens):
        return F.linear(m(tokens), m.weight).sin().sum()

    feed = {"tokens": torch.tensor([[0, 2, 2], [4, 0, 2]])}
    forward = sg.export(nn.Embedding(5, 4, dtype=dtype, **options), feed, fn=tied)
    program = forward.apply(P.Backward(), P.Sgd(0.1))
    assert ("ScatterIntoSums" in notes(sg.lower(program, device="cpu"))) == is_scattered
    assert_runs_as_the_reference(program, [feed] * 2)


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda h: (h.sin() * h.cos()).exp(), 1),
        (lambda h: h.softmax(-1).square(), 1 + 2 / 64),
        (lambda h: F.layer_norm(h, [64]) * h.tanh(), 1 + 2 / 64),
        (lambda h: h.sin().exp() @ h.t(), 2),  # a matmul needs its operand written anyway
        (lambda h: (h * torch.rand_like(h)).sin(), 2),  # nothing is drawn twice
    ],
    ids=["elementwise", "softmax", "norm", "matmul", "random"],
)
def test_the_backward_keeps_the_least_that_cheap_ops_need(function, kept):
    """`kept` counts tensors of the size of h."""
    feed = {"x": torch.randn(16, 4)}
    forward = sg.export(nn.Linear(4, 64), feed, fn=lambda m, x: function(m(x)).sum())
    program, fetch = forward.apply(P.Backward()), ["loss", "weight@GRAD"]
    assert sg.lower(program, device="cpu", fetch=fetch).saved_bytes == kept * 16 * 64 * 4
    results = []
    for backend in ("lowered", "reference"):
        torch.manual_seed(1)
        results.append(sg.Executor(program, device="cpu", backend=backend).run(feed, fetch))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_tied_heads_gradient_is_widened_only_when_the_rows_come():
    def tied(m, tokens):
        return F.linear(m[1:](m[0](tokens)), m[0].weight).sin().sum()

    model = nn.Sequential(nn.Embedding(5, 4), *(nn.Linear(4, 4) for _ in range(8)))
    forward = sg.export(model, {"tokens": torch.tensor([0, 2, 2])}, fn=tied)
    program = forward.apply(P.Amp("bf16"), P.Backward(), P.Sgd(0.1), P.FuseOptimizer())
    (scatter,) = sg.lower(program, device="cpu")._graph.calls(aten.index_put.default)
    assert scatter.args[0].target is aten._to_copy.default and scatter.args[0].next is scatter


class Joined(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, 8, bias=False) for _ in range(3))

    def forward(self, x):
        a, b, c = (layer(x) for layer in self.layers)
        weights = torch.cat([layer.weight for layer in self.layers]).detach().t()
        return {"loss": (a * b + c.sin()).mean(), "weights": weights}


class Halve(sg.Pass):
    def rewrite(self, draft):
        draft.assign("layers.1.weight", draft.emit(aten.mul, draft.read("layers.1.weight"), 0.5))


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("width", "precision", "merge", "edit", "fetch", "copies"),
    [
        (8, "fp32", 1, [], ["loss"], 0),
        (8, "bf16", 2, [], ["loss"], 0),
        (8, "fp32", 1, [], ["loss", "weights"], 1),
        (5, "fp32", 1, [], ["loss"], 1),
        (8, "fp32", 1, [Halve()], ["loss"], 1),
    ],
    ids=["masters", "copies", "fetched", "padded", "assigned"],
)
def test_joined_weights_are_read_in_place(width, precision, merge, edit, fetch, copies):
    passes = P.training(P.Sgd(0.5), precision=precision, merge_steps=merge)[:-1]
    tiny_buckets = P.FuseOptimizer(bucket_mb=1e-5)
    program = sg.export(Joined(width), {"x": torch.randn(4, width)})
    program = program.apply(*passes, *edit, tiny_buckets)
    assert_runs_as_the_reference(program, [{"x": torch.randn(4, width)} for _ in range(4)], fetch)
    cats = sg.lower(program, device="cpu", fetch=fetch)._graph.calls(aten.cat.default)
    assert sum(len(cat.args) == 1 for cat in cats) == copies  # a split's backward names its dim


@pytest.mark.gpu
def test_statistics_and_a_tied_gradient_in_a_compiled_step():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(16, 8, padding_idx=3)
            self.norms = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm2d(8))

        def forward(self, tokens):
            x = self.norms(self.table(tokens).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            return F.linear(x, self.table.weight).tanh().square().mean()

    model, tokens = Model().cuda(), torch.randint(16, (4, 5, 5), device="cuda")
    program = sg.export(model, {"tokens": tokens}).apply(*P.training(P.Sgd(0.1), precision="fp32"))
    exe, optimizer = sg.Executor(program), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        exe.run({"tokens": tokens})
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()
    for name, expected in model.state_dict().items():
        torch.testing.assert_close(exe.scope[name], expected, rtol=1e-4, atol=1e-5)


@torch.library.custom_op("stepgraph::log_for_tests", mutates_args=())
def log_kernel(x: torch.Tensor) -> torch.Tensor:
    return x.log()


log_kernel.register_fake(torch.empty_like)


def test_state_that_another_op_reads_shares_no_launch():
    """On a GPU, Inductor has fused such a reader into the launch, after the write."""

    def halve(m, x, read):
        m.c.copy_(m.a.T + x) if read else None
        m.a.mul_(0.5), m.b.mul_(0.5)
        return x + 1

    model = nn.Module()
    for name in "abc":
        model.register_buffer(name, torch.randn(4, 4))
    for read in (False, True):
        fn = functools.partial(halve, read=read)
        program = sg.export(model, {"x": torch.ones(4, 4)}, fn=fn, dynamic={})
        assert ("GatherSmallAssignments" in notes(sg.lower(program, device="cpu"))) != read


def test_guards_that_read_the_old_state_share_a_compiled_launch(device):
    def guarded(x, old):
        return torch.where((new := log_kernel(x)).isnan(), old, new)

    class Keep(sg.Pass):
        defining = True

        def rewrite(self, draft):
            for sign in (1, -1):
                old = draft.add_state(f"@log{sign}", torch.zeros(4))
                x = draft.emit(aten.mul.Tensor, draft.read("input"), sign)
                draft.assign(f"@log{sign}", draft.emit(Op(guarded), x, old))

    program = sg.export(nn.Identity(), {"input": torch.ones(4)}, dynamic={}).apply(Keep())
    assert "GatherSmallAssignments" in notes(sg.lower(program, device=device))
    exe = sg.Executor(program, device=device, backend="compiled")
    for x in ([2.0, -3, 4, -5], [-6.0, 7, 8, -9], [1.5, 1.5, -1.5, -2]):
        exe.run({"input": torch.tensor(x)})
    assert exe.scope["@log1"].exp().tolist() == pytest.approx([1.5, 1.5, 8, 1])
    assert exe.scope["@log-1"].exp().tolist() == pytest.approx([6, 3, 1.5, 2])


def test_a_residual_is_kept_and_not_added_up_again_from_all_layers():
    def deep(layers, x):
        for layer in layers:
            x = x + layer(x.sin())
        return x.sum()

    layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4))
    forward = sg.export(layers, {"x": torch.randn(64, 8)}, fn=deep, check=False)
    graph = sg.lower(forward.apply(P.Backward(), P.Sgd(0.1)), device="cpu")._graph
    assert aten.mm.default not in {value.target for value in saved_values(graph)}


def around(layer, dims):
    convolution = getattr(nn, f"Conv{dims}d")
    layers = nn.Sequential(convolution(3, 4, 1, bias=False), *layer, convolution(4, 2, 1))
    return Net(lambda m, x: m.layers(x), layers=layers), {"x": torch.randn(2, 3, *[6] * dims)}


def kept_of_shape(model, feed, shape):
    program = sg.export(model, feed).apply(*P.training(P.Sgd(0.1), precision="fp32"))
    kept = saved_values(sg.lower(program, device="cpu")._graph)
    return sum(node.meta["type"].numel() == torch.Size(shape).numel() for node in kept)


BACKENDS = ["lowered", pytest.param("compiled", marks=pytest.mark.slow)]
SHAPE_ONLY = [
    (nn.AvgPool2d(3, 2, 1), 2),
    (nn.MaxPool2d(3, 2), 2),
    (nn.AdaptiveAvgPool2d(4), 2),
    (nn.AdaptiveMaxPool2d(4), 2),
    (nn.MaxPool3d(2), 3),
    (nn.AvgPool3d(2), 3),
    (nn.ReflectionPad2d(1), 2),
    (nn.ReplicationPad1d(2), 1),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("layer", "dims"), SHAPE_ONLY, ids=lambda x: type(x).__name__)
def test_a_pool_or_a_pad_does_not_keep_its_input(layer, dims, backend, device):
    model, feed = around([layer], dims)
    assert not kept_of_shape(model, feed, (2, 4, *[6] * dims))
    others = [{"x": torch.randn(rows, 3, *[6] * dims)} for rows in (3, 5)]
    options = {"device": device, "backend": backend, "other_feeds": others}
    assert_equals_eager(model, feed, P.ChannelsLast(), **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("norm", [nn.InstanceNorm3d, nn.BatchNorm3d])
def test_an_unfused_batch_norm_does_not_keep_its_result(norm, backend, device):
    model, feed = around([norm(4, affine=True), nn.LeakyReLU()], 3)
    assert kept_of_shape(model, feed, (2, 4, 6, 6, 6)) == 2  # the norm's input, and the last's
    others = [{"x": torch.randn(rows, 3, 6, 6, 6)} for rows in (3, 5)]
    assert_equals_eager(model, feed, device=device, backend=backend, other_feeds=others)


@pytest.mark.parametrize("backend", BACKENDS)
def test_its_backward_reads_a_mean_that_is_not_rounded(backend, device):
    """In bf16, a mean of 100 could be off by a quarter of this deviation."""
    norm, x = nn.BatchNorm1d(4), (torch.randn(64, 4) + 100.25).bfloat16()
    forward = sg.export(norm, {"x": x}, fn=lambda m, x: m(x).float().exp().mean())
    exe = sg.Executor(forward.apply(P.Backward()), device=device, backend=backend)
    norm(x.float()).exp().mean().backward()
    found = exe.run({"x": x}, ["weight@GRAD"])["weight@GRAD"]
    torch.testing.assert_close(found.cpu(), norm.weight.grad, rtol=0.02, atol=0)
