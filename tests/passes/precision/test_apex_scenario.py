"""Apex's test of FP16_Optimizer with FusedAdam, and the three cases that it skips.

A half-precision Linear(1024, 16), batch 64, the summed output as the loss, 7 steps, against
torch.optim.Adam on fp32 masters.
"""

import copy
import functools

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.updates import assert_kernels_ran

TWO_GROUPS = [{"params": ["weight"], "lr_scale": 1.0}, {"params": ["bias"], "lr_scale": 0.25}]
CASES = {
    "plain": {},
    "static-scale": {"scale": 128.0},
    "two-groups": {"groups": TWO_GROUPS},
    "clip": {"max_norm": 0.01},
    "no-gradient": {"unused": True, "weight_decay": 0.1},
    "weight-decay": {"weight_decay": 10.0},  # large enough to show beside gradients of 8
    "empty-group": {"groups": [{"params": [], "lr_scale": 5.0}, *TWO_GROUPS]},
}


def summed(model, x):
    return model(x).sum()


@functools.cache
def exported(unused):
    model = nn.Linear(1024, 16)
    if unused:
        model.unused = nn.Parameter(torch.randn(5))
    return model.half(), sg.export(model, {"x": torch.randn(64, 1024).half()}, fn=summed)


def check(device, backend, scale=1.0, groups=(), max_norm=None, weight_decay=0.0, unused=False):
    model, forward = exported(unused)
    program = forward.apply(
        P.Backward(),
        *([P.LossScale(init=scale, dynamic=False)] if scale != 1 else []),
        *([P.ClipByGlobalNorm(max_norm)] if max_norm else []),
        P.Adam(1e-3, weight_decay=weight_decay, groups=groups),
        P.FuseOptimizer(),
    )
    assert program.op_counts()["distributed_fused_adam"] == 1
    exe = sg.Executor(program, device=device, backend=backend)

    model = copy.deepcopy(model).to(device)
    halves = dict(model.named_parameters())
    masters = {name: half.detach().float() for name, half in halves.items()}
    initial = copy.deepcopy(masters)
    torch_groups = [
        {"params": [masters[name] for name in group["params"]], "lr": 1e-3 * group["lr_scale"]}
        for group in groups
    ]
    optimizer = torch.optim.Adam(torch_groups or masters.values(), 1e-3, weight_decay=weight_decay)
    for _ in range(7):
        x = torch.randn(64, 1024).half().to(device)
        assert not exe.run({"x": x}, ["@skipped"])["@skipped"]
        model.zero_grad()
        (summed(model, x) * scale).backward()
        for name, half in halves.items():
            masters[name].grad = None if half.grad is None else half.grad.float() / scale
        if max_norm:
            nn.utils.clip_grad_norm_(masters.values(), max_norm)
        optimizer.step()
        model.load_state_dict(masters)

        torch.testing.assert_close(exe.state_dict(), model.state_dict(), rtol=0, atol=1e-3)
        # A step is 1e-3 itself, so that tolerance would pass an optimizer that did nothing.
        for name, master in masters.items():
            assert (exe.scope[name] - master).norm() <= 1e-4 * (master - initial[name]).norm(), name
            if master.grad is not None:  # a wrong scale or clip cancels in the update, not in m
                moment = optimizer.state[master]["exp_avg"]
                assert (exe.scope[f"{name}@m"] - moment).norm() <= 1e-3 * moment.norm(), name
    assert_kernels_ran(exe)


@pytest.mark.parametrize("case", CASES)
def test_fused_adam_equals_torchs_on_fp32_masters(case, device):
    check(device, "reference", **CASES[case])


@pytest.mark.gpu
def test_compiled_with_every_option_at_once():
    check("cuda", "compiled", scale=128.0, groups=TWO_GROUPS, max_norm=0.01, weight_decay=1e-3)
