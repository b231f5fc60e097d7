import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stepgraph as sg
from benchmarks.scaling import Encoder, TensorBytes
from stepgraph import passes as P


def bytes_of(model):
    """Of its weights, of what export makes, and of what the passes make."""
    with TensorBytes() as exporting:  # the check's tensors are those of eager steps, and pass
        forward = sg.export(model, {"tokens": torch.zeros(2, 8, dtype=torch.int64)}, check=False)
    with TensorBytes() as applying:
        forward.apply(*P.training(P.Lamb(1e-3), precision="fp16", merge_steps=2, max_norm=1.0))
    return sum(weight.nbytes for weight in model.parameters()), exporting.total, applying.total


@pytest.mark.slow
def test_export_copies_the_weights_once_and_passes_never():
    weights, exported, applied = bytes_of(Encoder(4, 128))
    assert weights <= exported < 1.01 * weights
    # They make only scalars, and the mask of the example's tokens.
    assert applied == bytes_of(Encoder(2, 64))[2] < weights / 1000


@pytest.mark.slow
def test_ten_times_the_layers_cost_at_most_thirteen_times_as_much():
    command = [sys.executable, "-m", "benchmarks.scaling", "--layers", "6"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    print(*(f"FIGURE scaling {line}" for line in done.stdout.splitlines()), sep="\n")
    assert done.returncode == 0, done.stdout + done.stderr
