"""TensorParallel compiled and captured, on two NCCL ranks."""

import functools

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.support import sharding
from tests.support.transformers_zoo import make_batch, make_model, step

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_bloom_compiled_equals_eager(on_ranks, precision):
    model, batch = make_model("bloom-lm"), make_batch("bloom-lm")
    recipe = P.training(P.Lamb(1e-3), precision=precision, max_norm=1.0)
    program = sg.export(model, batch, fn=step).apply(P.TensorParallel(2), *recipe)
    assert program.op_counts()["add_norm"] == 4
    expected = sharding.eager(model, batch, step)
    worst = 0.0
    for runs, kernels in on_ranks(2, sharding.first_compiled_steps, program, batch, backend="nccl"):
        assert kernels["CUDA graph"] == "yes"
        assert kernels["add_norm"] == "CUDA kernel"
        for run in runs:
            if precision == "fp32":
                torch.testing.assert_close(run, expected, atol=1e-5, rtol=0)
            errors = {n: (run[n] - x).norm() / x.norm() for n, x in expected.items()}
            worst = max(worst, *errors.values())
            assert all(error < 0.05 for error in errors.values()), errors
    print(f"FIGURE Bloom on 2 tensor ranks, {precision}: worst relative error {worst:.1e}", kernels)


def test_compare_accepts_dropout_in_regions(on_ranks):
    forward = sg.export(make_model("t5", dropout=0.2), make_batch("t5"), fn=step)
    program = forward.apply(P.TensorParallel(2), P.Backward())
    compare = functools.partial(sharding.compared, device="cuda", backend="reference")
    for ok, text in on_ranks(2, compare, program, backend="nccl"):
        assert ok, text
