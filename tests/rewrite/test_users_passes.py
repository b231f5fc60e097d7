"""What a user's pass gets without asking, and the mistakes in one that would train wrongly."""

import gc

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.comparison.planted import find
from tests.frontend.toys import Toy, rows
from tests.support.eager import assert_runs_like_eager


def defining(rewrite, **members):
    members |= {"defining": True, "rewrite": lambda self, draft: rewrite(draft)}
    return type("Users", (sg.Pass,), members)()


def after_tanh(function):
    def rewrite(draft):
        draft.replace(node := find(draft, "tanh"), draft.emit(function, node))

    return defining(rewrite)


@defining
def clip_by_value(draft):
    for name, gradient in draft.gradients.items():
        draft.gradients[name] = draft.emit(torch.clamp, gradient, -0.5, 0.5)


@pytest.mark.parametrize("merge", [1, 2])
@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
def test_a_clamp_does_not_hide_an_overflow_from_the_loss_scale(fuse, merge):
    model, batch = nn.Linear(4, 1), {"input": torch.full((1, 4), 0.25)}
    forward = sg.export(model, batch, fn=lambda m, input: m(input).sum())
    passes = P.Amp("fp16"), P.Backward(), P.LossScale(), clip_by_value, P.GradientMerge(merge)
    program = forward.apply(*passes, P.Sgd(1.0), *fuse)
    exe = sg.Executor(program, device="cpu")
    for _ in range(2 * merge):  # fp16 cannot hold the first scale, 65536
        exe.run(batch)
    assert (exe.scope["@loss_scale"], exe.scope["@step"]) == (32768, 1)
    expected = {"weight": model.weight - 0.25, "bias": model.bias - 0.5}
    torch.testing.assert_close(exe.state_dict(), expected)
    assert sg.compare(program, device="cpu")


def test_no_grad_in_an_emitted_function_stops_gradients():
    def normalized(x):
        with torch.no_grad():
            largest = x.abs().max()
        return x / largest

    def fn(m, x):
        return m.b(normalized(m.a(x).tanh())).square().mean()

    model = Toy()
    program = sg.export(model, rows(3)).apply(after_tanh(normalized))
    assert_runs_like_eager(program, model, [rows(3)], fn)


def test_the_loss_of_a_functions_own_backward_is_refused():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient)

    with pytest.raises(sg.StepgraphError, match="not its own backward"):
        sg.export(Toy(), rows(3)).apply(after_tanh(Rounded.apply))


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ([defining(lambda draft: draft.learning_rate(0.02)), P.AdamW(1e-3)], "the one @lr as 0.02"),
        ([clip_by_value, P.LossScale()], "move LossScale to just after Backward"),
        ([defining(print, phase="gradient")], "use one of sg.Phase"),
    ],
)
def test_mistakes_are_refused(passes, message):
    with pytest.raises(sg.StepgraphError, match=message):
        sg.export(Toy(), rows(3)).apply(P.Backward(), *passes)


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_rests_during_a_pass_and_is_left_as_it_was(collecting, request):
    forward = sg.export(nn.Linear(2, 2), {"input": torch.ones(2, 2)})
    request.addfinalizer(gc.enable)
    (gc.enable if collecting else gc.disable)()
    during = []
    forward.apply(defining(lambda draft: during.append(gc.isenabled())))
    assert during == [False]
    assert gc.isenabled() == collecting
    with pytest.raises(sg.StepgraphError, match="no state named"):
        forward.apply(defining(lambda draft: draft.read("missing")))
    assert gc.isenabled() == collecting
