"""With `weight="auto"`, runs and ranks equal one large batch, however the mean is spelled."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

CLASSES = torch.tensor([0.0, 1.0, 5.0, 0.5])


def rows(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


def chunked(out, y, z, w):
    """Two means, made sums again and divided by the total."""
    a, b = (y != -100).sum(), (z != -100).sum()
    return (F.cross_entropy(out, y) * a + F.cross_entropy(-out, z) * b) / (a + b)


class Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, extra):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


ONE_COUNT = {
    "ignore_index": lambda out, y, z, w: F.cross_entropy(out, y),
    "smoothed": lambda out, y, z, w: F.cross_entropy(out, y, label_smoothing=0.1) / 4,
    "class weights": lambda out, y, z, w: F.cross_entropy(out, y, CLASSES),
    "nll": lambda out, y, z, w: F.nll_loss(out.log_softmax(1), y),
    "soft targets": lambda out, y, z, w: F.cross_entropy(out, w[:, None].expand(-1, 4)),
    "sum over count": lambda out, y, z, w: rows(out, y).sum() / (y >= 0).sum(),
    "clamped": lambda out, y, z, w: rows(out, y).sum() / (y >= 0).float().sum().clamp(min=1),
    "epsilon": lambda out, y, z, w: (out[:, 0] * w).sum() / (w.sum() * 3 + 1e-8),
    "reciprocal": lambda out, y, z, w: rows(out, y).sum() * (1 / (y >= 0).sum()),
    "mean over mean": lambda out, y, z, w: (out[:, 0].exp() * w).mean() / w.mean(),
    "normalized weights": lambda out, y, z, w: (out[:, 0].exp() * (w / w.sum())).sum(),
    "mean": lambda out, y, z, w: out.square().mean(),
    "nanmean": lambda out, y, z, w: out[:, 0].masked_fill(y < 0, torch.nan).nanmean(),
    "nansum": lambda out, y, z, w: out[:, 0].masked_fill(y < 0, torch.nan).nansum() / w.sum(),
    "rows first": lambda out, y, z, w: out.square().mean(0).sum(),
    "size": lambda out, y, z, w: out.square().sum() / out.shape[0],
    "batchmean": lambda out, y, z, w: F.kl_div(out, out.detach().exp(), reduction="batchmean"),
    "two dynamic means": lambda out, y, z, w: F.mse_loss(out[:, 0], w) - 0.1 * out.tanh().mean(),
    "same labels": lambda out, y, z, w: torch.stack(
        [F.cross_entropy(out, y), rows(-out, y).sum() / y.view(-1).ne(-100).float().sum()]
    ).mean(),
}
SEVERAL_COUNTS = {
    "two labels": lambda out, y, z, w: F.cross_entropy(out, y) + 0.3 * F.cross_entropy(-out, z),
    "three": lambda out, y, z, w: (
        (F.cross_entropy(out, y) + out.square().mean()) / 2 + (out[:, 1] * w).sum() / w.sum()
    ),
}
LOSSES = ONE_COUNT | SEVERAL_COUNTS | {"chunked": chunked}


@functools.cache
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))


def step(name):
    def fn(model, x, **labels):
        return LOSSES[name](model(x), **labels) + 0.01 * model[0].weight.square().sum()

    return fn


def batch(size, counted):
    generator = torch.Generator().manual_seed(size + counted)
    y, z = torch.randint(4, (2, size), generator=generator)
    w = torch.rand(size, generator=generator)
    y[counted:], z[: counted // 2], w[counted:] = -100, -100, 0
    y[:2] *= counted != 2  # all of weight 0 among the classes
    return {"x": torch.randn(size, 5, generator=generator), "y": y, "z": z, "w": w}


def exported(fn, of=None):
    dynamic = {name: ["rows"] for name in "xyzw"}
    return sg.export(of or model(), batch(9, 6), fn=fn, dynamic=dynamic)


def trained(name, by_rank):
    passes = P.training(P.Sgd(1.0), precision="fp32", merge_steps=len(by_rank[0]))
    exe = sg.Executor(exported(step(name)).apply(*passes), device="cpu")
    for feed in by_rank[exe.data_rank]:
        exe.run(feed)
    return exe.state_dict()


def one_batch(name, batches):
    eager = copy.deepcopy(model())
    step(name)(eager, **{n: torch.cat([b[n] for b in batches]) for n in batches[0]}).backward()
    torch.optim.SGD(eager.parameters(), 1.0).step()
    return eager.state_dict()


@pytest.mark.quick(3)
@pytest.mark.parametrize("name", LOSSES)
def test_a_merge(name):
    batches = [batch(7, 2), batch(30, 21), batch(4, 3 if name == "chunked" else 0)]
    torch.testing.assert_close(trained(name, [batches]), one_batch(name, batches))


@pytest.mark.slow
@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("name", ["ignore_index", "three"])
def test_ranks(name, runs, on_ranks):
    by_rank = [[batch(5, 0), batch(9, 3)][:runs], [batch(20, 17), batch(3, 1)][:runs]]
    for found in on_ranks(2, trained, name, by_rank):
        torch.testing.assert_close(found, one_batch(name, [*by_rank[0], *by_rank[1]]))


def with_experts(by_rank, dealt):
    torch.manual_seed(0)
    experts = sg.nn.MoE(5, [nn.Linear(5, 5) for _ in "ab"], k=1, capacity_factor=2.0)
    layers = nn.ModuleList([experts, nn.Linear(5, 4)])
    forward = sg.export(
        layers, batch(9, 6), fn=lambda m, x, y, z, w: F.cross_entropy(m[1](m[0](x)[0]), y)
    )
    passes = P.training(P.Sgd(1.0), precision="fp32", merge_steps=len(by_rank[0]))
    exe = sg.Executor(forward.apply(*[P.ExpertParallel(2)] * dealt, *passes), device="cpu")
    for feed in by_rank[exe.data_rank]:
        exe.run(feed)
    return exe.state_dict()


@pytest.mark.slow
def test_experts_on_other_ranks(on_ranks):
    by_rank = [[batch(9, 0), batch(9, 3)], [batch(9, 8), batch(9, 1)]]
    expected = with_experts([[*by_rank[0], *by_rank[1]]], False)
    torch.testing.assert_close(on_ranks(2, with_experts, by_rank, True), [expected] * 2)


@pytest.mark.quick(2)
@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("name", ["ignore_index", "sum over count"])
def test_a_window_that_counts_nothing_has_only_the_other_terms(name, runs):
    batches = [batch(5, 0), batch(8, 0)][:runs]
    torch.testing.assert_close(trained(name, [batches]), one_batch("ignore_index", batches))


@pytest.mark.parametrize("name", ["same labels", "two dynamic means", "two labels"])
def test_only_a_merge_of_different_counts_repeats_the_model(name):
    forward = exported(step(name))
    for merged in (False, True):
        program = forward.apply(P.Backward(weight="auto", merged=merged))
        assert program.op_counts()["tanh"] - forward.op_counts()["tanh"] == (
            merged and name in SEVERAL_COUNTS
        )


@pytest.mark.quick(1)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["ignore_index", "mean", "two labels"])
def test_one_rank_without_a_merge_runs_nothing_more(name, precision):
    forward = exported(step(name))
    auto, plain = (
        sg.lower(forward.apply(*P.training(P.Sgd(1.0), precision=precision, weight=weight)))
        for weight in ("auto", None)
    )
    assert auto.op_counts() == plain.op_counts()


def test_a_mean_over_a_fixed_size_needs_no_weight():
    def fn(model, x, **labels):
        return step("two dynamic means")(model, x.reshape(9, 5), **labels)

    forward = sg.export(model(), batch(9, 6), fn=fn)
    assert str(forward.apply(P.Backward(weight="auto"))) == str(forward.apply(P.Backward()))


def test_a_reward_is_a_coefficient_and_a_root_is_named():
    def fn(model, x, y, z, w):
        return -model(x).log_softmax(1).sum() * (w - 0.5).sum() + model(x).square().mean().sqrt()

    program = exported(fn).apply(P.Backward(weight="auto", merged=True))
    assert "weighted" not in program.history[-1] and "sqrt" in program.history[-1]


def test_a_balance_loss_is_not_worth_a_second_backward():
    def fn(model, x, y, z, w):
        shares = (out := model(x)).softmax(1)
        loads = torch.zeros(4).scatter_add(0, shares.argmax(1), w) / w.sum()
        return F.cross_entropy(out, y) + (loads * ((shares * w[:, None]).sum(0) / w.sum())).sum()

    program = exported(fn).apply(P.Backward(weight="auto", merged=True))
    assert program.op_counts()["tanh"] == 1 and "depends on a whole batch" in program.history[-1]


def test_a_gradient_that_a_function_adds_counts_once():
    def fn(model, x, y, z, w):
        out = Attach.apply(model(x), model[2].bias.square().sum())
        return LOSSES["two labels"](out, y, z, w)

    eager, feed = copy.deepcopy(model()), batch(9, 6)
    fn(eager, **feed).backward()
    exe = sg.Executor(exported(fn).apply(P.Backward(weight="auto", merged=True)), device="cpu")
    torch.testing.assert_close(exe.run(feed, ["2.bias@GRAD"])["2.bias@GRAD"], eager[2].bias.grad)


@pytest.mark.slow
def test_several_backwards_with_the_other_passes():
    dropping = nn.Sequential(model()[0], nn.Dropout(0.3), nn.LayerNorm(8), model()[2])
    options = {"precision": "fp16", "merge_steps": 2, "max_norm": 1.0, "recompute": ["2"]}
    program = exported(step("two labels"), dropping).apply(*P.training(P.AdamW(0.1), **options))
    sg.testing.assert_matches_baseline(program, device="cpu")


@pytest.mark.parametrize(
    ("merged", "between", "fix"),
    [(False, [], "merged=True"), (True, [P.AllReduce()], "move GradientMerge before")],
)
def test_a_merge_that_cannot_be_exact_is_refused(merged, between, fix):
    passes = [P.Backward(weight="auto", merged=merged), *between, P.GradientMerge(2)]
    with pytest.raises(sg.StepgraphError, match=fix):
        exported(step("two labels")).apply(*passes)
