"""However work is cut into micro-batches, ranks or shards, the update is that of one batch."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

fused_and_not = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])


def step(model, x, label):
    counted = label >= 0
    losses = F.cross_entropy(model(x), label.clamp(min=0), reduction="none")
    return {"loss": (losses * counted).sum() / counted.sum(), "tokens": counted.sum()}


def batch(seed, tokens=48):
    """48 rows, of which the first `tokens` count."""
    generator = torch.Generator().manual_seed(seed)
    label = torch.randint(3, (48,), generator=generator)
    label[tokens:] = -100
    return {"x": torch.randn(48, 7, generator=generator) * 3, "label": label}


@functools.cache
def exported():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 29), nn.Tanh(), nn.Linear(29, 3))
    return model, sg.export(model, batch(0), fn=step)


def train(passes, fused, batches_by_rank, device="cpu"):
    """This rank's losses and final scope, after its batches and a flush."""
    program = exported()[1].apply(*passes, *[P.FuseOptimizer()] * fused)
    exe = sg.Executor(program, device=device, backend="reference")
    losses = [exe.run(feed)["loss"].cpu() for feed in batches_by_rank[exe.data_rank]]
    exe.flush()
    exe.flush()  # nothing is left
    return losses, {name: value.cpu() for name, value in exe.scope.items()}


def eager(make_optimizer, windows, max_norm=torch.inf):
    """One update for each window's batches, joined. Also returns the last loss and norm."""
    model = copy.deepcopy(exported()[0])
    optimizer = make_optimizer(model.parameters())
    for window in windows:
        optimizer.zero_grad()
        loss = step(model, **{n: torch.cat([b[n] for b in window]) for n in window[0]})["loss"]
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return model.state_dict(), loss.detach(), norm


def assert_has(scope, expected):
    torch.testing.assert_close({name: scope[name] for name in expected}, dict(expected))


SGD = functools.partial(torch.optim.SGD, lr=1.0)
WEIGHTED = P.Backward(weight="tokens")


@fused_and_not
@pytest.mark.parametrize("counts", [(3, 40), (0, 3, 40)], ids=["3+40", "0+3+40"])
def test_micro_batches_count_by_their_tokens(counts, fused, device):
    batches = [batch(seed, tokens) for seed, tokens in enumerate(counts)]
    passes = [WEIGHTED, P.LossScale(), P.GradientMerge(len(counts)), P.Sgd(1.0)]
    losses, scope = train(passes, fused, [batches], device)
    expected, loss, _ = eager(SGD, [batches])
    assert_has(scope, expected)
    torch.testing.assert_close((3 * losses[-2] + 40 * losses[-1]) / 43, loss)


@pytest.mark.quick(3)
@fused_and_not
@pytest.mark.parametrize(
    ("counts", "order"),
    [
        ([[3], [40]], [P.AllReduce()]),
        ([[0, 0], [3, 40]], [P.GradientMerge(2), P.AllReduce()]),
        ([[3, 0], [40, 7]], [P.AllReduce(), P.GradientMerge(3)]),
    ],
    ids=["3+40", "merge-first", "reduce-first-and-flush"],
)
def test_ranks_count_by_their_tokens(counts, order, fused, device, on_ranks):
    by_rank = [[batch(tokens, tokens) for tokens in own] for own in counts]
    expected, _, _ = eager(SGD, [[*by_rank[0], *by_rank[1]]])
    for _, scope in on_ranks(2, train, [WEIGHTED, *order, P.Sgd(1.0)], fused, by_rank, device):
        assert_has(scope, expected)


@fused_and_not
def test_ten_batches_merged_in_fours_and_a_flush(fused, device):
    batches = [batch(seed) for seed in range(10)]
    passes = [P.Backward(), P.GradientMerge(4), P.Sgd(0.3, momentum=0.5)]
    _, scope = train(passes, fused, [batches], device)
    make = functools.partial(torch.optim.SGD, lr=0.3, momentum=0.5)
    assert_has(scope, eager(make, [batches[:4], batches[4:8], batches[8:]])[0])
    assert scope["@step"] == 3


@fused_and_not
@pytest.mark.parametrize("scale", [1, 1024])
def test_the_clip_sees_the_unscaled_merged_reduced_gradient(scale, fused, device, on_ranks):
    by_rank = [[batch(seed, 4), batch(seed + 1, 4)] for seed in (0, 2)]
    passes = [P.Backward(), P.LossScale(init=scale, dynamic=False), P.GradientMerge(2)]
    passes += [P.AllReduce(), P.ClipByGlobalNorm(1.0), P.Sgd(1.0)]
    expected, _, norm = eager(SGD, [[*by_rank[0], *by_rank[1]]], max_norm=1.0)
    assert norm > 1
    for _, scope in on_ranks(2, train, passes, fused, by_rank, device):
        assert_has(scope, {**expected, "@grad_norm": norm})


@pytest.mark.quick(1)
@pytest.mark.parametrize("optimizer", [P.Lamb(0.1), P.AdamW(0.1, eps=1e-3)], ids=["lamb", "adamw"])
def test_tensors_across_shard_boundaries(optimizer, device, on_ranks):
    """The 203 elements of the first weight lie in two shards on 2 ranks, and on 3."""
    passes, batches = [P.Backward(), P.AllReduce(), optimizer], [batch(0), batch(1)]
    _, whole = train(passes, False, [batches], device)
    for ranks in (1, 2, 3):
        shares = [[{n: t[r::ranks] for n, t in b.items()} for b in batches] for r in range(ranks)]
        arguments = (passes, True, shares, device)
        for _, scope in on_ranks(ranks, train, *arguments) if ranks > 1 else [train(*arguments)]:
            torch.testing.assert_close(scope, whole, rtol=1e-3, atol=1e-5)
