import os
import re
import subprocess
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from tests.support.models import Mlp
from tests.support.program_files import tiny_batch


@pytest.fixture
def mlp(shell):
    """Writes mlp.sgp and its 26 rows, and returns a function that trains the model eagerly."""
    model, data = Mlp(), tiny_batch(26)
    data["label"] %= 3
    numpy.savez("rows.npz", x=data["x"].double().numpy(), label=data["label"].int().numpy())
    passes = P.training(P.Sgd(0.1, momentum=0.9), precision="fp32")
    sg.export(model, data).apply(*passes).save("mlp.sgp")

    def eager(epochs, size):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(epochs):
            total = 0
            for x, label in zip(data["x"].split(size), data["label"].split(size), strict=True):
                optimizer.zero_grad()
                (loss := model(x, label)).backward()
                optimizer.step()
                total += loss.item() * len(x)
        return model.state_dict(), total / 26

    return eager


def check_against(eager, folder, output):
    (expected, loss), found = eager, read_checkpoint(folder)
    torch.testing.assert_close({name: found[name] for name in expected}, expected)
    assert float(re.findall(r"loss (\S+),", output)[-1]) == pytest.approx(loss, rel=1e-4)


def test_training_matches_eager(shell, mlp, device):
    options = f"--batch-size 8 --no-shuffle --checkpoint run --device {device}"
    result = shell(f"train mlp.sgp --data rows.npz --epochs 2 {options}")
    check_against(mlp(2, 8), "run", result.stdout)


def test_two_ranks_under_torchrun_go_on_from_one(shell, mlp):
    line = "train mlp.sgp --data rows.npz --no-shuffle --checkpoint run --device cpu"
    shell(f"{line} --batch-size 8")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *f"{torchrun} -m stepgraph {line} --batch-size 4 --epochs 2".split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("epoch 1/"), done.stdout.count("epoch 2/2")) == (0, 1)
    check_against(mlp(2, 8), "run", done.stdout)


def test_an_interrupted_run_ends_where_a_whole_one_does(shell, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4))
    forward = sg.export(model, tiny_batch(), fn=lambda m, x, label: F.cross_entropy(m(x), label))
    forward.apply(*P.training(P.Adam(0.1), precision="fp16", merge_steps=2)).save("drops.sgp")
    line = "train drops.sgp --data data.npz --epochs 3 --save-every 1 --device cpu --checkpoint"
    shell(f"{line} whole")

    run, calls = sg.Executor.run, iter(range(100))

    def interrupted(*args):
        if next(calls) == 8:  # the fourth run of the second epoch
            raise KeyboardInterrupt
        return run(*args)

    with monkeypatch.context() as patch:
        patch.setattr(sg.Executor, "run", interrupted)
        shell(f"{line} parts", status=130)
    assert "in epoch 2 after 12 rows" in shell(f"{line} parts").stdout
    torch.testing.assert_close(read_checkpoint("parts"), read_checkpoint("whole"), rtol=0, atol=0)
    assert "has finished 3 epochs" in shell(f"{line} parts").stdout
    shell(f"{line} other --seed 1")
    assert not read_checkpoint("other")["0.weight"].equal(read_checkpoint("whole")["0.weight"])


def test_a_last_batch_that_the_program_cannot_take_is_left_out_and_said(shell):
    def fixed(model, x, label):
        return F.cross_entropy(model(x.view(6, 4)), label)

    program = sg.export(nn.Linear(4, 4), tiny_batch(), fn=fixed).apply(P.Backward(), P.Sgd(0.1))
    program.save("fixed.sgp")
    result = shell("train fixed.sgp --data data.npz --device cpu")
    assert "last 2 rows" in result.stderr
    assert "4 updates" in result.stdout
    shell.refuses("train fixed.sgp --data data.npz --batch-size 5", "exactly 6 rows")


def test_skipped_updates_are_reported(shell):
    data = {name: x.numpy() for name, x in tiny_batch(24).items()}
    data["x"][0, 0] = numpy.nan
    numpy.savez("nan.npz", **data)
    assert "2 updates, 1 skipped" in shell("train train.sgp --data nan.npz --device cpu").stdout


def test_a_resumed_run_says_whose_learning_rate_it_has_and_takes_another(shell, mlp):
    line = "train mlp.sgp --data rows.npz --checkpoint run --device cpu"
    before = sg.Executor(sg.load("mlp.sgp"), device="cpu").state_dict()
    shell(f"{line} --lr 0")
    assert "learning rate, 0, holds; --lr 0.1" in shell(f"{line} --epochs 2").stderr
    assert read_checkpoint("run")["last.weight"].equal(before["last.weight"])
    assert not shell(f"{line} --epochs 3 --lr 0.1").stderr
    assert not read_checkpoint("run")["last.weight"].equal(before["last.weight"])
    shell.refuses(f"{line} --epochs 4 --lr inf", "rate of inf")


def test_the_checkpoint_of_another_model_is_refused_and_kept(shell, mlp):
    shell("train mlp.sgp --data rows.npz --checkpoint run --device cpu")
    shell.refuses("train train.sgp --data data.npz --checkpoint run --epochs 2 --device cpu")
    shell.refuses("opt model.sgp --state run -o model.sgp", "lacks")
    (shell.folder / "run" / "manifest.json").unlink()
    shell.refuses("train mlp.sgp --data rows.npz --checkpoint run --device cpu", "no manifest")
