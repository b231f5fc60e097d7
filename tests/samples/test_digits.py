import os
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "samples" / "digits.py"


@pytest.mark.slow
def test_one_epoch_on_the_cpu_shows_everything_but_misses_the_accuracy(tmp_path):
    picture = tmp_path / "losses.png"
    done = subprocess.run(
        [sys.executable, DEMO, "--epochs", "1", "--picture", picture],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "COLUMNS": "120"},
        capture_output=True,
        encoding="utf-8",
    )
    for shown in (
        "scaled down",
        "distributed_fused_lamb",
        "OK: the program agrees with its baseline",
        "on 360 held-out digits",
        "x the speed of the baseline",
        "FAILED: the program had to",
    ):
        assert shown in done.stdout, done.stdout + done.stderr
    assert done.returncode == 1
    assert picture.read_bytes().startswith(b"\x89PNG")
