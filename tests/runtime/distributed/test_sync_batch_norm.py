"""SyncBatchNorm on several ranks is BatchNorm on the whole batch."""

import copy

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import rank


def loss(model, x):
    return model(x).sin().mean()


def train_beside_one_batch(backend, merge_steps, rows):
    whole = nn.Sequential(
        nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3, momentum=None)
    )
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    forward = sg.export(model, {"x": torch.randn(4, 2, 5)}, fn=loss)
    passes = P.training(P.Sgd(0.5), precision="fp32", merge_steps=merge_steps)
    exe = sg.Executor(forward.apply(*passes), device="cpu", backend=backend)
    optimizer, batches = (
        torch.optim.SGD(whole.parameters(), 0.5),
        torch.randn(4, sum(rows), 2, 5) + 3,
    )
    for step, x in enumerate(batches, 1):
        exe.run({"x": x.split(rows)[rank()]})
        (loss(whole, x) / merge_steps).backward()
        if step % merge_steps == 0:
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(exe.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-4)


def test_on_one_rank():
    train_beside_one_batch("reference", 1, [3])


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "merge_steps"), [("reference", 1), ("lowered", 2)])
def test_on_ranks_with_different_numbers_of_rows(on_ranks, backend, merge_steps):
    on_ranks(2, train_beside_one_batch, backend, merge_steps, [1, 4])
