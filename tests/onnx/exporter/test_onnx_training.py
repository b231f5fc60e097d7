"""Whole training steps as ONNX files, run by stock ONNX Runtime against the reference back end."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import run, train, written
from tests.support.models import Mlp, mlp_batch


def assert_same_training(program, batches, path, **tolerance):
    runs, state = train(written(program, path), batches)
    exe = sg.Executor(program, device="cpu", backend="reference")
    before = dict(exe.scope)
    for batch, outputs in zip(batches, runs, strict=True):
        torch.testing.assert_close(
            outputs["loss"], exe.run(batch)["loss"], equal_nan=True, **tolerance
        )
    state.pop("@merged_runs", None)
    for name in set(exe.scope) - set(state):  # the file leaves out only what never changes
        assert torch.equal(exe.scope[name], before[name]), name
    torch.testing.assert_close(state, {n: exe.scope[n] for n in state}, equal_nan=True, **tolerance)
    return state


OPTIMIZERS = {
    "lamb": P.Lamb(1e-2, no_decay=["*.bias"], always_adapt=False),
    "adamw": P.AdamW(1e-2, groups=[{"params": ["last.*"], "lr_scale": 0.5}]),
    "sgd": P.Sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
}


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_merge_clip_loss_scale_and_skip(tmp_path, optimizer, fused):
    program = sg.export(Mlp(), mlp_batch()).apply(
        P.Backward(),
        P.LossScale(growth_interval=2),
        P.GradientMerge(3),
        P.AllReduce(),
        P.ClipByGlobalNorm(0.5),
        OPTIMIZERS[optimizer],
        *([P.FuseOptimizer()] if fused else []),
    )
    batches = [mlp_batch(rows) for rows in (6, 1, 3, 2, 6, 9, 4, 4, 1, 5, 5, 5, 7)]
    batches[4]["x"][0, 0] = torch.nan
    state = assert_same_training(program, batches, tmp_path / "step.onnx")
    assert state["@step"] == 3
    assert state["last.weight@merged"].any()


def test_fp16_with_recomputation(tmp_path):
    forward = sg.export(Mlp(), mlp_batch())
    early = (P.Amp("fp16", level="O2"), P.Backward(), P.Recompute(modules=["first", "norm"]))
    program = forward.apply(*early, P.LossScale(init=256.0), P.Sgd(0.1), P.FuseOptimizer())
    batches = [mlp_batch(rows) for rows in (6, 1, 3)]
    state = assert_same_training(program, batches, tmp_path / "step.onnx", rtol=5e-3, atol=5e-4)
    assert (state["@step"], state["first.weight"].dtype) == (3, torch.float32)


def test_fused_dropout_draws_a_new_mask_each_run(tmp_path):
    def step(model, x):
        y = F.layer_norm(x + F.dropout(x @ model.weight.T + model.bias, 0.25), [64])
        return (y * torch.arange(64.0)).sum()

    batch = {"x": torch.randn(1, 64)}
    program = sg.export(nn.Linear(64, 64), batch, fn=step).apply(P.FuseNorm(), P.Backward())
    assert program.op_counts()["dropout_mask"] == 1
    opened = written(program, tmp_path / "step.onnx")
    dropped = torch.stack([run(opened, batch)["bias@GRAD"] == 0 for _ in range(50)])
    assert dropped.float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert len(dropped.unique(dim=0)) == 50
