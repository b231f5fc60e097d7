"""Users' gradient passes, written for whole tensors, where ranks hold parts."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import assert_identical, error_of
from tests.support.moe import batch_of, export_fixed, mixture


@dataclass(frozen=True)
class Change(sg.Pass):
    """Replaces each gradient g of a parameter p by `function(g, p)`."""

    function: Callable

    defining = True
    phase = sg.Phase.GRADIENT

    def rewrite(self, draft):
        for name, gradient in draft.gradients.items():
            draft.gradients[name] = draft.emit(self.function, gradient, draft.read(name))


class Normalize(sg.Pass):
    """Divides all gradients by their joint norm."""

    defining = True
    phase = sg.Phase.GRADIENT

    def rewrite(self, draft):
        norms = [draft.emit(torch.linalg.vector_norm, g) for g in draft.gradients.values()]
        total = draft.emit(lambda *norms: torch.stack(norms).norm(), *norms)
        for name, gradient in draft.gradients.items():
            draft.gradients[name] = draft.emit(torch.div, gradient, total)


def language_model():
    """Its vocabulary is padded, and its MLP is cut along both dimensions."""
    layers = nn.Embedding(75, 40), nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 40)
    return export_fixed(nn.Sequential(*layers), feed(), lambda m, x: m(x).square().mean())


def feed():
    return {"x": torch.arange(75)}


def changes(program):
    exe = sg.Executor(program, device="cpu")
    before = exe.state_dict()
    exe.run(feed())
    return {name: before[name] - after for name, after in exe.state_dict().items()}


def with_pass(forward, given, *, fused=False):
    passes = P.Backward(), P.AllReduce(), given, P.Sgd(1.0), *[P.FuseOptimizer()] * fused
    return forward.apply(*passes)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("given", "fused"),
    [
        pytest.param(Change(lambda g, p: g * p.norm() / g.norm()), True, id="LARS"),
        pytest.param(Change(lambda g, p: g / g.abs().max() - (p + 1).mean()), False, id="others"),
        pytest.param(Change(lambda g, p: g.flatten().sign().reshape(g.shape)), False, id="flat"),
        pytest.param(Normalize(), True, id="joint norm"),
    ],
)
def test_reductions_see_the_whole_tensor(on_ranks, given, fused):
    program = with_pass(language_model().apply(P.TensorParallel(2)), given, fused=fused)
    assert "split 4 of 5" in program.history[0]
    first, second = on_ranks(2, changes, program)
    assert_identical(first, second)
    torch.testing.assert_close(first, changes(program.baseline()))


def test_the_parts_of_a_tensor_get_independent_noise(on_ranks):
    noise = Change(lambda g, p: torch.randn_like(g))
    first, second = on_ranks(
        2, changes, with_pass(language_model().apply(P.TensorParallel(2)), noise)
    )
    assert_identical(first, second)
    halves = first["1.weight"].view(2, -1)
    assert halves.std() == pytest.approx(1, rel=0.1)
    assert halves.corrcoef()[0, 1].abs() < 0.15


def test_the_lowered_program_shows_the_collectives_that_a_pass_comes_to_need():
    noisy = Change(lambda g, p: g / g.norm() + torch.randn_like(g))
    program = with_pass(language_model().apply(P.TensorParallel(2)), noisy)
    assert {
        "GatherWholeTensors: 8 tensors",
        "BroadcastDraws: 5 draws",
        "BroadcastWholeGradients: 0 buckets, 1 gradients",
    } <= set(sg.lower(program, device="cpu", ranks=4).history)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda g, p: g @ g.mT @ g if g.dim() == 2 else g, "matmul"),
        (lambda g, p: g - g.mean(-1, keepdim=True), "mean"),
        (lambda g, p: g / g.flatten()[:4].sum(), "sum"),
        (lambda g, p: g + torch.randn(g.shape), "add"),
    ],
    ids=["orthogonalized", "centralized", "moved", "drawn by shape"],
)
def test_other_ops_across_the_parts_are_refused(function, op):
    program = with_pass(language_model().apply(P.TensorParallel(2)), Change(function))
    error = error_of(sg.lower, program, device="cpu")
    assert f"{op} would work on only a part of '" in error and "skip=" in error, error


def start(program):
    return error_of(sg.Executor, program, device="cpu")


@pytest.mark.quick(1)
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_experts_may_be_treated_one_by_one_but_not_jointly(on_ranks, fused):
    dealt = export_fixed(mixture(experts=2), batch_of(6, 8)).apply(P.ExpertParallel(2))
    each = with_pass(dealt, Change(lambda g, p: g / g.norm()), fused=fused)
    assert error_of(sg.lower, each, device="cpu") == "no error"
    for error in on_ranks(2, start, with_pass(dealt, Normalize(), fused=fused)):
        assert "'gate.weight' would be computed from each rank's own share of 'experts.0" in error
