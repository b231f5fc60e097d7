"""Runs that a release saved go on to the numbers that it went on to.

tests/data/runs_vN has version N of the formats. Each of its folders has a program, its checkpoint
after 3 runs, the feeds of 8 runs by data rank, and rank 0's losses and final state. Never write
them again: they stand for users' files.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stepgraph as sg

RUNS = Path(__file__).parents[1] / "data"
RANKS = {
    "runs_v1/tensor-parallel": 2,
    "runs_v1/expert-parallel": 2,
    "runs_v1/fp16-mid-merge": 2,
    "runs_v1/users-optimizer": 1,
    "runs_v2/experts-muon": 1,
    "runs_v2/quantized-adapter": 1,
    "runs_v2/sharded-int8": 2,
}
# Processors round half-precision matmuls in different ways, and a moment's 8 bits may then differ.
ROUNDED = ("runs_v1/fp16-mid-merge", "runs_v2/experts-muon", "runs_v2/sharded-int8")


def part(tensors, prefix):
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def trained(name, resumed):
    """The losses and the state, as they are and as they were."""
    stored = load_file(RUNS / name / "expected.safetensors")
    feeds, expected = part(stored, "feed/"), part(stored, "state/")
    exe = sg.Executor(sg.load(RUNS / name / "program.sgp"), device="cpu")
    start = exe.load(RUNS / name / "checkpoint")["runs"] if resumed else 0
    batches = ({key: x[run, exe.data_rank] for key, x in feeds.items()} for run in range(start, 8))
    losses = torch.stack([exe.run(batch)["loss"] for batch in batches])
    found = {key: exe.scope[key] for key in sorted(expected)}
    return found | {"losses": losses}, expected | {"losses": stored["losses"][start:]}


@pytest.mark.parametrize("resumed", [False, True], ids=["from-the-start", "resumed"])
@pytest.mark.parametrize("name", RANKS)
def test_a_stored_run_goes_on_to_the_same_numbers(on_ranks, name, resumed):
    ranks = RANKS[name]
    outcome = on_ranks(ranks, trained, name, resumed)[0] if ranks > 1 else trained(name, resumed)
    tolerances = {"rtol": 2e-3, "atol": 5e-4} if name in ROUNDED else {"rtol": 1e-4, "atol": 1e-6}
    torch.testing.assert_close(*outcome, **tolerances)


@pytest.mark.parametrize("name", ["runs_v1/tensor-parallel", "runs_v1/expert-parallel"])
def test_a_sharded_checkpoint_goes_into_the_stored_baseline_whole(name):
    program = sg.load(RUNS / name / "program.sgp")
    exe = sg.Executor(program.baseline(), device="cpu")
    exe.load(RUNS / name / "checkpoint")
    assert exe.scope["@step"] == 3
    assert all(exe.scope[f"{weight}@v"].any() for weight in program.parameters)
