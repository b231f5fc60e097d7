"""However a mixture is spelled, it exports at sparse cost, fuses, and follows eager."""

import peft
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stepgraph as sg
from stepgraph import passes as P
from tests.mixtures.spellings import (
    LOOPS,
    STACKED,
    WIDTH,
    Gated,
    Mixture,
    Unit,
    by_one_hot,
    by_where,
    call,
    hard_batches,
    routed,
    spread,
    with_capacity,
)
from tests.support.experts import assert_follows_eager, fused

SPELLINGS = LOOPS | STACKED
IDLE = routed([3, 2, 0, 1], [2, 3, 1, 0], [3, 2, 1, 0])  # the example leaves two experts out


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_fuses(name):
    model = Mixture(SPELLINGS[name])
    program = sg.export(model, IDLE)
    assert fused(program).op_counts()["expert_mlp"] == (2 if name == "by_slots" else 1)
    for each in program, fused(program):
        assert_follows_eager(each, model, hard_batches(), call)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "lowered"])
def test_the_baseline_of_a_loop_costs_what_eager_does(backend):
    model, batch = Mixture(by_where, experts=8), spread(32, 8)
    program = sg.export(model, batch).apply(*P.training(P.Sgd(0.1), precision="fp32"))
    with FlopCounterMode(display=False) as eager:
        model(**batch).backward()
    for each in program, program.baseline():
        exe = sg.Executor(each, device="cpu", backend=backend)
        exe.run(batch)
        with FlopCounterMode(display=False) as ours:
            exe.run(batch)
        assert 0.9 < ours.get_total_flops() / eager.get_total_flops() < 1.1


@pytest.mark.slow
def test_a_fused_dropout_draws_what_its_baseline_does(device):
    def expert():
        return nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, WIDTH))

    forward = sg.export(Mixture(by_where, expert), IDLE)
    program = forward.apply(*P.training(P.Sgd(0.01), precision="fp32"))
    assert program.op_counts()["expert_mlp"] == 1
    report = sg.compare(program, [spread(), spread()], device=device)
    assert report.ok and "switched off" not in str(report), report
    exe, batch = sg.Executor(fused(forward), device=device, backend="reference"), spread()
    assert exe.run(batch)["loss"] != exe.run(batch)["loss"]


@pytest.mark.slow
def test_lora_on_the_linear_layers_of_a_loop():
    config = peft.LoraConfig(r=2, target_modules=["w1", "w2"], init_lora_weights=False)
    model = peft.get_peft_model(Mixture(by_where), config)
    program = fused(sg.export(model, IDLE))
    assert program.op_counts()["expert_mlp"] == 1 and "expert_linear" not in program.op_counts()
    assert_follows_eager(program, model, hard_batches(), call)


@pytest.mark.slow
def test_the_weights_of_a_loops_experts_are_read_where_they_lie():
    forward = sg.export(Mixture(by_where, lambda: Gated(8)), IDLE)
    program = forward.apply(*P.training(P.AdamW(1e-3), precision="bf16"))
    assert "2 joined weights" in " ".join(sg.lower(program, device="cpu").history)


def normed():
    return nn.Sequential(nn.Linear(WIDTH, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, WIDTH))


@pytest.mark.slow
def test_other_experts_keep_grouped_matmuls():
    model = Mixture(by_one_hot, normed)
    for parameter in model.experts.parameters():
        nn.init.normal_(parameter)
    program = fused(sg.export(model, IDLE))
    assert "expert_linear" in program.op_counts() and "expert_mlp" not in program.op_counts()
    assert "not fused by FuseMoe: tanh in experts.0.2" in program.explain()
    assert_follows_eager(program, model, hard_batches(), call, tol=1e-4)


@pytest.mark.slow
def test_a_dropped_choice_gives_no_nan_where_experts_divide():
    model = Mixture(with_capacity, Unit)
    program = fused(sg.export(model, IDLE))
    assert_follows_eager(program, model, hard_batches(), call, tol=1e-4)


@pytest.mark.slow
def test_unlike_experts_are_right_and_warn_of_their_cost():
    widths = iter([4, 4, 6, 4])
    model = Mixture(by_one_hot, lambda: Gated(next(widths)))
    with pytest.warns(UserWarning, match="loop over experts at .*spellings.py.*is unlike"):
        program = sg.export(model, IDLE)
    assert_follows_eager(program, model, hard_batches(), call)


@pytest.mark.slow
def test_a_loop_warns_of_its_cost_also_if_its_last_expert_has_no_layer():
    model = Mixture(by_one_hot)
    model.experts[-1] = torch.nn.Identity()
    with pytest.warns(UserWarning, match="loop over experts at"):
        sg.export(model, IDLE)


def stacking(m, x, scores, chosen):
    parts = x.new_zeros(m.count, *x.shape).unbind()
    places = (torch.where(chosen == number)[0] for number in range(m.count))
    turns = zip(parts, places, m.experts, strict=True)
    y = torch.stack([part.index_add(0, token, expert(x[token])) for part, token, expert in turns])
    return y.amax(0) * scores[:, :1]


@pytest.mark.slow
def test_answers_that_are_not_added_up_warn_of_their_cost():
    with pytest.warns(UserWarning, match="not added up one after another"):
        program = sg.export(model := Mixture(stacking), IDLE)
    assert_follows_eager(program, model, hard_batches(), call)


def collected_first(m, x, scores, chosen):
    places = [torch.where(chosen == number) for number in range(m.count)]
    answers = [expert(x[token]) for expert, (token, _) in zip(m.experts, places, strict=True)]
    y = torch.zeros_like(x)
    for (token, slot), rows in zip(places, answers, strict=True):
        y.index_add_(0, token, rows * scores[token, slot, None])
    return y


def with_statistics(m, x, scores, chosen):
    y, sizes = torch.zeros_like(x), 0
    for number, expert in enumerate(m.experts):
        token, slot = torch.where(chosen == number)
        y.index_add_(0, token, (rows := expert(x[token])) * scores[token, slot, None])
        sizes = sizes + rows.square().sum() / (token.shape[0] + 1)
    return y + sizes


def without_gradients(m, x, scores, chosen):
    y = x * scores[:, :1]
    for number, expert in enumerate(m.experts):
        token, _ = torch.where(chosen == number)
        with torch.no_grad():
            answers = expert(x[token])
        y.index_add_(0, token, answers)
    return y


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [collected_first, with_statistics, without_gradients])
def test_loops_that_do_more_than_add_their_answers(spelling):
    model = Mixture(spelling)
    model.experts.requires_grad_(spelling is not without_gradients)
    assert_follows_eager(fused(sg.export(model, IDLE)), model, hard_batches(), call)


def with_overlapping_slices(m, x, scores, chosen):
    y, order = x * scores[:, :1], chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=m.count).cumsum(0).tolist()
    for expert, end in zip(m.experts, ends, strict=True):
        token = order[:end] // m.k
        y = y.index_add(0, token, expert(x[token]))
    return y


def with_tokens_twice_in_a_run(m, x, scores, chosen):
    y, order = x * scores[:, :1], chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=m.count).cumsum(0).tolist()
    for expert, start, end in zip(m.experts, [0, *ends], ends, strict=False):
        token = order[start:end] // (2 * m.k)
        y[token] += expert(x[token]).detach()
    return y + sum(expert(x) for expert in m.experts)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In the loop over experts")
@pytest.mark.parametrize("spelling", [with_overlapping_slices, with_tokens_twice_in_a_run])
def test_slices_that_only_look_like_runs(spelling):
    model = Mixture(spelling)
    assert_follows_eager(fused(sg.export(model, IDLE)), model, hard_batches(), call, tol=1e-4)


def penalized(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        token, _ = torch.where(chosen == number)
        y = y + 1 if token.numel() == 0 else y.index_add(0, token, expert(x[token]))
    return y


def stopping(m, x, scores, chosen):
    y = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        token, _ = torch.where(chosen == number)
        if len(token) == 0:
            break
        y.index_add_(0, token, expert(x[token]))
    return y


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [penalized, stopping])
def test_an_idle_expert_that_matters_is_not_passed_over(spelling):
    model, busy = Mixture(spelling), routed([3, 2, 0, 1], [0, 1, 2, 3])
    model.gate.requires_grad_(False)
    program = sg.export(model, busy, dynamic={"x": [None], "logits": [None]})
    assert_follows_eager(program, model, [busy], call)
    with pytest.raises(sg.StepgraphError, match="number of rows that a mask selects"):
        sg.Executor(program, device="cpu").run(routed([3, 0, 2, 1], [3, 0, 1, 2]))


def shifted(m, x, scores, chosen):
    order = chosen.flatten().argsort()
    ends = nn.functional.one_hot(chosen.flatten(), m.count).sum(0).cumsum(0).int()
    rows = nn.functional.grouped_mm(x[order % x.shape[0]], m.up, offs=ends)
    return x.index_add(0, order // m.k, rows * scores.sum())


@pytest.mark.slow
def test_a_lookalike_stays_a_grouped_matmul():
    model = Mixture(STACKED["by_sorting"])
    model.spelling, model.down.requires_grad = shifted, False
    program = fused(sg.export(model, IDLE))
    assert program.op_counts()["grouped_matmul"] == 1
    assert "not fused by FuseMoe: index" in program.explain()
    assert_follows_eager(program, model, hard_batches(), call, tol=1e-4)
