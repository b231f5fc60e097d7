"""Planted bugs are caught and blamed on the right pass, and correct programs raise no alarm."""

import pytest

import stepgraph as sg
from stepgraph import passes as P
from tests.comparison.planted import BUGS, NEED_RANKS, with_bug
from tests.comparison.random_programs import random_model, random_recipe
from tests.support.zoo import ZOO

PRECISIONS = ["fp32", "fp16", "bf16"]


def cases(names):
    """Each bug in each precision; one precision a bug, in turn, is quick."""
    return [
        pytest.param(name, precision, marks=() if (i - j) % 3 == 0 else pytest.mark.slow)
        for i, name in enumerate(names)
        for j, precision in enumerate(PRECISIONS)
    ]


def verdict(name, precision):
    report = sg.compare(with_bug(name, precision), device="cpu")
    return report.ok, report.culprit, str(report)


@pytest.mark.quick(8)
@pytest.mark.parametrize(("name", "precision"), cases([n for n in BUGS if n not in NEED_RANKS]))
def test_a_planted_bug_is_blamed(name, precision):
    ok, culprit, text = verdict(name, precision)
    assert (ok, culprit) == (False, name), text


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), cases(NEED_RANKS))
def test_a_bug_in_the_collectives_is_blamed(on_ranks, name, precision):
    for ok, culprit, text in on_ranks(2, verdict, name, precision):
        assert (ok, culprit) == (False, name), text


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), cases([None]))
def test_the_same_program_without_a_bug_passes_on_two_ranks(on_ranks, name, precision):
    for ok, culprit, text in on_ranks(2, verdict, name, precision):
        assert (ok, culprit) == (True, None), text


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n < 5 else pytest.mark.slow) for n in range(200)]
)
def test_a_correct_program_raises_no_alarm(seed):
    _, forward = random_model(seed // 5, dropout=0.1 * (seed // 5 % 2))
    program = forward.apply(*random_recipe(seed, PRECISIONS[seed % 3]).passes)
    sg.testing.assert_matches_baseline(program, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_real_architectures_raise_no_alarm(name):
    forward = ZOO[name].export(ZOO[name].model())
    passes = P.training(P.Lamb(1e-3), precision="bf16", max_norm=1.0)
    sg.testing.assert_matches_baseline(forward.apply(*passes), device="cpu")
