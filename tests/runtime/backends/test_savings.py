"""The rewrites of a trace leave its results as they were."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.backends.compiled import inductor, savings

aten = torch.ops.aten


@torch.library.custom_op("stepgraph::times_for_tests", mutates_args=())
def times(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return x * factor


times.register_fake(lambda x, factor: torch.empty_like(x))


def rewritten(rewrite, function, *inputs):
    module = make_fx(function, tracing_mode="fake")(*inputs)
    rewrite(module.graph)
    module.recompile()
    return module, [node.target for node in module.graph.nodes]


@pytest.mark.parametrize(
    ("padding", "by_frequency", "dtype", "is_scattered"),
    [
        (-1, False, torch.float32, True),
        (2, False, torch.float32, True),
        (-1, True, torch.float32, False),
        (-1, False, torch.bfloat16, False),
    ],
)
def test_rows_of_a_tied_embedding(padding, by_frequency, dtype, is_scattered):
    def tied(of_head, rows, tokens):
        return of_head + aten.embedding_dense_backward(rows, tokens, 5, padding, by_frequency)

    tokens = torch.tensor([[0, 2, 2], [4, 0, 2]])
    inputs = torch.randn(5, 4).to(dtype), torch.randn(2, 3, 4).to(dtype), tokens
    module, targets = rewritten(savings.scatter_into_sums, tied, *inputs)
    assert (aten.embedding_dense_backward.default not in targets) == is_scattered
    torch.testing.assert_close(module(*inputs), tied(*inputs))


def test_equal_scalars_are_filled_once():
    def scaled(x):
        return [times(x, torch.full((), value)) for value in (2.0, 3.0, 2.0)]

    module, targets = rewritten(savings.share_scalars, scaled, x := torch.randn(3))
    assert targets.count(aten.full.default) == 2
    torch.testing.assert_close(module(x), [2 * x, 3 * x, 2 * x])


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
def test_joined_weights_are_read_in_place(
    width, precision, merge, edit, fetch, copies, monkeypatch
):
    segments = []
    monkeypatch.setenv("STEPGRAPH_CACHE", "")
    monkeypatch.setattr(inductor, "compile_segment", lambda m, *_: segments.append(m) or m)
    passes = P.training(P.Sgd(0.5), precision=precision, merge_steps=merge)[:-1]
    tiny_buckets = P.FuseOptimizer(bucket_mb=1e-5)
    program = sg.export(Joined(width), {"x": torch.randn(4, width)})
    program = program.apply(*passes, *edit, tiny_buckets)
    exe, reference = (
        sg.Executor(program, device="cpu", backend=b) for b in ("compiled", "reference")
    )
    batches = [{"x": torch.randn(4, width)} for _ in range(4)]
    found, expected = ([run(batch, fetch) for batch in batches] for run in (exe.run, reference.run))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(exe.state_dict(), reference.state_dict())
    cats = [node for m in segments for node in m.graph.nodes if node.target is aten.cat.default]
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
