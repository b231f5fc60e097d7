"""`sg.lower`: its text, its history and its switches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._lowering import tracing
from tests.support.lowering import assert_runs_as_the_reference, notes


def batch(rows=5):
    return {"x": torch.randn(rows, 4)}


@pytest.fixture(scope="module")
def forward():
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.GELU(), nn.Linear(3, 2, bias=False))
    return sg.export(model, batch(), fn=lambda m, x: m(x).sum())


def test_the_text_has_the_backwards_ops_and_what_they_read(forward):
    lowered = sg.lower(forward.apply(P.Backward()), batch(7), device="cpu", fetch=["0.weight@GRAD"])
    lines = [line.strip() for line in str(lowered).splitlines()]
    assert lines[:3] == [
        "for    cpu, rank 0 of 1, batch = 7",
        "input  x: f32[7,4], 0.weight: f32[3,4], 2.weight: f32[2,3]",
        "saved  84 bytes in module_0: f32[7,3]",
    ]
    assert "module_0: f32[7,3] = mm(x, t)  # library" in lines
    assert "module_0@GRAD: f32[7,3] = gelu_backward(module_1@GRAD, module_0)  # generated" in lines
    assert any(line.startswith("# grad[gelu] 1 test_lower.py:") for line in lines)
    assert lowered.op_counts()["mm"] == 3 and lowered.saved_bytes == 7 * 3 * 4


def test_it_says_which_implementation_serves_an_op():
    program = sg.export(nn.LayerNorm(4), {"input": torch.ones(2, 4)}).apply(P.FuseNorm())
    lowered = sg.lower(program, device="cpu")
    assert lowered.kernels == {"add_norm": "plain torch (on the CPU)"}
    assert ": plain torch (on the CPU)\n" in str(lowered)


@pytest.mark.parametrize(("ranks", "update", "count"), [(1, True, 0), (4, True, 2), (4, False, 0)])
def test_it_shows_the_collectives_without_any_ranks(forward, ranks, update, count):
    program = forward.apply(P.Backward(), P.GradientMerge(2), P.AllReduce(), P.Sgd(0.1))
    text = str(sg.lower(program, device="cpu", ranks=ranks, update=update))
    assert text.count("# collective") == count and f"rank 0 of {ranks}" in text


def test_a_pass_has_a_dump_and_a_switch(forward, monkeypatch, capsys):
    program = forward.apply(P.Backward(), P.Sgd(0.1))
    assert "AssignEarly" in notes(sg.lower(program, device="cpu", show="diff"))
    dump = capsys.readouterr().out.split("=== AssignEarly: ")[1]
    assert "\n+  copy_(" in dump and "\n-  copy_(" in dump
    assert "AssignEarly: skipped" in sg.lower(program, device="cpu", skip=["AssignEarly"]).history
    monkeypatch.setenv("STEPGRAPH_SKIP_PASSES", "AssignEarly,ShareScalars")
    assert not notes(sg.lower(program, device="cpu")).keys() & {"AssignEarly", "ShareScalars"}
    monkeypatch.setenv("STEPGRAPH_SKIP_PASSES", "AssignErly")
    with pytest.raises(sg.StepgraphError, match="did you mean 'AssignEarly'"):
        sg.Executor(program, device="cpu", backend="lowered").run(batch())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fetch": ["los"]}, "did you mean 'loss'"),
        ({"skip": ["Fuse"]}, "choose from: .*AssignEarly"),
        ({"show": "all"}, "cannot show 'all'"),
        ({"ranks": 0}, "ranks=0"),
        ({"feed": {"x": torch.ones(2, 3)}}, "has shape"),
    ],
)
def test_bad_options_are_refused(forward, options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        sg.lower(forward.apply(P.Backward()), device="cpu", **options)


def test_repeated_layers_are_traced_once(monkeypatch):
    traces, recorded = [], tracing._Tracer._recorded
    monkeypatch.setattr(tracing._Tracer, "_recorded", lambda *a: traces.append(1) or recorded(*a))
    counts = []
    for depth in (3, 6):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ELU()) for _ in range(depth)))
        program = sg.export(model, batch(), fn=lambda m, x: m(x).sum()).apply(P.Backward())
        sg.lower(program, device="cpu", fetch=["0.0.weight@GRAD"])
        counts.append(len(traces))
    assert counts[1] == 2 * counts[0]


def test_calls_that_only_look_alike_get_traces_of_their_own():
    """They differ in a literal's type, a layout, an input given twice, or a cotangent's layout."""

    def loss(m, x, count):
        h = m(x)
        scaled = (count * 2) / 4 + (count * 2.0) / 4 + (count * True)
        flat = h.reshape(-1) * h.t().reshape(-1)
        products = (h * h).sum(0) @ (h * h.sin()).t().flatten()[:4] + (h * h.cos())[1:].prod()
        return flat.mean() * scaled.sum() + products + F.pad(h[1:3], (1, 1)).std() * h[2:].std()

    feed = batch(4) | {"count": torch.tensor([1, 3])}
    program = sg.export(nn.Linear(4, 4), feed, fn=loss).apply(P.Backward(), P.Sgd(1e-3))
    assert_runs_as_the_reference(program, [feed] * 2, ["loss", "weight@GRAD"])
