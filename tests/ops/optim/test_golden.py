"""The optimizers against the parameters that PaddlePaddle produced: see tests/data/golden."""

import pytest

from stepgraph import passes as P
from tests.ops.optim.golden import Golden
from tests.support.updates import fed_program, in_float64, run_updates

FUSED_OPS = {
    "lamb_defaults": "distributed_fused_lamb",
    "lamb_exclude": "distributed_fused_lamb",
    "lamb_adapt_clip": "distributed_fused_lamb",
    "lamb_merge2_sum": "distributed_fused_lamb",
    "adam_merge3_avg": "distributed_fused_adam",
    "adamw_clip": "distributed_fused_adam",
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize("case", FUSED_OPS)
def test_the_update_gives_paddles_parameters(case, fuse, device):
    golden = Golden(case)
    program = fed_program(golden.initial, *golden.passes, *fuse)
    assert program.op_counts()[FUSED_OPS[case]] == len(fuse)
    golden.check(run_updates(program, golden.runs, device).scope)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["lamb_merge2_sum", "adamw_clip"])
def test_compiled_and_captured_it_gives_them_too(case):
    golden = Golden(case)
    program = fed_program(golden.initial, *golden.passes, P.FuseOptimizer())
    golden.check(run_updates(program, golden.runs, "cuda", "compiled").scope)


@pytest.mark.parametrize("case", FUSED_OPS)
def test_the_float64_formula_of_the_other_tests_gives_them_too(case):
    golden = Golden(case)
    golden.check(in_float64(golden.initial, golden.passes, golden.runs))
