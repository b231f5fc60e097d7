"""The rewrites that merge launches of our kernels change no bit, and act only where they may."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.op import arguments, op_name
from stepgraph._ops.column_sums import column_sums
from stepgraph._runtime.backends.compiled import inductor, launches
from tests.passes.attention.test_fuse_attention import CASES, Attention, assert_near_eager
from tests.support.fusions import Net

ours = torch.ops.stepgraph


def rewritten(rewrite, function):
    """Traced on fakes, so no kernel runs."""
    graph = make_fx(function, tracing_mode="fake")(torch.randn(2, 4, 16)).graph
    graph.eliminate_dead_code()
    rewrite(graph)
    graph.lint()
    return graph


def calls(graph, name):
    return [node for node in graph.nodes if op_name(node.target) == name]


def norm(residual, x, mask=None):
    options = 1e-5, False, torch.float32, True, False, None, 0, None, None, None
    return ours.add_norm_forward(residual, x, None, mask, None, None, None, *options)


@pytest.mark.parametrize("read_before", [False, True])
def test_a_mask_is_drawn_by_its_first_reader(read_before):
    def function(x):
        mask = ours.draw_mask(x.sum().long(), (2, 4, 2), 100)
        earlier = mask + 1 if read_before else None
        return earlier, norm(x, x, mask)[1], mask * 2

    graph = rewritten(launches.draw_in_norms, function)
    assert len(calls(graph, "draw_mask")) == read_before
    assert arguments(calls(graph, "add_norm_forward")[0])["threshold"] == 100 * (not read_before)


@pytest.mark.parametrize(
    ("function", "is_chained"),
    [
        (lambda x: norm(norm(x, x)[1].detach(), x)[1], True),
        (lambda x: (norm(y := norm(x, x)[1], x)[1], y), False),
        (lambda x: norm(y := norm(x, x)[1], y)[1], False),
        (lambda x: norm(norm(x, None)[1], x)[1], False),
        (lambda x: norm(norm(x, x)[0], x)[1], False),
        (lambda x: norm(norm(x, x)[1].view(4, 2, 16), x.view(4, 2, 16))[1], False),
        (lambda x: norm(norm(x.half(), x.half())[1], x)[1], False),
    ],
    ids=["alone", "fetched", "also-the-branch", "no-sum", "the-sum", "reshaped", "half-sum"],
)
def test_a_result_is_left_unwritten_only_if_the_next_norm_can_derive_it(function, is_chained):
    first, second = map(
        arguments, calls(rewritten(launches.chain_norms, function), "add_norm_forward")
    )
    assert (first["wide"], bool(second["earlier_statistics"])) == (not is_chained, is_chained)


def test_sums_that_are_computed_with_stay_where_they_are():
    def function(x):
        a, b, c = (column_sums(x * k, width, x.dtype) for k, width in enumerate((4, 8, 16)))
        return a.view(2, 2), b * 2, c

    graph = rewritten(launches.finish_sums_together, function)
    assert [node.args[1] for node in calls(graph, "column_sums")] == [[8], [4, 16]]


@pytest.mark.parametrize("source", ["product", "product read again", "input"])
def test_only_what_nothing_else_reads_is_turned_in_place(source):
    def function(x):
        y = x if source == "input" else (x.view(8, 16) @ x.new_ones(16, 16)).view(2, 4, 16)
        angles = x.new_ones(2, 4, 16)
        return ours.rotary(y, angles, angles, 1, False), y.sum() if "again" in source else None

    def rewrite(graph):
        launches.turn_in_place(graph, {node: node.meta.get("val") for node in graph.nodes})

    assert len(calls(rewritten(rewrite, function), "rotary_in_place")) == (source == "product")


class Layer(nn.Module):
    """Rotary attention and an MLP, each followed by dropout, a residual add and a norm."""

    def __init__(self, p):
        super().__init__()
        self.attention, self.out = Attention(dropout_p=p, **CASES["rotary"][1]), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.first, self.second, self.p = nn.LayerNorm(32), nn.RMSNorm(32, 1e-5), p
        nn.init.normal_(self.first.weight, 1, 0.3), nn.init.normal_(self.first.bias, 0, 0.3)

    def forward(self, x):
        x = self.first(x + F.dropout(self.out(self.attention(x.bfloat16().float())), self.p))
        return self.second(x + F.dropout(self.mlp(x), self.p))


def layers(p, *passes):
    model = Net(lambda m, x: m.layers(x), layers=nn.Sequential(Layer(p), Layer(p)))
    forward = sg.export(model, {"x": torch.randn(3, 70, 32)})
    fusions = P.Amp("bf16"), P.Simplify(), P.FuseNorm(), P.FuseLinears(), P.FuseAttention()
    return model, forward.apply(*fusions, P.Backward(), *passes)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [(), ("layers.0",)], ids=["kept", "recomputed"])
def test_they_change_no_bit(recompute, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("STEPGRAPH_CACHE", "")
    model, program = layers(0.2, P.Recompute(modules=recompute))
    feed = {"x": torch.randn(3, 70, 32)}
    fetch = ["y", *(f"{name}@GRAD" for name, _ in model.named_parameters())]

    def run():
        segments = []
        monkeypatch.setattr(inductor, "compile_segment", lambda m, *_: segments.append(m) or m)
        torch.manual_seed(1)
        results = sg.Executor(program, backend="compiled").run(feed, fetch)
        return results, [node for segment in segments for node in segment.graph.nodes]

    found, nodes = run()
    counts = Counter(op_name(node.target) for node in nodes)
    assert not counts["draw_mask"] and counts["rotary_in_place"] >= 4
    assert recompute or counts["column_sums"] == counts["randint"] == 1
    widths = [w for node in nodes if op_name(node.target) == "column_sums" for w in node.args[1]]
    assert widths.count(64) == 2  # the biases before the activations
    norms = (arguments(node) for node in nodes if op_name(node.target) == "add_norm_forward")
    assert any(given["earlier_statistics"] for given in norms)
    for name in "draw_in_norms", "chain_norms", "finish_sums_together", "turn_in_place":
        monkeypatch.setattr(launches, name, lambda *_: None)
    torch.testing.assert_close(found, run()[0], rtol=0, atol=0)


@pytest.mark.gpu
def test_inductor_keeps_their_meaning():
    model, program = layers(0.0)
    exe = sg.Executor(program, backend="compiled")
    for _ in range(3):  # until it is a CUDA graph
        assert_near_eager(model, exe, {"x": torch.randn(3, 70, 32)})


@pytest.mark.gpu
def test_dropouts_that_share_a_launch_for_their_seeds_draw_apart():
    def function(m, x):
        return torch.stack([m.norm(x * k + F.dropout(x.cos(), 0.5)) > 0 for k in (1e-3, 2e-3)])

    model, feed = Net(function, norm=nn.LayerNorm(64)), {"x": torch.zeros(64, 64)}
    exe = sg.Executor(sg.export(model, feed).apply(P.FuseNorm()), backend="compiled")
    masks = torch.cat([exe.run(feed, ["y"])["y"] for _ in range(3)]).flatten(1).float()
    assert (masks.corrcoef() - torch.eye(6, device=masks.device)).abs().max() < 0.1
