"""A small classifier of points on three spirals. Run as a script, it writes their data file."""

import sys

import numpy
import torch
from torch import nn

import stepgraph as sg


def build() -> sg.Program:
    """What `stepgraph export model.py:build` calls."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    )
    example = {"points": torch.randn(32, 2)}
    return sg.export(model, example, fn=lambda model, points: {"logits": model(points)})


def write_data(path: str, rows: int = 1200) -> None:
    """An array for each feed, in NumPy's default dtypes."""
    random = numpy.random.default_rng(0)
    label, radius = random.integers(3, size=rows), random.uniform(0.4, 3, rows)
    angle = label * 2 * numpy.pi / 3 + 1.5 * radius + random.normal(0, 0.15, rows)
    points = radius[:, None] * numpy.stack([numpy.cos(angle), numpy.sin(angle)], axis=1)
    numpy.savez(path, points=points, label=label)


if __name__ == "__main__":
    write_data(sys.argv[1])
