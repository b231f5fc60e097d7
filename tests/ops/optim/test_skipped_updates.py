"""An overflow changes the loss scaler's state, and nothing else that a later update reads."""

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import error_of
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import (
    as_feed,
    assert_kernels_ran,
    assert_near_float64,
    assert_same_bits,
    fed_program,
    in_float64,
    random_like,
    run_updates,
    state_of,
)

both_forms = pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
CLIP, LAMB = P.ClipByGlobalNorm(1.0), P.Lamb(0.05, weight_decay=0.1)


def make_tensors():
    return {"a": torch.randn(300), "b": torch.randn(5, 7).half(), "c": torch.randn(200)}


def read_by_updates(exe):
    """The parameters, their half copies and moments, the step count and the learning rate."""
    state = {n: v for n, v in state_of(exe).items() if n[0] != "@" or n in ("@step", "@lr")}
    return state | {"b@f16": exe._storage.tensors["b@f16"].cpu().clone()}


@both_forms
@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30], ids=["inf", "nan", "square-is-inf"])
@pytest.mark.parametrize("clip", [[], [CLIP]], ids=["no-clip", "clip"])
def test_an_overflow_at_step_3_of_6(clip, bad, fuse, device):
    tensors, passes = make_tensors(), [P.LossScale(init=1024.0), *clip, LAMB]
    runs = [random_like(tensors) for _ in range(6)]
    runs[2]["c"][-1] = bad
    exe = run_updates(fed_program(tensors, *passes, *fuse), runs[:2], device)
    before = read_by_updates(exe)

    assert exe.run(as_feed(runs[2]), ["@skipped"])["@skipped"]
    assert_same_bits(read_by_updates(exe), before)
    assert exe.scope["@loss_scale"] == 512

    assert not any(exe.run(as_feed(run), ["@skipped"])["@skipped"] for run in runs[3:])
    assert_near_float64(exe.scope, in_float64(tensors, passes, runs[:2] + runs[3:]), tensors)


@both_forms
@pytest.mark.parametrize("clip_first", [False, True], ids=["merge-clip", "clip-merge"])
def test_an_overflow_drops_its_whole_merge_window(clip_first, fuse, device):
    tensors, merge = make_tensors(), P.GradientMerge(2)
    passes = [P.LossScale(init=8.0), *([CLIP, merge] if clip_first else [merge, CLIP]), LAMB]
    runs = [random_like(tensors) for _ in range(6)]
    runs[2]["b"][0, 0] = torch.inf
    exe = run_updates(fed_program(tensors, *passes, *fuse), runs[:3], device)
    assert exe.scope["@loss_scale"] == 8  # it changes only when a window ends
    for run in runs[3:]:
        exe.run(as_feed(run))
    assert exe.scope["@loss_scale"] == 4
    assert_near_float64(exe.scope, in_float64(tensors, passes, runs[:2] + runs[4:]), tensors)


def _overflow_in_the_last_shard(tensors, passes, runs_by_rank, device):
    exe = sg.Executor(fed_program(tensors, *passes), device=device, backend="reference")
    runs = runs_by_rank[exe.data_rank]
    skips = [exe.run(as_feed(run), ["@skipped"])["@skipped"].item() for run in runs]
    assert_kernels_ran(exe)
    return skips, state_of(exe)


@both_forms
@pytest.mark.parametrize("clip_first", [False, True], ids=["reduce-clip", "clip-reduce"])
def test_two_ranks_skip_together_when_only_one_shard_overflows(clip_first, fuse, device, on_ranks):
    tensors, reduce = make_tensors(), P.AllReduce()
    passes = [P.LossScale(init=8.0), *([CLIP, reduce] if clip_first else [reduce, CLIP]), LAMB]
    runs = [[random_like(tensors) for _ in range(3)] for _ in range(2)]
    runs[1][1]["c"][-1] = torch.inf
    results = on_ranks(2, _overflow_in_the_last_shard, tensors, passes + fuse, runs, device)
    expected = in_float64(tensors, passes, runs[0][::2], runs[1][::2])
    for skips, state in results:
        assert skips == [False, True, False]
        assert state["@loss_scale"] == 4
        assert_near_float64(state, expected, tensors)
    assert_same_bits(*({name: state[name] for name in expected} for _, state in results))


@pytest.mark.quick(1)
@both_forms
def test_training_goes_on_after_100_batches_of_nan(fuse, device):
    model, good = Mlp(), mlp_batch()
    program = sg.export(model, good).apply(P.Amp("fp16"), P.Backward(), P.LossScale(), LAMB, *fuse)
    exe = sg.Executor(program, device=device, backend="reference")
    bad = good | {"x": torch.full_like(good["x"], torch.nan)}
    errors = [error_of(exe.run, bad) for _ in range(100)] + [error_of(exe.state_dict)]
    assert sum("updates were skipped" in error for error in errors) == (100 - 16) // 25
    assert exe.scope["@loss_scale"] == 1
    assert exe.scope["@step"] == 0
    assert_same_bits({n: v.cpu() for n, v in exe.state_dict().items()}, model.state_dict())

    losses = [exe.run(good)["loss"].item() for _ in range(20)]
    assert exe.scope["@step"] == 20
    assert losses[-1] < 0.8 * losses[0]
