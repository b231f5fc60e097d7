"""A stored program that holds every fused layer op must keep its meaning in later releases."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg

STORED = Path(__file__).parents[1] / "data" / "version1-fusions.sgp"
OPS = {
    "add_norm",
    "bias_activation",
    "distributed_fused_lamb",
    "dropout_mask",
    "fused_batch_norm",
    "linear_cross_entropy",
    "split_linear",
}


class Stored(nn.Module):
    """What the file was exported from, through P.training(P.Lamb(1e-2), precision="fp32")."""

    def __init__(self):
        super().__init__()
        self.stem, self.batch_norm = nn.Conv2d(1, 8, 3, 2, bias=False), nn.BatchNorm2d(8)
        self.a, self.b, self.up, self.down = (nn.Linear(8, 8) for _ in range(4))
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, image, label):
        x = F.max_pool2d(self.batch_norm(self.stem(image)).relu(), 2).mean((2, 3))
        branch = self.down(F.gelu(self.up(self.a(x) * self.b(x))))
        return F.cross_entropy(self.head(self.norm(x + F.dropout(branch, 0.25))), label)


def test_version_1_still_computes_what_its_model_does():
    program, model = sg.load(STORED), Stored()
    assert program.op_counts().keys() >= OPS
    exe = sg.Executor(program, device="cpu")
    model.load_state_dict(exe.state_dict())
    batch = {"image": torch.randn(5, 1, 9, 9), "label": torch.randint(3, (5,))}
    torch.manual_seed(1)
    loss = model(**batch)
    loss.backward()
    expected = {"loss": loss, **{f"{n}@GRAD": p.grad for n, p in model.named_parameters()}}
    torch.manual_seed(1)
    torch.testing.assert_close(exe.run(batch, list(expected)), expected)
    assert sg.compare(program, device="cpu")
