import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import stepgraph as sg

SCRIPT = Path(__file__).parents[2] / "samples" / "shell" / "walkthrough.sh"


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_walkthrough_trains_a_classifier(tmp_path):
    for name, words in (("python", ""), ("stepgraph", "-m stepgraph")):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {words} "$@"\n')
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    out = tmp_path / "with space"
    done = subprocess.run(["bash", SCRIPT, out], env=environment, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    assert "\x1b" not in done.stdout
    for line in ("+ pass FuseOptimizer()", "distributed_fused_lamb", "OK: ", "epoch 8/8"):
        assert line in done.stdout
    data = numpy.load(out / "data.npz")
    exe = sg.Executor(sg.load(out / "trained.sgp"), device="cpu")
    guesses = exe.run({"points": data["points"]})["logits"].argmax(1).numpy()
    assert (guesses == data["label"]).mean() > 0.97
