import itertools
import os
import re
import signal
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._cli.app import app
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from tests.serialization.program_files import Tiny, tiny_batch, tiny_forward
from tests.support.models import Mlp


@pytest.fixture
def mlp(shell):
    """Writes mlp.sgp and its 26 rows, and returns a function that trains the model eagerly."""
    model, data = Mlp(), tiny_batch(26)
    data["label"] %= 3
    numpy.savez("rows.npz", x=data["x"].double().numpy(), label=data["label"].int().numpy())
    passes = P.training(P.Sgd(0.1, momentum=0.9), precision="fp32")
    sg.export(model, data).apply(*passes).save("mlp.sgp")

    def eager(epochs, size, schedule=None):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = schedule and schedule(optimizer)
        for _ in range(epochs):
            total = 0
            for x, label in zip(data["x"].split(size), data["label"].split(size), strict=True):
                optimizer.zero_grad()
                (loss := model(x, label)).backward()
                optimizer.step()
                if scheduler:
                    scheduler.step()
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


def signalling(number, at):
    """Executor.run, but with a signal in the middle of the run of that index."""
    run, calls = sg.Executor.run, itertools.count()

    def signalled(*args):
        if next(calls) == at:
            signal.raise_signal(number)
        return run(*args)

    return mock.patch.object(sg.Executor, "run", signalled)


def command_on_a_rank(folder, line, terminated_at=None):
    rank, home = torch.distributed.get_rank(), os.getcwd()
    os.chdir(folder)
    with (
        mock.patch.dict(os.environ, RANK=str(rank)),
        signalling(signal.SIGTERM, terminated_at if rank == 1 else None),
    ):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    os.chdir(home)
    return result.exit_code, result.output


@pytest.mark.slow
def test_two_ranks_go_on_from_one_and_stop_together(shell, mlp, on_ranks):
    line = "train mlp.sgp --data rows.npz --no-shuffle --checkpoint run --device cpu"
    shell(f"{line} --batch-size 8")
    line += " --batch-size 4 --epochs 3 --validation rows.npz"
    stopped = on_ranks(2, command_on_a_rank, shell.folder, line, 1)
    assert [status for status, _ in stopped] == [143, 143]
    assert "saved in epoch 2 after 16 rows" in stopped[0][1]
    first, second = on_ranks(2, command_on_a_rank, shell.folder, line)
    assert (first[0], second) == (0, (0, ""))
    assert (first[1].count("epoch 1/"), first[1].count("epoch 3/3")) == (0, 1)
    check_against(mlp(3, 8), "run", first[1])
    model, data = Mlp(), tiny_batch(26)
    model.load_state_dict(load_file("run/model.safetensors"))
    expected = model(data["x"], data["label"] % 3).item()
    assert validation_losses(first[1])[-1] == pytest.approx(expected, rel=1e-4)


def validation_losses(output):
    return list(map(float, re.findall(r"validation (\S+),", output)))


def test_an_interrupted_run_ends_where_a_whole_one_does(shell, request):
    # A job in a shell's background inherits an ignored SIGINT, which the command respects.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4))
    forward = sg.export(model, tiny_batch(), fn=lambda m, x, label: F.cross_entropy(m(x), label))
    forward.apply(*P.training(P.Adam(0.1), precision="fp16", merge_steps=2)).save("drops.sgp")
    line = "train drops.sgp --data data.npz --epochs 3 --device cpu"
    line += " --warmup 2 --decay cosine --checkpoint"
    shell(f"{line} whole --validation data.npz")

    with signalling(signal.SIGINT, 0):  # the merge that has begun is finished first
        assert "saved in epoch 1 after 12 rows" in shell(f"{line} parts", status=130).stderr
    with signalling(signal.SIGTERM, 2):  # in the epoch's last update
        assert "saved in epoch 2 after 0 rows" in shell(f"{line} parts", status=143).stderr
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    # A second Ctrl-C does not wait, and leaves what --save-every wrote.
    with signalling(signal.SIGINT, 3), signalling(signal.SIGINT, 3):
        shell(f"{line} parts --save-every 1", status=130)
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


def test_another_runs_folder_is_refused_unless_it_is_asked_for(shell):
    def save(name, optimizer, forward=tiny_forward()):  # noqa: B008
        forward.apply(P.Backward(), optimizer).save(name)

    save("ours.sgp", P.AdamW(0.01))
    save("slower.sgp", P.AdamW(0.001))
    save("lamb.sgp", P.Lamb(0.01))
    save("other.sgp", P.AdamW(0.01), tiny_forward().with_state({"last.bias": torch.ones(4)}))
    line = "--data data.npz --device cpu --checkpoint"
    shell(f"train ours.sgp {line} run")
    shell.refuses(f"train lamb.sgp {line} run --epochs 2", "another run", "in its optimizer")
    shell.refuses(f"train other.sgp {line} run --epochs 2", "in its initial weights")
    assert "resuming" in shell(f"train slower.sgp {line} run --epochs 2").stdout
    before = read_checkpoint("run")
    shell(f"train other.sgp {line} branch --start-from run --epochs 3")
    assert read_checkpoint("branch")["@step"] == 15
    torch.testing.assert_close(read_checkpoint("run"), before, rtol=0, atol=0)

    exe = sg.Executor(sg.load("ours.sgp"), device="cpu")
    exe.save("script", {"position": 7})
    shell.refuses(f"train ours.sgp {line} script", "did not write", "--start-from script")
    shell(f"train ours.sgp {line} script --start-from script")
    order = {"rows": 26, "shuffle": True, "seed": 0}
    exe.save("old", {"stepgraph train": {"epochs": 1, "row": 6, "order": order}})  # as 0.1 wrote
    assert "in epoch 2 after 6 rows" in shell(f"train ours.sgp {line} old --epochs 2").stdout


def test_by_default_each_run_is_kept_in_a_new_folder(shell, mlp):
    for number in (1, 2):
        result = shell("train mlp.sgp --data rows.npz --no-shuffle --batch-size 8 --device cpu")
        assert f"saving to mlp-run{number}" in result.stdout
    expected, _ = mlp(1, 8)
    for folder in ("mlp-run1", "mlp-run2"):
        torch.testing.assert_close(load_file(f"{folder}/model.safetensors"), expected)
    shell.refuses("train mlp.sgp --data rows.npz --device cpu --final-lr 0.1", "add --decay")
    assert not (shell.folder / "mlp-run3").exists()
    save_file(expected, "model.safetensors")
    shell.refuses("train mlp.sgp --data rows.npz --checkpoint .", "would replace model.safetensors")


@pytest.mark.parametrize("decay", ["constant", "linear", "cosine"])
def test_schedules_match_those_of_transformers(shell, mlp, decay):
    def schedule(optimizer):
        name = decay.replace("constant", "constant_with_warmup")
        return pytest.importorskip("transformers").get_scheduler(name, optimizer, 3, 12)

    line = "train mlp.sgp --data rows.npz --no-shuffle --batch-size 8 --epochs 3 --checkpoint run"
    with signalling(signal.SIGTERM, 1):
        shell(f"{line} --device cpu --warmup 3 --decay {decay}", status=143)
    resumed = shell(f"{line} --device cpu")  # the checkpoint has the schedule
    check_against(mlp(3, 8, schedule), "run", resumed.stdout)
    assert not resumed.stderr


def test_a_decay_ends_at_the_final_rate(shell, mlp):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4, 0.05)

    line = "train mlp.sgp --data rows.npz --no-shuffle --batch-size 8 --checkpoint run --device cpu"
    result = shell(f"{line} --decay cosine --final-lr 0.05")
    check_against(mlp(1, 8, schedule), "run", result.stdout)


@pytest.mark.parametrize("between", [nn.Dropout(0.5), nn.RReLU()], ids=["derived", "exported"])
def test_validation_is_the_loss_in_eval_mode(shell, between):
    def loss(model, x, label):
        return F.cross_entropy(model(x), label)

    norm = nn.BatchNorm1d(4)
    model = nn.Sequential(nn.Linear(4, 4), norm, between, nn.Linear(4, 4), norm)
    passes = P.training(P.Adam(0.1), precision="fp32", merge_steps=2)
    sg.export(model, tiny_batch(), fn=loss).apply(*passes).save("net.sgp")
    held = tiny_batch(14)  # the last batch is smaller
    numpy.savez("held.npz", **{name: x.numpy() for name, x in held.items()})
    line = "train net.sgp --data data.npz --validation held.npz --device cpu -o net.safetensors"
    if isinstance(between, nn.RReLU):
        shell.refuses(line, "draws random numbers", "--validation-program")
        sg.export(model.eval(), tiny_batch(), fn=loss).save("eval.sgp")
        line += " --validation-program eval.sgp"
    result = shell(line)
    model.eval().load_state_dict(load_file("net.safetensors"))
    assert norm.num_batches_tracked == 10
    assert validation_losses(result.stdout) == [pytest.approx(loss(model, **held).item(), rel=1e-4)]


def test_frozen_weights_can_be_left_out_of_both_files(shell):
    shell("opt model.sgp --passes \"Backward(freeze='*.weight'), Sgd(0.1)\" -o biases.sgp")
    line = "train biases.sgp --data data.npz --checkpoint run --no-frozen --device cpu"
    shell(line)
    assert "resuming" in shell(f"{line} --epochs 2").stdout
    weights = load_file("run/model.safetensors")
    assert weights.keys() == {key for key in Tiny().state_dict() if "weight" not in key}
    assert not [name for name in read_checkpoint("run") if "weight" in name]
    shell("opt model.sgp --state run -o tuned.sgp")
    found = sg.Executor(sg.load("tuned.sgp"), device="cpu").state_dict()
    torch.testing.assert_close(found, Tiny().state_dict() | weights)
    tiny_forward().with_state({"norm.weight": torch.ones(4)}).save("other.sgp")
    shell.refuses("opt other.sgp --state run -o tuned.sgp", "other values of 'norm.weight'")


def test_data_that_ruins_the_statistics_leaves_the_checkpoint(shell):
    shell('opt model.sgp --passes "Backward(), Sgd(0.1)" -o plain.sgp')
    line = "train plain.sgp --checkpoint run --device cpu --data"
    shell(f"{line} data.npz")
    before, data = read_checkpoint("run"), {name: x.numpy() for name, x in tiny_batch(26).items()}
    data["x"][7, 1] = 1e30
    numpy.savez("huge.npz", **data)
    result = CliRunner().invoke(app, f"{line} huge.npz --epochs 2".split())
    assert result.exit_code == 2 or read_checkpoint("run")["@step"] > before["@step"]
    assert all(x.isfinite().all() for n, x in read_checkpoint("run").items() if "@" not in n)
