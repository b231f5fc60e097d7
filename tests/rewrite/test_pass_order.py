"""Every wrong order of passes says what to move, and the advice leads to a right order."""

import itertools
import re

import pytest

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._rewrite.passes import check_pipeline
from tests.support.models import Mlp, mlp_batch

# Passes of one stage go in any order.
STAGES = [
    [P.Amp("fp16")],
    [P.Backward()],
    [P.LossScale()],
    [P.GradientMerge(2), P.AllReduce(), P.ClipByGlobalNorm(1.0)],
    [P.Lamb(0.1)],
    [P.FuseOptimizer()],
]
PASSES = {type(given).__name__: given for stage in STAGES for given in stage}
STAGE_OF = {type(given).__name__: index for index, stage in enumerate(STAGES) for given in stage}


@pytest.fixture(scope="module")
def forward():
    return sg.export(Mlp(), mlp_batch())


@pytest.mark.parametrize(
    ("early", "late"),
    [pair for pair in itertools.combinations(PASSES, 2) if STAGE_OF[pair[0]] < STAGE_OF[pair[1]]],
)
def test_each_pair_the_wrong_way_round(forward, early, late):
    with pytest.raises(sg.StepgraphError) as raised:
        forward.apply(PASSES[late], PASSES[early])
    assert raised.value.fix == f"move {early} before {late}"
    assert f"pipeline: {late}, {early}" in raised.value.cause


def test_following_the_advice_sorts_any_pipeline():
    for start in itertools.islice(itertools.permutations(PASSES), 0, None, 397):
        order = list(start)
        for _ in order:
            try:
                check_pipeline((), [PASSES[name] for name in order])
            except sg.StepgraphError as error:
                moved, anchor = re.fullmatch(r"move (\w+) before (\w+)", error.fix).groups()
                order.remove(moved)
                order.insert(order.index(anchor), moved)
        assert order == sorted(order, key=STAGE_OF.get), start


def test_the_order_holds_across_calls_of_apply(forward):
    with pytest.raises(sg.StepgraphError, match=r"Amp \(pass 2 of 2\)") as raised:
        forward.apply(P.Backward()).apply(P.Amp("bf16"))
    assert raised.value.fix == "move Amp before Backward"


@pytest.mark.parametrize(
    "name", ["LossScale", "GradientMerge", "AllReduce", "ClipByGlobalNorm", "Lamb"]
)
def test_without_gradients(forward, name):
    with pytest.raises(sg.StepgraphError, match=r"insert Backward\(\) before"):
        forward.apply(PASSES[name])


@pytest.mark.parametrize(
    "passes",
    [
        [P.Amp("fp16"), P.Amp("bf16")],
        [P.Backward(), P.FeedGradients()],
        [P.Backward(), P.LossScale(), P.LossScale()],
        [P.Backward(), P.GradientMerge(2), P.GradientMerge(3)],
        [P.Backward(), P.AllReduce(), P.AllReduce()],
        [P.Backward(), P.Lamb(0.1), P.Sgd(0.1)],
    ],
    ids=lambda passes: type(passes[-1]).__name__,
)
def test_a_job_is_done_once(forward, passes):
    with pytest.raises(sg.StepgraphError, match="keep only one of the two"):
        forward.apply(*passes)


@pytest.mark.parametrize(
    ("declared", "before", "after", "fix"),
    [
        ({"requires": ("Simplify",)}, [], [], "insert Simplify() before it"),
        ({"requires": ("casts",)}, [], [P.Amp("bf16")], "move Amp before Mine"),
        ({"requires": ("a prayer",)}, [], [], "insert a pass that provides a prayer before it"),
        ({"precedes": ("casts",)}, [P.Amp("bf16")], [], "move Mine before Amp"),
        ({"provides": "casts"}, [P.Amp("bf16")], [], "keep only one of the two"),
        ({"requires": "casts"}, [], [], "write requires = ('casts',)"),
    ],
)
def test_a_users_pass_declares_its_place(forward, declared, before, after, fix):
    with pytest.raises(sg.StepgraphError) as raised:
        forward.apply(*before, type("Mine", (sg.Pass,), declared)(), *after)
    assert raised.value.fix == fix


@pytest.mark.parametrize(
    ("given", "advice"), [(P.Backward, r"write Backward\(\)"), ([P.Backward()], r"\*passes")]
)
def test_what_is_not_a_pass(forward, given, advice):
    with pytest.raises(sg.StepgraphError, match=advice):
        forward.apply(given)
