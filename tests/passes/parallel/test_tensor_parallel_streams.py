"""The random streams of TensorParallel on a GPU, on two NCCL ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P

pytestmark = pytest.mark.gpu


class Masks(nn.Module):
    """Its outputs show three masks: of attention and of an MLP, in regions, and one outside."""

    def __init__(self):
        super().__init__()
        self.scores, self.up, self.merge, self.down = (nn.Linear(64, 64) for _ in range(4))
        for layer in (self.scores, self.up):
            nn.init.zeros_(layer.weight), nn.init.ones_(layer.bias)

    def forward(self, x):
        q = self.scores(x).unflatten(-1, (4, 16)).transpose(1, 2)
        # Uniform weights, and the identity as values: the result is the dropped weights.
        weights = F.scaled_dot_product_attention(
            q, q, q * torch.eye(16, device=x.device), None, 0.5
        )
        hidden = F.dropout(self.up(x), 0.5)
        y = self.merge(weights.transpose(1, 2).flatten(2)) + self.down(hidden)
        outside = F.dropout(x, 0.5)
        loss = (y * outside).sum()
        return {"loss": loss, "weights": weights, "hidden": hidden, "outside": outside}


def drawn(program, backend):
    exe, runs = sg.Executor(program, device="cuda", backend=backend), []
    fetch = ["weights", "hidden", "outside", "up.bias@GRAD"]
    for seed in (1, None, None, 1):
        if seed:
            torch.manual_seed(seed)
        runs.append({n: x.cpu() for n, x in exe.run({"x": torch.ones(8, 16, 64)}, fetch).items()})
    return runs


@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_each_rank_draws_its_own_masks_in_regions_and_the_same_outside(on_ranks, backend):
    model = Masks()
    forward = sg.export(model, {"x": torch.ones(8, 16, 64)})
    program = forward.apply(P.TensorParallel(2), P.Backward())
    assert program.op_counts()["sharded_attention"] == program.op_counts()["sharded_dropout"] == 1
    runs, others = on_ranks(2, drawn, program, backend, backend="nccl")
    torch.testing.assert_close(runs, others, atol=0, rtol=0)
    torch.testing.assert_close(runs[3], runs[0])  # a replay follows manual_seed

    def assert_independent(a, b):
        assert 0.45 < ((a != 0) == (b != 0)).float().mean() < 0.55

    for run in runs:
        assert_independent(*run["weights"].chunk(2, 1))
        assert_independent(*run["hidden"].chunk(2, -1))
        through_the_mask = (run["outside"] @ model.down.weight.detach() * run["hidden"]).sum((0, 1))
        torch.testing.assert_close(run["up.bias@GRAD"], through_the_mask, atol=1e-3, rtol=1e-4)
    for name in ("weights", "hidden", "outside"):
        assert_independent(runs[1][name], runs[2][name])
        assert_independent(runs[0][name], runs[1][name])
