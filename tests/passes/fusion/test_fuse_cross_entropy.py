import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager


def batch():
    label = torch.randint(11, (3, 5))
    label[0, 1:3] = 7
    return {"x": torch.randn(3, 5, 8), "label": label}


def fused(function, device="cpu"):
    model = Net(function, head=nn.Linear(8, 11))
    return assert_equals_eager(model, batch(), P.FuseCrossEntropy(), device=device).op_counts()


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"reduction": "sum", "ignore_index": 7, "label_smoothing": 0.1}],
)
def test_the_head_and_the_loss_become_one_op(options, device):
    counts = fused(
        lambda m, x, label: F.cross_entropy(m.head(x).view(-1, 11), label.view(-1), **options),
        device,
    )
    assert (counts["linear_cross_entropy"], counts["linear"], counts["cross_entropy"]) == (1, 0, 0)


def test_shifted_logits_shift_the_input_instead(device):
    def function(m, x, label):
        return F.cross_entropy(m.head(x)[:, :-1].reshape(-1, 11).float(), label[:, 1:].flatten())

    assert fused(function, device)["linear_cross_entropy"] == 1


def chosen(z, y):
    return z.gather(-1, y.unsqueeze(-1)).squeeze(-1)


def flat(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def preference(logp):
    totals = logp.sum(1)
    return -F.logsigmoid(0.1 * (totals[0] - totals[1:])).mean()


PLAIN = {
    "a scale": lambda z, y: flat(z / 4 * 3, y),
    "a bias between scales": lambda z, y: flat((z * 2 + torch.arange(11.0)[None] / 5) * -0.5, y),
    "some classes": lambda z, y: flat(z[..., 1:10], y % 9),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, ignore_index=7),
    "positions first": lambda z, y: flat(z.transpose(0, 1), y.t(), reduction="none"),
    "token weights": lambda z, y: (flat(z, y, reduction="none") * y.flatten()).sum() / y.sum(),
    "nll_loss": lambda z, y: F.nll_loss(z.log_softmax(2).view(-1, 11), y.view(-1), ignore_index=7),
    "preferences": lambda z, y: preference(chosen(z[:, :-1].log_softmax(-1), y[:, 1:])),
    "sliced afterwards": lambda z, y: chosen(z.log_softmax(-1)[1:, 1::2], y[1:, 1::2]),
    "row by row": lambda z, y: preference(
        torch.stack([chosen(z[i].log_softmax(-1), y[i]) for i in (2, 0)])
    ),
}
WITH_MORE = {
    "a cap": lambda z, y: flat(torch.tanh(z / 1.5) * 1.5, y, ignore_index=7, label_smoothing=0.1),
    "an uneven cap": lambda z, y: flat(-3 * torch.tanh(z * 0.7)[..., :10] / 2, y % 10),
    "a z-loss": lambda z, y: flat(z, y, ignore_index=7) + 0.1 * z.logsumexp(-1).square().mean(),
    "a z-loss on other rows": lambda z, y: (
        flat(z[:, 1:], y[:, 1:]) + (z[1:].logsumexp(2, keepdim=True) ** 2).sum()
    ),
    "a logit less its logsumexp": lambda z, y: preference(
        chosen(z, y) - torch.stack([row.logsumexp(-1) for row in z.unbind(1)], 1)
    ),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", PLAIN | WITH_MORE)
def test_whatever_needs_only_a_chosen_logit_and_the_logsumexp_is_fused(name, device):
    counts = fused(lambda m, x, label: (PLAIN | WITH_MORE)[name](m.head(x), label), device)
    assert counts["linear_cross_entropy" if name in PLAIN else "linear_token_losses"] == 1
    assert counts["linear"] == 0


def test_classes_that_are_put_second_fuse_behind_the_cast_that_amp_adds():
    def loss(model, x, label):
        return F.cross_entropy(model(x).transpose(1, 2), label, ignore_index=7)

    program = sg.export(nn.Linear(8, 11), batch(), fn=loss)
    program = program.apply(P.Amp("bf16"), P.FuseCrossEntropy(), P.Backward())
    assert (program.op_counts()["linear_cross_entropy"], program.op_counts()["linear"]) == (1, 0)
    sg.testing.assert_matches_baseline(program)


INDEXED = {
    "by a mask": lambda z, y: F.cross_entropy(z[:, :-1][y[:, 1:] != 7], y[:, 1:][y[:, 1:] != 7]),
    "some twice": lambda z, y: flat(z[:, torch.tensor([4, 0, 4])], y[:, :3]),
    "one of each row": lambda z, y: F.cross_entropy(z[y[:, 1] % 3, y[:, 0] % 5], y[:, 2]),
    "index_select": lambda z, y: flat(z.index_select(-2, y[0] % 5) * 2, y),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", INDEXED)
def test_rows_that_tensors_choose_are_chosen_before_the_head(name):
    counts = fused(lambda m, x, label: INDEXED[name](m.head(x), label))
    assert (counts["linear_cross_entropy"], counts["linear"]) == (1, 0)


def test_a_loop_over_the_batch_is_one_head():
    def loss(model, x, label):
        pairs = zip(model(x), label, strict=True)
        return preference(torch.stack([chosen(z.log_softmax(-1), y) for z, y in pairs]))

    program = sg.export(nn.Linear(8, 11), batch(), fn=loss, dynamic={})
    program = program.apply(P.FuseCrossEntropy(), P.Backward())
    assert (program.op_counts()["linear_cross_entropy"], program.op_counts()["linear"]) == (1, 0)
    sg.testing.assert_matches_baseline(program)


LEFT_ALONE = {
    "an entropy": lambda z, y: flat(z, y) + (z.softmax(-1) * z).sum(),
    "indexed classes": lambda z, y: flat(z[..., torch.tensor([3, 1, 1])], y % 3),
    "indexed for one reader": lambda z, y: flat(z[y[:, 0] % 3], y) + z.logsumexp(-1).sum(),
    "class weights": lambda z, y: flat(z, y, weight=torch.arange(11.0)),
    "soft targets": lambda z, y: F.cross_entropy(z[0], F.one_hot(y[0], 11).float()),
    "two targets": lambda z, y: flat(z, y) + flat(z, (y + 1) % 11),
    "rows that overlap": lambda z, y: flat(z[:2], y[:2]) + flat(z[1:], y[:2]),
    "two chosen": lambda z, y: z.log_softmax(-1).gather(2, torch.stack([y, y], 2)),
    "a softmax over positions": lambda z, y: chosen(z.log_softmax(1), y),
    "positions as classes": lambda z, y: F.cross_entropy(z, y[:, :1].expand(-1, 11) % 5),
    "a bias after the cap": lambda z, y: flat(z.tanh() + torch.arange(11.0), y),
    "a scale for one reader": lambda z, y: flat(z * 2, y) + z.logsumexp(-1).sum(),
    "a scale of each class": lambda z, y: flat(z * torch.arange(11.0), y),
    "targets from a loss": lambda z, y: (n := z.logsumexp(-1)).sum() + flat(z, (n > 2.5).long()),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_the_op_cannot_do_is_left_alone(name):
    counts = fused(lambda m, x, label: LEFT_ALONE[name](m.head(x), label))
    assert counts["linear"] == 1
    assert counts["linear_cross_entropy"] == counts["linear_token_losses"] == 0


def test_merged_runs_weight_a_capped_loss_by_its_counted_tokens():
    def loss(model, x, label):
        return flat(torch.tanh(model(x)) * 2, label, ignore_index=7)

    program = sg.export(nn.Linear(8, 11), batch(), fn=loss)
    program = program.apply(*P.training(P.Sgd(0.1), precision="bf16", merge_steps=2))
    assert program.op_counts()["linear_token_losses"] == 1
    few = batch() | {"label": torch.full((3, 5), 7).index_fill(1, torch.tensor(0), 2)}
    sg.testing.assert_matches_baseline(program, [batch(), few])


def test_the_logits_can_still_be_fetched():
    def step(model, x, label):
        logits = model(x)
        return {"loss": F.cross_entropy(logits.view(-1, 11), label.view(-1)), "logits": logits}

    head, feed = nn.Linear(8, 11), batch()
    program = sg.export(head, feed, fn=step).apply(P.FuseCrossEntropy())
    assert program.op_counts()["linear_cross_entropy"] == 1
    torch.testing.assert_close(sg.Executor(program, device="cpu").run(feed), step(head, **feed))
