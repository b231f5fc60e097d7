"""CUDA graphs hold addresses and write behind torch's back; the model must still be followed."""

import copy

import pytest
import torch
import torch.nn.functional as F

import stepgraph as sg
from tests.support.loops import Net, Pair, adamw, assert_close, batch
from tests.support.lowering import without_inductor

pytestmark = pytest.mark.gpu


@pytest.fixture
def uncompiled():
    """The graphs are still captured."""
    with without_inductor():
        yield


def on_gpu():
    return {name: x.cuda() for name, x in batch().items()}


def test_replays_follow_schedules_numbers_and_later_parameters():
    model = Net().cuda()
    model.first.requires_grad_(False)
    pair = Pair(model, lambda m: torch.optim.AdamW(m.parameters(), 0.05, fused=True), max_norm=0.3)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.05, 12) for run in pair]
    for step in range(10):
        for run in pair:
            run.model.temperature = 1 + step / 10
            run.model.first.requires_grad_(step > 4)
        pair.train(on_gpu())
        for schedule in schedules:
            schedule.step()
    assert pair.step.executor._backend.graphs._captured
    assert_close(*(run.optimizer.state_dict()["state"] for run in pair))
    given = on_gpu()
    torch.cuda.set_sync_debug_mode("error")
    try:
        pair.step(given)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replays_see_what_another_step_and_the_user_have_written(precision, uncompiled):
    student, teacher = Net().cuda(), Net().cuda()

    def distil(model, x, y):
        return F.mse_loss(model.logits(x), teacher.logits(x))

    steps = [
        (sg.TrainStep(student, adamw(student), distil, precision=precision), student, distil),
        (sg.TrainStep(teacher, adamw(teacher), precision=precision), teacher, Net.forward),
    ]
    for turn in (0, 0, 0, 1, 0, 1, 1, 1, 0, "write", 0, "write", 0, 1):
        if turn == "write":
            teacher.last.weight.data.neg_()
            continue
        (step, model, fn), given = steps[turn], batch()
        expected = fn(copy.deepcopy(model), **{name: x.cuda() for name, x in given.items()})
        assert_close(step(given)["loss"], expected, 2e-3 if precision == "bf16" else 2e-5)
    assert all(step.executor._backend.graphs._captured for step, *_ in steps)
