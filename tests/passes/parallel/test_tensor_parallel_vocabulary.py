"""The sharded embedding, head and cross-entropy, on a vocabulary that the ranks do not divide."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.sharding import assert_all_ranks_match, eager, observe, split_parameters


class Tagger(nn.Module):
    def __init__(self, score, words=11, tied=True):
        super().__init__()
        self.score = score
        self.words, self.places = nn.Embedding(words, 4, padding_idx=-2), nn.Embedding(64, 4)
        self.head = nn.Linear(4, words)
        self.register_buffer("class_weight", torch.rand(words) + 0.5)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, ids, label):
        logits = self.head((self.words(ids) + self.places(torch.arange(ids.shape[1]))).tanh())
        return {"loss": self.score(self, logits, label), "logits": logits}


def batch(words=11):
    """Every word occurs as an input, and every word and the ignored -100 as a label."""
    ids = torch.arange(2 * words).view(2, words) % words
    label = ids.flip(1).clone()
    label[0, ::3] = -100
    return {"ids": ids, "label": label}


def flat(m, logits, label, **options):
    return F.cross_entropy(logits.flatten(0, 1), label.flatten(), **options)


def classes_second(m, logits, label):
    losses = F.cross_entropy(logits[:, :-1].mT, label[:, 1:], reduction="none")
    return losses.mul(torch.linspace(0, 0.1, losses.shape[1])).sum()


def second_rank_masked(m, logits, label):
    return flat(m, logits.masked_fill(torch.arange(11) > 5, -torch.inf), label.clamp(max=5))


ON_PARTS = {
    "mean": flat,
    "weighted-and-smoothed": lambda m, *x: flat(m, *x, weight=m.class_weight, label_smoothing=0.2),
    "sum-ignoring-a-word": lambda m, x, y: (
        flat(m, x, y.abs() % 11, ignore_index=7, reduction="sum") / 9
    ),
    "classes-second": classes_second,
    "capped": lambda m, x, y: flat(m, (x / 3).tanh() * 3, y),
    "second-rank-masked": second_rank_masked,
    "also-read-whole": lambda m, x, y: flat(m, x, y) + x.logsumexp(-1).square().mean() / 9,
}
JOINED = {
    "probabilities": lambda m, x, y: F.cross_entropy(x.mT, (x.detach() * 2).softmax(-1).mT),
    "steep-at-zero": lambda m, x, y: flat(m, (x * x).sqrt(), y),
}


def sharded(model, feed, size=2):
    return sg.export(model, feed).apply(P.TensorParallel(size), P.Backward())


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_PARTS | JOINED)
def test_the_loss_and_all_gradients_equal_eager(on_ranks, name):
    model, feed = Tagger((ON_PARTS | JOINED)[name], tied=name != "capped"), batch()
    program = sharded(model, feed)
    observed = on_ranks(2, observe, program, feed)
    assert_all_ranks_match(observed, eager(model, feed))
    whole = {name for name, _ in model.named_parameters()} - split_parameters(model, observed)
    assert whole == {"places.weight"}
    assert program.op_counts()["sharded_cross_entropy"] == (name in ON_PARTS)
    assert ("whole: the logits of the loss" in program.history[0]) == (name in JOINED)


def test_a_rank_that_holds_only_padding(on_ranks):
    model, feed = Tagger(flat, words=5), batch(5)
    observed = on_ranks(4, observe, sharded(model, feed, size=4), feed)
    assert_all_ranks_match(observed, eager(model, feed))
    assert observed[3][1]["words.weight"] == 2 * 4


def test_the_parts_of_a_long_vocabulary_are_padded_to_a_multiple_of_eight(on_ranks):
    model, feed = Tagger(flat, words=1030), batch(1030)
    feed = {name: x[:, ::20] for name, x in feed.items()}
    observed = on_ranks(2, observe, sharded(model, feed), feed)
    assert_all_ranks_match(observed, eager(model, feed))
    assert observed[0][1]["words.weight"] == 520 * 4


def updated(program, gradients):
    exe = sg.Executor(program, device="cpu")
    exe.run(gradients)
    return exe.state_dict()


def test_gradients_are_fed_whole(on_ranks):
    model = Tagger(flat)
    program = sg.export(model, batch()).apply(P.TensorParallel(2), P.FeedGradients(), P.Sgd(1.0))
    assert program.feeds == program.baseline().feeds
    gradients = {f"{name}@GRAD": torch.randn_like(p) for name, p in model.named_parameters()}
    for state in on_ranks(2, updated, program, gradients):
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(state[name], parameter - gradients[f"{name}@GRAD"])


def refusals(program, feeds):
    exe, causes = sg.Executor(program, device="cpu"), []
    for feed in feeds:
        with pytest.raises(sg.StepgraphError) as caught:
            exe.run(feed)
        causes.append(caught.value.cause)
    return causes


def test_a_word_in_the_padding_or_below_zero_fails_on_every_rank(on_ranks):
    feed = batch()
    bad = [feed | {name: torch.full_like(feed[name], word)} for name in feed for word in (11, -1)]
    for causes in on_ranks(2, refusals, sharded(Tagger(flat), feed), bad):
        assert [cause.split()[0] for cause in causes] == [
            *["sharded_embedding"] * 2,
            *["sharded_cross_entropy"] * 2,
        ]
