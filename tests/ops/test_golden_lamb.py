"""LAMB against the parameters that PaddlePaddle produced: see tests/data/golden."""

import pytest

from stepgraph import passes as P
from tests.support.golden import Golden
from tests.support.updates import fed_program, in_float64, run_updates

CASES = ["lamb_defaults", "lamb_exclude", "lamb_adapt_clip", "lamb_merge2_sum"]


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize("case", CASES)
def test_lamb_gives_paddles_parameters(case, fuse, device):
    golden = Golden(case)
    program = fed_program(golden.initial, *golden.passes, *fuse)
    assert program.op_counts()["distributed_fused_lamb"] == len(fuse)
    golden.check(run_updates(program, golden.runs, device).scope)


@pytest.mark.gpu
def test_compiled_and_captured_lamb_gives_paddles_parameters():
    golden = Golden("lamb_merge2_sum")
    program = fed_program(golden.initial, *golden.passes, P.FuseOptimizer())
    golden.check(run_updates(program, golden.runs, "cuda", "compiled").scope)


@pytest.mark.parametrize("case", CASES)
def test_the_float64_formula_of_the_other_tests_gives_them_too(case):
    golden = Golden(case)
    golden.check(in_float64(golden.initial, golden.passes, golden.runs))
