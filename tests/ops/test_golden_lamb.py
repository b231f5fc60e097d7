"""LAMB against the parameters that PaddlePaddle produced: see tests/data/golden."""

import json
from pathlib import Path

import numpy
import pytest
import torch

from stepgraph import passes as P
from tests.support.updates import fed_program, in_float64, run_updates

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
CASES = ["lamb_defaults", "lamb_exclude", "lamb_adapt_clip", "lamb_merge2_sum"]


class Golden:
    def __init__(self, case):
        with numpy.load(GOLDEN / f"{case}.npz") as file:
            config = json.loads(file["config"].item())
            self.initial, self.expected = _under(file, "param/"), _under(file, "expected/")
            self.runs = [_under(file, f"grad/{run}/") for run in range(6)]
        self.passes = [
            P.GradientMerge(config["merge_steps"], avg=config["merge_avg"]),
            *([P.ClipByGlobalNorm(config["max_norm"])] if config["max_norm"] else []),
            P.Lamb(
                config["lr"],
                betas=(config["beta1"], config["beta2"]),
                eps=config["eps"],
                weight_decay=config["weight_decay"],
                no_decay=[_attribute(name) for name in config["no_decay"]],
                always_adapt=config["always_adapt"],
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


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize("case", CASES)
def test_lamb_gives_paddles_parameters(case, fuse, device):
    golden = Golden(case)
    program = fed_program(golden.initial, *golden.passes, *fuse)
    assert program.op_counts()["distributed_fused_lamb"] == len(fuse)
    golden.check(run_updates(program, golden.runs, device).scope)


@pytest.mark.gpu
def test_compiled_and_captured_lamb_gives_paddles_parameters():
    golden = Golden("lamb_merge2_sum")
    program = fed_program(golden.initial, *golden.passes, P.FuseOptimizer())
    golden.check(run_updates(program, golden.runs, "cuda", "compiled").scope)


@pytest.mark.parametrize("case", CASES)
def test_the_float64_formula_of_the_other_tests_gives_them_too(case):
    golden = Golden(case)
    golden.check(in_float64(golden.initial, golden.passes, golden.runs))
