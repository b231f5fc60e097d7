"""Whatever changes between two calls takes effect at the second."""

import collections
import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.loops import Net, Pair, adamw, assert_close, batch

SETTINGS = {"weight": 0.5}


def test_new_sizes_become_dynamic(caplog):
    def fn(model, x, y):
        return model(x.mean(1), y)

    pair = Pair(fn=fn)
    for rows, length in [(6, 5), (3, 5), (4, 7), (5, 2), (2, 9)]:
        pair.train(batch(rows) | {"x": torch.randn(rows, length, 4)})
    assert len(pair.executors) == 2
    assert caplog.messages == [
        "stepgraph builds the step again, after a change of a size of the batch."
    ]


def test_the_log_says_what_about_a_value_has_changed(caplog):
    pair = Pair(fn=lambda model, x, y, weight: model(x, y) * weight)
    pair.train(batch() | {"weight": 1.5}, batch() | {"weight": 1})
    for run in pair:
        run.model.first.bias.requires_grad_(False)
    pair.train(batch() | {"weight": 1})
    assert "a change of the type of weight, which" in caplog.messages[0]
    assert "a change of model.first.bias.requires_grad." in caplog.messages[1]


def test_a_size_that_the_model_fixes_gets_a_program_each():
    pair = Pair(fn=lambda model, x, y: model(sum(x.unbind(1)), y))
    for length in (2, 3, 2, 3):
        pair.train(batch() | {"x": torch.randn(6, length, 4)})
    assert len(pair.executors) == 2


def test_numbers_that_keep_changing_are_fed():
    def fn(model, x, y, step, names):
        ramp = min(1.0, step / 4) * math.cos(step / 10)
        penalty = model.logits(x).clamp(-1, model.temperature).square().mean()
        return model(x, y) + SETTINGS["weight"] * ramp * penalty

    pair = Pair(fn=fn)
    for step in range(9):
        SETTINGS["weight"] = 0.5 + step
        for run in pair:
            run.model.temperature = 0.9**step
        pair.train(batch() | {"step": step, "names": ["a"] * (step + 1)})
    assert len(pair.executors) == 2


def test_so_are_those_of_a_tuple():
    def fn(model, x, y):
        return model(x * model.weights[-1], y) * sum(model.weights)

    pair = Pair(fn=fn, check=False)
    for weights in [(1, 2.0), (1, 0.5), (3, 0.7), (1, 2, 0.3), (2, 2, 0.4)]:
        for run in pair:
            run.model.weights = weights
        pair.train()
    assert len(pair.step._traces) == 3


def test_a_dropout_rate_that_keeps_changing_is_fed():
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(1, 1))
    step = sg.TrainStep(
        model, adamw(model), lambda m, x: {"loss": m(x).sum(), "kept": (m[0](x) > 0).float().mean()}
    )
    executors = set()
    for rate in (0.1, 0.2, 0.3, 0.5, 0.8):
        model[0].p = rate
        assert step(torch.ones(4000, 1))["kept"] == pytest.approx(1 - rate, abs=0.03)
        executors.add(step.executor)
    assert len(executors) == 3


def test_a_number_that_an_op_needs_fixed_is_followed_with_a_warning():
    pair = Pair(fn=lambda m, x, y, beta: m(F.softplus(x, beta=beta), y), check=False)
    with pytest.warns(RuntimeWarning, match="changes of beta"):
        pair.train(*(batch() | {"beta": 1.0 + n} for n in range(6)))


def test_modes_and_flags_share_memory_and_come_back_to_their_programs():
    model = Net()
    model.first = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8))
    pair = Pair(model)
    addresses = set()
    for training in (True, False, True, False):
        for run in pair:
            run.model.train(training)
        pair.train()
        addresses.add(model.last.weight.data_ptr())
    assert (len(pair.executors), len(addresses)) == (2, 1)


def test_freezing_and_unfreezing():
    pair = Pair()
    for trained in (False, False, True, True, False, True):
        for run in pair:
            run.model.first.requires_grad_(trained)
        pair.train()


def test_replaced_modules_buffers_and_attributes():
    def fn(model, x, y):
        return model(x * model.scale + model.shift, y)

    model = Net()
    model.register_buffer("scale", torch.ones(4))
    model.shift = torch.zeros(4)
    pair, table = Pair(model, fn=fn), torch.randn(4, 4)
    original = table.clone()
    for row in table:
        pair.train()
        for run in pair:
            run.model.scale, run.model.shift = row.abs(), row
    assert len(pair.executors) == 2
    assert torch.equal(table, original)
    for run in pair:
        run.model.first = nn.Sequential(run.model.first, nn.ReLU())
    pair.train()


@pytest.mark.parametrize("registered", [False, True])
def test_a_carried_state_can_be_reset(registered):
    def fn(model, x, y):
        model.carried = (model.carried + x.mean(0)).detach()
        return model(x + model.carried, y)

    model, start = Net(), torch.ones(4)
    model.register_buffer("carried", start.clone()) if registered else setattr(
        model, "carried", start
    )
    pair = Pair(model, fn=fn, check=False)
    for _ in range(3):
        pair.train(batch(), batch())
        assert_close(*(run.model.carried for run in pair))
        for run in pair:
            run.model.carried = start
    assert (start.tolist(), len(pair.step._traces)) == ([1] * 4, 1)


def test_a_moving_teacher_outside_the_model():
    teacher = Net().requires_grad_(False)
    pair = Pair(fn=lambda m, x, y: F.mse_loss(m.logits(x), teacher.logits(x)))
    for step in range(4):
        pair.train()
        for slow, fast in zip(teacher.parameters(), pair.eager.model.parameters(), strict=True):
            if step % 2:
                slow.data.lerp_(fast.data, 0.5)
            else:
                slow.data = (slow.data + fast.data) / 2
    assert len(pair.executors) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_writes_through_data_reach_the_other_precision(dtype):
    model = Net().to(dtype)
    model.first.requires_grad_(False)
    step = sg.TrainStep(model, adamw(model), precision="bf16")
    given = batch()
    given["x"] = given["x"].to(dtype)
    for layer in (model.first, model.last):
        step(given)
        layer.weight.data.mul_(-20)
        expected = model(**given)
        assert_close(step(given)["loss"], expected, 5e-3)
    assert model.last.weight.dtype == dtype


def test_a_half_precision_model_keeps_updates_too_small_for_it():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    step = sg.TrainStep(model, torch.optim.SGD(model.parameters(), 1e-3), lambda m, x: m(x).sum())
    for _ in range(8):
        step(torch.ones(1, 1, dtype=torch.bfloat16))
        model.load_state_dict(model.state_dict())
    assert model.weight.item() == pytest.approx(0.992, abs=2e-3)


def test_two_steps_share_modules():
    def losses(generator, critic):
        return (
            lambda _, z: F.softplus(-critic(generator(z))).mean(),
            lambda _, z: F.softplus(critic(generator(z).detach())).mean() - critic(z).mean(),
        )

    critic = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))
    ours = [nn.Linear(4, 4, bias=False), critic]
    theirs = copy.deepcopy(ours)
    steps = [sg.TrainStep(m, adamw(m), fn) for m, fn in zip(ours, losses(*ours), strict=True)]
    optimizers, addresses = list(map(adamw, theirs)), set()
    for _ in range(3):
        for step, optimizer, fn in zip(steps, optimizers, losses(*theirs), strict=True):
            z = torch.randn(6, 4)
            optimizer.zero_grad()
            (loss := fn(None, z)).backward()
            optimizer.step()
            assert_close(step(z)["loss"], loss)
        addresses.add(tuple(p.data_ptr() for module in ours for p in module.parameters()))
    assert_close(*([m.state_dict() for m in side] for side in (ours, theirs)))
    assert len(addresses) == 1


def test_there_is_one_copy_of_the_weights_and_they_keep_their_strides():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3))
    model[0].requires_grad_(False)
    frozen, optimizer = model[0].weight.data_ptr(), adamw(model)
    step = sg.TrainStep(model, optimizer, lambda m, x: m(x).square().mean())
    step(torch.randn(2, 3, 6, 6))
    assert model[0].weight.data_ptr() == frozen
    assert all(p.is_contiguous() for p in model.parameters())
    assert not step.program._body.values.keys() & model.state_dict().keys()
    for name, tensor in [
        *model.named_parameters(),
        ("1.bias@v", optimizer.state[model[1].bias]["exp_avg_sq"]),
    ]:
        step.executor.scope[name] = torch.ones_like(tensor)
        assert (tensor == 1).all()


def test_its_program_can_be_compared():
    pair = Pair()
    pair.train()
    assert sg.compare(pair.step.program)


def test_a_window_survives_a_new_trace_and_can_be_flushed():
    pair, parts = Pair(merge_steps=3), [batch(2), batch(5)]
    pair.step(parts[0])
    pair.step(parts[1] | {"x": parts[1]["x"].numpy()[:, :]})
    pair.ours.model.temperature = 1.0 + 1e-9
    pair.step(parts[0])
    pair.step(parts[1])
    pair.step.flush()
    for window in ([*parts, parts[0]], parts[1:]):
        pair.eager.optimizer.zero_grad()
        pair.eager.model(**{k: torch.cat([b[k] for b in window]) for k in "xy"}).backward()
        pair.eager.optimizer.step()
    assert_close(*(run.model.state_dict() for run in pair))
    pair.step(parts[0])
    pair.ours.model.first.requires_grad_(False)
    with pytest.raises(sg.StepgraphError, match="part-way through"):
        pair.step(parts[0])


Point = collections.namedtuple("Point", "x")


@dataclasses.dataclass(frozen=True)
class Labels:
    y: torch.Tensor


def test_batches_are_nested_as_the_user_likes():
    pair, given = Pair(fn=lambda m, a, b, unused: m(a[0].x, b.y)), batch()
    pair.train(([Point(given["x"])], Labels(given["y"]), object()))
    with pytest.raises(sg.StepgraphError, match="of the batch, a Namespace"):
        pair.step(([Point(given["x"])], type("Namespace", (), {"y": given["y"]})(), None))


@dataclasses.dataclass(frozen=True)
class Negate(sg.Pass):
    defining = True
    phase = sg.Phase.GRADIENT

    def rewrite(self, draft):
        for name, gradient in draft.gradients.items():
            draft.gradients[name] = draft.emit(torch.neg, gradient)


def test_own_passes_are_placed_or_replace_built_in_ones():
    model = Net()
    own = [Negate(), P.Amp("bf16", level="O2")]
    step = sg.TrainStep(model, adamw(model), passes=own, precision="bf16", max_norm=1.0)
    given = batch()
    assert step(given)["loss"] < step(given)["loss"]
    names = [line.partition("(")[0] for line in step.program.history]
    assert names[names.index("AllReduce") :][:3] == ["AllReduce", "Negate", "ClipByGlobalNorm"]
    assert "O2" in step.program.history[0]
    with pytest.raises(sg.StepgraphError, match="max_norm"):
        sg.TrainStep(model, adamw(model), max_nrom=1.0)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"shard_parameters": True}, "shard_parameters=True"),
        ({"passes": [P.ShardParameters()]}, "ShardParameters"),
        ({"passes": [P.QuantizeFrozen()]}, "QuantizeFrozen"),
    ],
)
def test_other_ways_to_store_the_weights_are_refused_before_any_call(options, named):
    with pytest.raises(sg.StepgraphError, match=named):
        Pair(**options)


def train_on_ranks():
    rank = torch.distributed.get_rank()
    model, batches = Net(), [[batch(3), batch(5)] for _ in range(3)]
    expected = copy.deepcopy(model)
    nn.init.constant_(model.last.bias, 1.0) if rank else None
    optimizer, reference = adamw(model), adamw(expected)
    step = sg.TrainStep(model, optimizer, lambda m, x, y: m(x.mean(1), y))
    for index, parts in enumerate(batches):
        length = 2 + rank * index  # only one rank sees a new size
        step({"x": parts[rank]["x"][:, None].expand(-1, length, -1), "y": parts[rank]["y"]})
        reference.zero_grad()
        expected(**{key: torch.cat([part[key] for part in parts]) for key in "xy"}).backward()
        reference.step()
    assert_close(model.state_dict(), expected.state_dict())
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])


@pytest.mark.slow
def test_ranks_start_alike_and_trace_again_together(on_ranks):
    on_ranks(2, train_on_ranks)


def test_hooks_and_a_change_of_dtype():
    pair = Pair(optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1), check=False)
    pair.train(batch(), batch())
    hooks = [run.model.first.register_forward_hook(lambda *given: -given[2]) for run in pair]
    pair.train(batch(), batch())
    for hook in hooks:
        hook.remove()
    pair.train()
    for run in pair:
        run.model.double()
    pair.train(batch() | {"x": torch.randn(6, 4).double()})
    pair.ours.model.last.bias.register_hook(torch.neg)
    with pytest.raises(sg.StepgraphError, match="hook on its gradient"):
        pair.train(batch() | {"x": torch.randn(6, 4).double()})


def test_a_draw_that_python_reads_is_to_be_made_before_the_step():
    pair = Pair(fn=lambda model, x, y: model(x * float(torch.rand(())), y))
    with pytest.raises(sg.StepgraphError, match="draw it before the step"):
        pair.train()
