"""The program that file tests share, and ways to look inside a file and to forge one."""

import copy
import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._serialization import container

VERSION_1 = Path(__file__).parents[1] / "data" / "version1.sgp"


class Tiny(nn.Module):
    """A tie, a buffer that runs write, and weights that are the same on every machine."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4, bias=False)
        self.norm = nn.BatchNorm1d(4)
        self.last = nn.Linear(4, 4)
        self.last.weight = self.first.weight
        for index, parameter in enumerate(self.parameters()):
            steps = (torch.arange(parameter.numel()) * 7 + index * 5) % 11 - 4
            parameter.data = (steps / 8).view_as(parameter)

    def forward(self, x, label):
        return F.cross_entropy(self.last(torch.tanh(self.norm(self.first(x)))), label)


def tiny_batch(rows=6):
    x = (torch.arange(rows * 4) ** 2 % 13 - 6).view(rows, 4) / 4
    return {"x": x, "label": torch.arange(rows) % 4}


@functools.cache
def tiny_forward():
    return sg.export(Tiny(), tiny_batch())


@functools.cache
def tiny_training():
    return tiny_forward().apply(
        P.Amp("fp16"),
        P.Backward(),
        P.LossScale(init=128.0),
        P.GradientMerge(2),
        P.AllReduce(),
        P.ClipByGlobalNorm(1.0),
        P.AdamW(0.01, no_decay=["*.bias"]),
        P.FuseOptimizer(),
    )


class Forger:
    """Writes changed copies of a program's file, with checksums that hold."""

    def __init__(self, program, folder):
        self.path = folder / "forged.sgp"
        program.save(self.path)
        self.document, self.tensors = container.read(self.path)

    def forged(self, change):
        document = copy.deepcopy(self.document)
        change(document["program"])
        container.write(self.path, document, self.tensors)
        return self.path


def node(body, op):
    return next(node for node in body["graph"] if node["op"] == op)


def named(entries, name):
    return next(entry for entry in entries if entry["name"] == name)


def input_of(body, name):
    """A reference to the node that reads `name`."""
    inputs = [n["op"] == "input" and n["info"]["name"] for n in body["graph"]]
    return {"node": inputs.index(name)}
