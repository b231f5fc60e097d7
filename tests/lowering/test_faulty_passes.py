"""A wrong pass is refused by the verifier, or blamed by a comparison."""

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._lowering.registry import LOWERED_PASSES, LoweredPass

aten = torch.ops.aten


@pytest.fixture(scope="module")
def program():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.3), nn.Linear(8, 2))
    forward = sg.export(model, {"x": torch.randn(5, 4)}, fn=lambda m, x: m(x).square().mean())
    return forward.apply(P.Amp("bf16"), P.Backward(), P.Sgd(0.1), P.FuseOptimizer())


@pytest.fixture
def register(monkeypatch):
    def with_edit(edit):
        planted = type("Planted", (LoweredPass,), {"rewrite": lambda _, g: edit(g) or "edited"})
        monkeypatch.setitem(LOWERED_PASSES, "Planted", planted())

    return with_edit


def too_early(graph):
    graph.calls(aten.addmm.default)[0].prepend(graph.calls(aten.gelu.default)[0])


def untransposed(graph):
    (layer, _) = graph.calls(aten.addmm.default)
    layer.update_arg(2, layer.args[2].args[0])


def unassigned(graph):
    graph.graph.erase_node(graph.calls(aten.copy_.default)[0])


def after_the_update(graph):
    output = graph.graph.output_node()
    weight = next(node for node in graph.places if node.users)
    output.args = ([graph.emit(output, aten.sum.default, weight, dtype=torch.float32)],)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (too_early, "gelu in 1 .* reads addmm in 0 .*, which has not run before it"),
        (untransposed, r"addmm in 0 .* cannot take \(bf16\[8\], bf16\[5,4\], bf16\[8,4\]\)"),
        (unassigned, "changed what the run fetches or assigns: @"),
        (after_the_update, "sum reads .* after distributed_fused_sgd has overwritten it"),
    ],
)
def test_the_verifier_names_the_pass_and_its_switch(program, register, edit, message):
    register(edit)
    pattern = f"pass Planted failed.*{message}.*\n.*STEPGRAPH_SKIP_PASSES=Planted"
    with pytest.raises(sg.StepgraphError, match=pattern):
        sg.lower(program, device="cpu")


@pytest.mark.slow
def test_a_comparison_blames_an_error_far_below_bf16s_rounding(program, register):
    def approximate(graph):
        graph.calls(aten.gelu_backward.default)[0].kwargs = {"approximate": "tanh"}

    right = sg.compare(program, device="cpu", backend="lowered")
    assert right.ok and "lowering  gradient" in str(right), right
    register(approximate)
    wrong = sg.compare(program, device="cpu", backend="lowered")
    assert (wrong.ok, wrong.culprit) == (False, "Planted"), wrong
    assert wrong.first_divergence.name.startswith("0.")
