import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from typer.testing import CliRunner

import stepgraph as sg
from stepgraph._cli.app import app

SCRIPT = Path(__file__).parents[2] / "samples" / "shell" / "walkthrough.sh"


def commands_of_the_script(folder, out):
    """Stand-ins only write the commands down, since each real one would import torch anew."""
    for name in ("python", "stepgraph"):
        (folder / name).write_text(f'#!/bin/sh\nprintf "%s\\t" {name} "$@" >> log\necho >> log\n')
        (folder / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", SCRIPT, out], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return [line.split("\t")[:-1] for line in (out / "log").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_walkthrough_trains_a_classifier(tmp_path, monkeypatch):
    out, printed = tmp_path / "with space", ""
    commands = commands_of_the_script(tmp_path, out)
    monkeypatch.chdir(out)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for command, *arguments in commands:
        if command == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (result.exit_code, result.stderr) == (0, ""), result.output
            printed += result.stdout

    assert "\x1b" not in printed
    for line in ("+ pass FuseOptimizer()", "distributed_fused_lamb", "OK: ", "epoch 8/8"):
        assert line in printed
    data = numpy.load(out / "data.npz")
    exe = sg.Executor(sg.load(out / "trained.sgp"), device="cpu")
    guesses = exe.run({"points": data["points"]})["logits"].argmax(1).numpy()
    assert (guesses == data["label"]).mean() > 0.97
