import itertools

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, export_holder, mlp_batch
from tests.support.updates import (
    as_feed,
    assert_kernels_ran,
    assert_near_float64,
    in_float64,
    random_like,
    state_of,
)

GRADIENT_PASSES = {
    "merge": P.GradientMerge(2),
    "reduce": P.AllReduce(),
    "clip": P.ClipByGlobalNorm(5.0),
}
every_order = pytest.mark.parametrize(
    "order", list(itertools.permutations(GRADIENT_PASSES)), ids="-".join
)
LAMB = P.Lamb(0.05, weight_decay=0.1)


@pytest.fixture(scope="module")
def forward():
    return sg.export(Mlp(), mlp_batch())


@pytest.fixture(scope="module")
def holder():
    """On two ranks, `b` spans the shards, and `c` is in a bucket of its own."""
    tensors = {"a": torch.randn(3), "b": torch.randn(13, 11), "c": torch.randn(70).half()}
    return tensors, export_holder(tensors).apply(P.FeedGradients())


@every_order
def test_every_op_on_a_single_gradient_is_replaced(forward, order):
    passes = [P.Backward(), P.LossScale(), *map(GRADIENT_PASSES.get, order), LAMB]
    program = forward.apply(*passes, P.FuseOptimizer())
    counts = program.op_counts()
    for op in ("pack", "flat_accumulate", "reduce_scatter", "distributed_fused_lamb"):
        assert counts[op] == 1, op
    for op in ("lamb", "all_reduce", "global_norm", "any_nonfinite"):
        assert counts[op] == 0, op
    assert counts["accumulate"] == 1  # the count of merged runs
    assert counts["flat_norm"] == (order[-1] != "clip")  # the fused op does a last clip itself
    step_block = str(program).partition("\nupdate every 2:")[0]
    assert ("reduce_scatter(" in step_block) == (order.index("reduce") < order.index("merge"))


def _fed_state(program, runs_by_rank, device):
    exe = sg.Executor(program, device=device, backend="reference")
    for gradients in runs_by_rank[exe.data_rank]:
        exe.run(as_feed(gradients))
    assert_kernels_ran(exe)
    return state_of(exe)


@pytest.mark.quick(5)
@every_order
@pytest.mark.parametrize(("ranks", "shard"), [(1, True), (2, True), (2, False)])
def test_every_order_means_the_same_fused_unfused_and_in_float64(
    holder, order, ranks, shard, device, on_ranks
):
    tensors, fed = holder
    passes = [*map(GRADIENT_PASSES.get, order), LAMB]
    program = fed.apply(*passes, P.FuseOptimizer(shard=shard))
    scales = (2.0, 0.1, 0.1, 0.2, 0.3, 1.0)  # so that the clip binds only at times
    runs = [[random_like(tensors, s / (1 + rank)) for s in scales] for rank in range(ranks)]
    expected = in_float64(tensors, passes, *runs)
    unfused, fused = (
        on_ranks(ranks, _fed_state, form, runs, device)
        if ranks > 1
        else [_fed_state(form, runs, device)]
        for form in (program.baseline(), program)
    )
    for state in (*unfused, *fused):
        assert_near_float64(state, expected, tensors)
    torch.testing.assert_close(fused, unfused)  # the reports and the empty merge buffers too


@every_order
def test_a_whole_fp16_step_equals_its_baseline(forward, order):
    start = P.Amp("fp16"), P.Backward(), P.LossScale(init=256.0, growth_interval=1)
    program = forward.apply(*start, *map(GRADIENT_PASSES.get, order), LAMB, P.FuseOptimizer())
    fused, unfused = (sg.Executor(form, device="cpu") for form in (program, program.baseline()))
    fetch = ["loss", "first.weight@GRAD", "@grad_norm"]
    for batch in [mlp_batch() for _ in range(5)]:
        torch.testing.assert_close(fused.run(batch, fetch), unfused.run(batch, fetch))
    fused.flush(), unfused.flush()
    assert (fused.scope["@step"], fused.scope["@loss_scale"]) == (3, 2048)
    torch.testing.assert_close(state_of(fused), state_of(unfused))


def test_the_forward_reads_half_copies_instead_of_casting_weights(forward):
    program = forward.apply(P.Amp("bf16"), P.Backward(), LAMB, P.FuseOptimizer())
    assert "cast(first.weight," in str(program.baseline())
    assert "cast(first.weight," not in str(program)
    assert "first.weight@bf16, first.bias@bf16)" in str(program)


@pytest.mark.parametrize(("bucket_mb", "buckets"), [(1.0, 1), (2 / 64, 2), (1 / 64, 4)])
def test_buckets_fill_in_the_order_of_the_backward(bucket_mb, buckets):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))  # 1/64 MB each
    forward = sg.export(model, {"x": torch.ones(2, 64)}, fn=lambda model, x: model(x).sum())
    program = forward.apply(P.Backward(), LAMB, P.FuseOptimizer(bucket_mb=bucket_mb))
    counts = program.op_counts()
    assert (counts["pack"], counts["distributed_fused_lamb"]) == (buckets, 1)
    assert program._body.buffers["@flat0"].members[0] == "3.weight"


def test_with_nothing_to_fuse_it_says_so(forward):
    fused = forward.apply(P.Backward(), LAMB, P.FuseOptimizer())
    for program in (forward, forward.apply(P.Backward()), fused):
        again = program.apply(P.FuseOptimizer())
        assert "nothing to do" in again.history[-1]
        assert str(again) == str(program)
