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


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: F.cross_entropy(z, y) + z.logsumexp(-1).mean(),
        lambda z, y: F.cross_entropy(z, y, weight=torch.arange(11.0)),
        lambda z, y: F.cross_entropy(z[:, :9], y % 9),
        lambda z, y: F.cross_entropy(z, F.one_hot(y, 11).float()),
    ],
    ids=["second loss", "class weights", "some classes", "soft targets"],
)
def test_what_the_op_cannot_do_is_left_alone(loss):
    assert (
        fused(lambda m, x, label: loss(m.head(x).view(-1, 11), label.view(-1)))["cross_entropy"]
        == 1
    )


def test_the_logits_can_still_be_fetched():
    def step(model, x, label):
        logits = model(x)
        return {"loss": F.cross_entropy(logits.view(-1, 11), label.view(-1)), "logits": logits}

    head, feed = nn.Linear(8, 11), batch()
    program = sg.export(head, feed, fn=step).apply(P.FuseCrossEntropy())
    assert program.op_counts()["linear_cross_entropy"] == 1
    torch.testing.assert_close(sg.Executor(program, device="cpu").run(feed), step(head, **feed))
