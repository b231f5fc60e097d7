"""Reads a case of tests/data/golden, whose README gives the format and the tolerances."""

import json
from pathlib import Path

import numpy
import torch

from stepgraph import passes as P

GOLDEN = Path(__file__).parents[2] / "data" / "golden"
OPTIMIZERS = {"lamb": P.Lamb, "adam": P.Adam, "adamw": P.AdamW}


class Golden:
    def __init__(self, case):
        with numpy.load(GOLDEN / f"{case}.npz") as file:
            config = json.loads(file["config"].item())
            self.initial, self.expected = _under(file, "param/"), _under(file, "expected/")
            self.runs = [_under(file, f"grad/{run}/") for run in range(6)]
        is_lamb = config["optimizer"] == "lamb"
        self.passes = [
            P.GradientMerge(config["merge_steps"], avg=config["merge_avg"]),
            *([P.ClipByGlobalNorm(config["max_norm"])] if config["max_norm"] else []),
            OPTIMIZERS[config["optimizer"]](
                config["lr"],
                betas=(config["beta1"], config["beta2"]),
                eps=config["eps"],
                weight_decay=config["weight_decay"],
                no_decay=[_attribute(name) for name in config["no_decay"]],
                **({"always_adapt": config["always_adapt"]} if is_lamb else {}),
            ),
        ]

    def check(self, state):
        assert self.expected
        for name, expected in self.expected.items():
            error = state[name].cpu() - expected
            assert error.abs().max() <= 1e-6, name
            assert error.norm() <= 1e-3 * (expected - self.initial[name]).norm(), name


def _attribute(name):
    return f"p_{name}".replace(".", "_")  # a module already has a `zero_grad`


def _under(file, prefix):
    keys = (key for key in file if key.startswith(prefix))
    return {_attribute(key.removeprefix(prefix)): torch.from_numpy(file[key]) for key in keys}
