"""Small models and batches that many tests share."""

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg


class Mlp(nn.Module):
    """Returns its loss, so that it exports without `fn`."""

    def __init__(self, width=8):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.norm = nn.LayerNorm(width)
        self.last = nn.Linear(width, 3)

    def forward(self, x, label):
        return F.cross_entropy(self.last(torch.tanh(self.norm(self.first(x)))), label)


def mlp_batch(rows=6):
    return {"x": torch.randn(rows, 4), "label": torch.randint(3, (rows,))}


class Holder(nn.Module):
    """Just parameters, by name, for programs whose gradients are fed."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor))

    def forward(self, x):
        return sum(parameter.float().sum() for parameter in self.parameters()) * x.sum()


def export_holder(tensors):
    return sg.export(Holder(tensors), {"x": torch.ones(2)})
