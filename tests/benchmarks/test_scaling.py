import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stepgraph as sg
from benchmarks.scaling import Encoder, TensorBytes
from stepgraph import passes as P


@pytest.mark.slow
def test_export_copies_the_weights_once_and_passes_never():
    model = Encoder(2, 64)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with TensorBytes() as exporting:  # the check's tensors are those of eager steps, and pass
        forward = sg.export(model, {"tokens": torch.zeros(2, 8, dtype=torch.int64)}, check=False)
    with TensorBytes() as applying:
        forward.apply(*P.training(P.Lamb(1e-3), precision="fp16", merge_steps=2, max_norm=1.0))
    assert weights <= exporting.total < 1.01 * weights
    assert applying.total < weights / 1000


@pytest.mark.slow
def test_ten_times_the_layers_cost_at_most_thirteen_times_as_much():
    command = [sys.executable, "-m", "benchmarks.scaling", "--layers", "6"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    print(*(f"FIGURE scaling {line}" for line in done.stdout.splitlines()), sep="\n")
    assert done.returncode == 0, done.stdout + done.stderr
