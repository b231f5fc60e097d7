"""The sample passes against plain PyTorch, beside skips, merges, fusion and checkpoints."""

import copy
import functools
import math

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import stepgraph as sg
from samples.lion import Lion
from samples.weight_average import WeightAverage, averaged_state_dict
from stepgraph import passes as P
from tests.support.models import Mlp, mlp_batch

LION = Lion(1e-2, weight_decay=0.1)
OPTIMIZERS = {"lion": (LION,), "average": (P.AdamW(1e-2), WeightAverage(0.75))}


@functools.cache
def exported():
    model = Mlp()
    return model, sg.export(model, mlp_batch())


def training(name, *, merge=2, fused=True, precision=()):
    passes = (*precision, P.Backward(), P.GradientMerge(merge), P.AllReduce(), *OPTIMIZERS[name])
    return exported()[1].apply(*passes, *[P.FuseOptimizer()] * fused)


def windows(merge, count=4):
    """The batches of each update. The second has a NaN, and so is skipped."""
    found = [[mlp_batch() for _ in range(merge)] for _ in range(count)]
    found[1][0]["x"][0, 0] = math.nan
    return found


def train(exe, batches):
    for window in batches:
        for batch in window:
            exe.run(batch)


def eager_updates(model, batches):
    """Leaves each window's gradients in the model, and yields unless they are to be skipped."""
    for window in batches:
        model.zero_grad()
        for batch in window:
            (model(**batch) / len(window)).backward()
        if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
            yield


@pytest.mark.parametrize(("merge", "fused"), [(1, False), (2, True)])
def test_lion_follows_the_paper(merge, fused):
    model, batches = copy.deepcopy(exported()[0]), windows(merge)
    exe = sg.Executor(training("lion", merge=merge, fused=fused), device="cpu")
    train(exe, batches)

    momenta = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    for _ in eager_updates(model, batches):
        for name, p in model.named_parameters():
            p.data.mul_(1 - 1e-2 * 0.1).sub_(1e-2 * torch.sign(0.9 * momenta[name] + 0.1 * p.grad))
            momenta[name] = 0.99 * momenta[name] + 0.01 * p.grad
    torch.testing.assert_close(exe.state_dict(), model.state_dict())
    torch.testing.assert_close({name: exe.scope[f"{name}@m"] for name in momenta}, momenta)
    assert exe.scope["@step"] == 3


@pytest.mark.parametrize(("merge", "fused"), [(1, False), (2, True)])
def test_the_average_follows_torch(merge, fused):
    model, batches = copy.deepcopy(exported()[0]), windows(merge)
    program = training("average", merge=merge, fused=fused)
    assert program.op_counts()["distributed_fused_adam"] == fused
    exe = sg.Executor(program, device="cpu")
    train(exe, batches)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    average.update_parameters(model)  # the first call copies
    for _ in eager_updates(model, batches):
        optimizer.step()
        average.update_parameters(model)
    torch.testing.assert_close(averaged_state_dict(exe), average.module.state_dict())
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_resumes_exactly(name, tmp_path):
    program, batches = training(name, precision=[P.Amp("bf16", level="O2")]), windows(2)
    whole, resumed = (sg.Executor(program, device="cpu") for _ in range(2))
    train(whole, batches[:3])
    whole.save(tmp_path / "checkpoint")
    resumed.load(tmp_path / "checkpoint")
    for exe in (whole, resumed):
        train(exe, batches[3:])
    torch.testing.assert_close(dict(resumed.scope), dict(whole.scope), rtol=0, atol=0)


def verdict(name):
    report = sg.compare(training(name, precision=[P.Amp("bf16")]), device="cpu")
    return report.ok, str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_passes_the_comparison_on_two_ranks(on_ranks, name):
    for ok, text in on_ranks(2, verdict, name):
        assert ok, text
