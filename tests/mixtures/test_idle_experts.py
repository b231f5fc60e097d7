"""An optimizer leaves an expert alone, count and all, after runs in which the model skipped it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import optim

import stepgraph as sg
from stepgraph import passes as P
from tests.mixtures.spellings import LOOPS, Gated, Mixture, by_one_hot, call, routed
from tests.onnx.files import train, written
from tests.support.experts import language_loss, padded, published

# The logits of each token. In turn: two experts idle, none, two others, and one.
ROUTES = (
    [[3, 2, 0, 1], [2, 3, 1, 0]],
    [[3, 0, 2, 1], [0, 3, 1, 2]],
    [[0, 1, 2, 3], [0, 1, 3, 2]],
    [[0, 1, 2, 3], [0, 3, 2, 1]],
    [[3, 2, 0, 1], [2, 3, 1, 0]],
    [[3, 2, 0, 1], [3, 0, 2, 1]],
)
SETTINGS = {"eps": 1e-3, "weight_decay": 0.3}


class Corrected(sg.Optimizer):
    """Adam as a formula, which reads the count."""

    state = ("m", "v")

    def update(self, parameter, gradient, m, v, lr, step):
        m, v = m.lerp(gradient, 0.1), v.lerp(gradient.square(), 0.001)
        root = (v / (1 - 0.999 ** (step + 1))).sqrt() + 1e-3
        return parameter - lr * m / (1 - 0.9 ** (step + 1)) / root, m, v


def stock_lamb(parameters):
    from timm.optim import Lamb

    # It counts the updates of a group, and torch those of a parameter.
    groups = [{"params": [p], "step": torch.zeros(())} for p in parameters]
    return Lamb(groups, 0.05, max_grad_norm=None, **SETTINGS)


OPTIMIZERS = {
    "adamw": (P.AdamW(0.05, **SETTINGS), lambda p: optim.AdamW(p, 0.05, **SETTINGS)),
    "formula": (Corrected(0.05), lambda p: optim.Adam(p, 0.05, eps=1e-3)),
    "sgd": (
        P.Sgd(0.05, momentum=0.9, weight_decay=0.3),
        lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.3),
    ),
    "lamb": (P.Lamb(0.05, **SETTINGS), stock_lamb),
}


def follow(run, model, optimizer, merge=1, ranks=1, rank=0):
    torch.manual_seed(1)
    for number in range(len(ROUTES)):
        # Ranks route alike in the first runs, so that some experts are idle on all.
        turns = (number + r * (number > 2) for r in range(ranks))
        batches = [routed(*ROUTES[turn % len(ROUTES)]) for turn in turns]
        run(batches[rank])
        for batch in batches:
            (model(**batch) / merge / ranks).backward()
        if (number + 1) % merge == 0:
            for group in optimizer.param_groups:
                if "step" in group and group["params"][0].grad is None:
                    group["step"] -= 1  # timm counts even then
            optimizer.step()
            optimizer.zero_grad()


def beside_eager(spelling="by_one_hot", rule="adamw", merge=1, first=(), device="cpu", **options):
    torch.manual_seed(0)
    model, (ours, stock) = Mixture(LOOPS[spelling]), OPTIMIZERS[rule]
    passes = P.training(ours, precision="fp32", merge_steps=merge, **options)
    program = sg.export(model, routed(*ROUTES[0]), check=False).apply(*first, *passes)
    assert program._body.buffers and program.op_counts()["expert_mlp"]
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    for each in program, program.baseline():
        exe, twin = sg.Executor(each, device=device), copy.deepcopy(model)
        follow(exe.run, twin, stock(twin.parameters()), merge, ranks, rank)
        state = exe.state_dict()
        torch.testing.assert_close(state, twin.state_dict(), rtol=0, atol=1e-4, check_device=False)
    return program


@pytest.mark.quick(1)
@pytest.mark.parametrize("spelling", ["by_one_hot", *sorted(LOOPS.keys() - {"by_one_hot"})])
def test_the_weights_follow_eager_whether_or_not_the_loop_skips(spelling):
    beside_eager(spelling)


@pytest.mark.slow
@pytest.mark.parametrize("merge", [1, 2])
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_every_kind_of_update(rule, merge):
    program = beside_eager(rule=rule, merge=merge)
    updates = [n for op, n in program.op_counts().items() if "fused" in op or op == "flat_update"]
    assert sum(updates) <= 2


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["adamw", "lamb", "formula"])
def test_the_kernels_leave_an_idle_expert_alone(rule):
    beside_eager(rule=rule, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [P.AdamW, P.Lamb])
def test_small_state_rounds_by_each_experts_own_count(optimizer):
    torch.manual_seed(0)
    forward = sg.export(Mixture(by_one_hot, lambda: Gated(2048)), routed(*ROUTES[0]), check=False)
    rule = optimizer(0.01, state="bf16", **SETTINGS)
    program = forward.apply(*P.training(rule, precision="fp32"))
    pair = [sg.Executor(program, device=device, backend="reference") for device in ("cuda", "cpu")]
    for rows in ROUTES:
        batch = routed(*rows)
        pair[0].run(batch), pair[1].run(batch)
    for name in (f"experts.{number}.w2.weight@m" for number in range(4)):
        found, expected = (exe.scope[name].cpu() for exe in pair)
        assert (found == expected).float().mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"merge": 2},
        {"rule": "formula", "shard_parameters": True},
        {"first": [P.ExpertParallel(2)]},
        {"first": [P.ExpertParallel(2)], "rule": "formula", "merge": 2},
    ],
    ids=["merged", "sharded", "dealt-out", "dealt-out-formula"],
)
def test_an_expert_trains_if_any_rank_has_used_it(on_ranks, options):
    on_ranks(2, on_a_rank, options)


def on_a_rank(options):
    beside_eager(**options)


@pytest.mark.slow
def test_a_train_step_keeps_and_resumes_each_experts_count():
    twin = copy.deepcopy(model := Mixture(by_one_hot))
    ours, stock = (OPTIMIZERS["adamw"][1](each.parameters()) for each in (model, twin))
    for _ in range(2):
        follow(sg.TrainStep(model, ours, fn=call, precision="fp32"), twin, stock)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])


def only_some_tokens(m, x, scores, chosen):
    y, is_ours = x.clone(), scores[:, :1] > 0.9
    for number, expert in enumerate(m.experts):
        if (mask := (chosen == number) & is_ours).any():
            token, slot = torch.where(mask)
            y[token] += expert(x[token]) * scores[token, slot, None]
    return y


@pytest.mark.slow
def test_the_router_rests_only_if_every_expert_can():
    def resting(spelling):
        return sg.export(Mixture(spelling), routed([9, 0, 1, 2]))._body.flag_places()

    assert "gate.weight" not in resting(by_one_hot)
    assert "gate.weight" in resting(only_some_tokens)
    model = Mixture(only_some_tokens)
    passes = P.training(OPTIMIZERS["adamw"][0], precision="fp32")
    exe = sg.Executor(sg.export(model, routed([9, 0, 1, 2])).apply(*passes), device="cpu")
    follow(exe.run, model, OPTIMIZERS["adamw"][1](model.parameters()))
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


@pytest.mark.slow
def test_it_passes_the_comparison_and_survives_a_file(tmp_path):
    program = beside_eager(merge=2)
    program.save(tmp_path / "program.sgp")
    batches = [routed(*rows) for rows in ROUTES]
    report = sg.compare(sg.load(tmp_path / "program.sgp"), batches, device="cpu", backend="lowered")
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["adamw", "formula"])
def test_an_onnx_file_of_the_step_does_the_same(rule, tmp_path):
    forward = sg.export(Mixture(by_one_hot), routed(*ROUTES[0]), check=False)
    program = forward.apply(*P.training(OPTIMIZERS[rule][0], precision="fp32"))
    batches, exe = [routed(*rows) for rows in ROUTES], sg.Executor(program, device="cpu")
    _, state = train(written(program, tmp_path / "step.onnx"), batches)
    for batch in batches:
        exe.run(batch)
    torch.testing.assert_close(state, {name: exe.scope[name] for name in state})


@pytest.mark.slow
def test_the_truth_of_a_count_is_a_question_like_any_other():
    def fn(model, x):
        return model(x).sum() if x[x > 0].numel() else -model(x).sum()

    program = sg.export(torch.nn.Linear(2, 2), {"x": torch.ones(3, 2)}, fn=fn)
    with pytest.raises(sg.StepgraphError, match="number of rows that a mask selects"):
        sg.Executor(program, device="cpu").run({"x": -torch.ones(3, 2)})


@pytest.mark.slow
def test_switch_transformers_on_padded_batches():
    """An expert that gets only padding has a gradient of zeros, and so decays."""
    model = published("switch", num_experts=8, dropout_rate=0.0, router_jitter_noise=0.0)
    batches, (ours, stock) = [padded() for _ in range(4)], OPTIMIZERS["sgd"]
    forward = sg.export(model, batches[0], fn=language_loss)
    exe = sg.Executor(forward.apply(*P.training(ours, precision="fp32")), device="cpu")
    optimizer = stock(model.parameters())
    for batch in batches:
        exe.run(batch)
        language_loss(model, **batch).backward()
        optimizer.step(), optimizer.zero_grad()
    assert exe.scope["@steps"].min() < len(batches)
    torch.testing.assert_close(exe.state_dict(), model.state_dict(), rtol=0, atol=1e-4)
