import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.cross_entropy import chunks, linear_cross_entropy, linear_token_losses
from stepgraph.testing import _op_checks as checks
from tests.lowering.test_kernel_passes import examined
from tests.support.lowering import calls, kernels_on_the_cpu

LOSSES = {
    "a mean": (1, F.cross_entropy),
    "weights": (1, lambda z, y: (F.cross_entropy(z, y, reduction="none") * y).sum() / y.sum()),
    "a z-loss": (1, lambda z, y: F.cross_entropy(z, y) + 0.1 * z.logsumexp(1).square().mean()),
    "a preference": (2, lambda z, y: F.logsigmoid(-F.cross_entropy(z, y, reduction="sum"))),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("options", [{}, {"merge_steps": 2, "precision": "fp16"}], ids=str)
def test_a_head_runs_once_unless_its_cotangents_need_its_losses(name, options):
    runs, loss = LOSSES[name]
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 11))
    feed = {"x": torch.randn(6, 8), "y": torch.randint(11, (6,))}
    forward = sg.export(model, feed, fn=lambda m, x, y: loss(m(x), y))
    program = forward.apply(*P.training(P.Sgd(0.1), **{"precision": "fp32"} | options, weight=None))
    with kernels_on_the_cpu(linear_cross_entropy, linear_token_losses):
        assert len(calls(sg.lower(program, device="cpu"), "cross_entropy_head")) == runs
        assert not examined(program).diverged


@pytest.mark.parametrize(("rows", "count"), [(0, 1), (4096, 1), (4097, 2), (8192, 2), (9000, 3)])
def test_chunks_share_out_the_rows(rows, count):
    x, weight = (torch.empty(n, 8, device="meta", dtype=torch.bfloat16) for n in (rows, 150_000))
    parts = [range(rows)[part] for part in chunks.chunks(x, weight)]
    assert [row for part in parts for row in part] == list(range(rows)) and len(parts) == count
    assert len(parts[0]) == max(map(len, parts))


@pytest.mark.gpu
@pytest.mark.parametrize("op", [linear_cross_entropy, linear_token_losses], ids=str)
def test_the_samples_in_several_chunks(op, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 0)
    monkeypatch.setattr(chunks, "FEWEST_ROWS", 600)
    checks.check_on(op, torch.device("cuda"))
