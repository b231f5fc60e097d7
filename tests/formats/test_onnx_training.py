"""Whole training steps as ONNX files, run by stock ONNX Runtime against the reference back end."""

import time

import pytest
import torch
import torch.nn.functional as F

import stepgraph as sg
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch
from tests.support.onnx import run, train, written


def assert_same_training(program, batches, path, **tolerance):
    runs, state = train(written(program, path), batches)
    exe = sg.Executor(program, device="cpu", backend="reference")
    for batch, outputs in zip(batches, runs, strict=True):
        torch.testing.assert_close(
            outputs["loss"], exe.run(batch)["loss"], equal_nan=True, **tolerance
        )
    state.pop("@merged_runs", None)
    assert set(state) == set(exe.scope) - {"@lr"}
    torch.testing.assert_close(state, {n: exe.scope[n] for n in state}, equal_nan=True, **tolerance)
    return state


OPTIMIZERS = {
    "lamb": P.Lamb(1e-2, no_decay=["*.bias"], always_adapt=False),
    "adamw": P.AdamW(1e-2, groups=[{"params": ["last.*"], "lr_scale": 0.5}]),
    "sgd": P.Sgd(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
}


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
