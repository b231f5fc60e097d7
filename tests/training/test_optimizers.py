"""A TrainStep does what the user's own optimizer and scheduler would."""

import copy
import io

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import stepgraph as sg
from tests.support.loops import Net, Pair, adamw, assert_close, batch


def groups(model, **second):
    return [{"params": model.first.parameters()}, {"params": model.last.parameters(), **second}]


OPTIMIZERS = {
    "adam": lambda m: optim.Adam(groups(m, lr=0.01, betas=(0.5, 0.9)), 0.05, weight_decay=0.1),
    "adamw": lambda m: optim.AdamW(groups(m, weight_decay=0.5, eps=1e-3), torch.tensor(0.05)),
    "sgd": lambda m: optim.SGD(groups(m, momentum=0.9, nesterov=True), 0.1, weight_decay=0.1),
    "part of the model": lambda m: optim.AdamW(m.last.parameters(), 0.05),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_matches_eager_with_the_optimizers_state(name):
    pair = Pair(optimizer=OPTIMIZERS[name], max_norm=0.3)
    pair.train(batch(), batch(), batch())
    assert_close(*(run.optimizer.state_dict()["state"] for run in pair))


@pytest.mark.quick(1)
@pytest.mark.parametrize("options", [{"ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5)}, {}])
def test_muon(options):
    pair = Pair(optimizer=lambda m: optim.Muon([m.first.weight, m.last.weight], 1e-3, **options))
    pair.train()
    assert_close(*(run.optimizer.state_dict()["state"] for run in pair))


def test_several_optimizers_keep_their_own_schedules_and_state():
    def started(model):
        rest = [model.first.bias, *model.last.parameters()]
        both = [optim.Muon([model.first.weight], 0.002), optim.AdamW(rest, 0.05, eps=1e-3)]
        return both, [
            lr_scheduler.ExponentialLR(*each) for each in zip(both, (1.5, 0.2), strict=True)
        ]

    eager = copy.deepcopy(model := Net())
    (ours, our_schedules), (theirs, their_schedules) = started(model), started(eager)
    step = sg.TrainStep(model, ours)
    for given in batch(), batch(), batch():
        step(given)
        eager.zero_grad()
        eager(**given).backward()
        for each in (*theirs, *their_schedules, *our_schedules):
            each.step()
    assert_close(model.state_dict(), eager.state_dict(), 3e-4)
    assert_close(*([o.state_dict()["state"] for o in side] for side in (ours, theirs)), 3e-4)
    with pytest.raises(sg.StepgraphError, match="Two optimizers have the same parameter"):
        sg.TrainStep(model, [ours[0], adamw(model)])


@pytest.mark.filterwarnings("error")
def test_schedulers_change_rates_and_betas_without_a_new_program():
    pair = Pair(optimizer=lambda m: optim.AdamW(groups(m, lr=0.01), 0.05))
    for make in (
        lambda o: lr_scheduler.LambdaLR(o, [lambda n: n / 3, lambda n: n * n / 9]),
        lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.02], total_steps=6),
    ):
        schedulers = [make(run.optimizer) for run in pair]
        for _ in range(4):
            pair.train()
            for scheduler in schedulers:
                scheduler.step()
    assert len(pair.executors) == 1


def test_state_goes_to_and_from_a_stock_run():
    pair = Pair()
    pair.train(batch(), batch())
    files = [io.BytesIO(), io.BytesIO()]
    for run, file in zip(pair, files, strict=True):
        torch.save([run.model.state_dict(), run.optimizer.state_dict()], file)
        file.seek(0)
    pair.train()
    for run, file in zip(pair, reversed(files), strict=True):
        weights, state = torch.load(file)
        run.model.load_state_dict(weights)
        run.optimizer.load_state_dict(state)
    pair.train(batch(), batch())
    assert pair.ours.optimizer.state[pair.ours.model.last.bias]["step"] == 4
    assert len(pair.executors) == 1


def test_eager_steps_may_come_between_and_state_may_be_cleared():
    pair = Pair()
    for change in ("step", "step", "clear"):
        given = batch()
        for run in pair:
            run.optimizer.zero_grad()
            run.model(**given).backward()
            run.optimizer.step() if change == "step" else run.optimizer.state.clear()
        pair.train()


def test_a_group_that_is_added_later_counts_its_own_updates():
    pair = Pair(optimizer=OPTIMIZERS["part of the model"], max_norm=0.3)
    pair.train(batch(), batch())
    for run in pair:
        run.optimizer.add_param_group({"params": run.model.first.parameters(), "lr": 0.02})
    pair.train(batch(), batch())
    assert_close(*(run.optimizer.state_dict()["state"] for run in pair))


def test_a_skipped_update_is_not_counted_and_post_hooks_run():
    model, calls = Net(), []
    optimizer = adamw(model)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    step = sg.TrainStep(model, optimizer)
    step(batch())
    before = copy.deepcopy(optimizer.state_dict()["state"])
    assert step(batch() | {"x": torch.full((6, 4), torch.nan)}, ["@skipped"])["@skipped"]
    assert_close(optimizer.state_dict()["state"], before, 0)
    assert len(calls) == 2


class Noisy(optim.SGD):
    def step(self):
        super().step()


def hooked(parameters):
    optimizer = optim.SGD(parameters)
    optimizer.register_step_pre_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (optim.RMSprop, "RMSprop"),
        (Noisy, "Noisy"),
        (hooked, "pre-hook"),
        (lambda p: optim.Adam(p, amsgrad=True), "amsgrad"),
        (lambda p: optim.AdamW(p, maximize=True), "maximize"),
        (lambda p: optim.SGD(p, momentum=0.9, dampening=0.1), "dampening"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(make, named):
    model = Net()
    with pytest.raises(sg.StepgraphError, match=named):
        sg.TrainStep(model, make(model.parameters()))


def test_the_optimizer_of_another_model_is_refused():
    with pytest.raises(sg.StepgraphError, match="none of the optimizer's parameters"):
        sg.TrainStep(Net(), adamw(Net()))(batch())
