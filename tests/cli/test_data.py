import contextlib
import pickle
import random

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import stepgraph as sg
from stepgraph._cli.data import Data, read_arrays
from tests.serialization.program_files import tiny_batch, tiny_forward

X, LABEL = (tensor.numpy() for tensor in tiny_batch(8).values())


class Toucher:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    "save",
    [
        lambda file: numpy.savez(file, x=X.astype("f8"), label=LABEL.astype("i4")),
        lambda file: numpy.savez_compressed(file, x=X.astype("f2"), label=LABEL.astype("u1")),
        lambda file: numpy.savez(file, x=numpy.asfortranarray(X), label=LABEL.astype("f8")),
        lambda file: numpy.savez(file, x=X.astype(">f4"), label=LABEL.astype(">u2")),
        lambda file: numpy.savez(file, x=X, label=LABEL, notes=numpy.array([Toucher()])),
        lambda file: file.write(safetensors.torch.save(tiny_batch(8))),
    ],
    ids=["f8-i4", "compressed", "fortran-float-labels", "big-endian", "extra", "safetensors"],
)
def test_ways_to_save_the_same_data(tmp_path, save):
    with (tmp_path / "data").open("wb") as file:
        save(file)
    batch = Data(tmp_path / "data", tiny_forward(), 4).batch(torch.tensor([7, 0, 2]))
    assert batch["x"].tolist() == X[[7, 0, 2]].tolist()
    assert batch["label"].tolist() == [3, 0, 2]
    assert batch["label"].dtype == torch.int64


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": X, "labels": LABEL}, ["no array 'label'", "did you mean 'labels'"]),
        ({"x": X, "label": LABEL[:7]}, ["uneven", "'x' has 8, 'label' has 7"]),
        ({"x": X, "label": numpy.array([Toucher()] * 8)}, ["'label'", "pickled"]),
        ({"x": X, "label": LABEL.astype(str)}, ["not numbers"]),
        ({"x": X, "label": LABEL + 0.5}, ["'label'", "cannot hold"]),
        ({"x": X, "label": numpy.full(8, 2**64 - 100, "u8")}, ["'label'", "cannot hold"]),
        ({"x": X.astype("f8") * 1e300, "label": LABEL}, ["'x'", "cannot hold"]),
        ({"x": X * numpy.nan, "label": LABEL}, ["NaN in row 0, 1", "every update was skipped"]),
        ({"x": X[:, :3], "label": LABEL}, ["does not fit", "f32[batch,4]"]),
        ({"x": X, "label": LABEL[:, None]}, ["shape [8, 1]"]),
        ({"x": X[:0], "label": LABEL[:0]}, ["no rows"]),
        ({"x": X, "label": LABEL + 4}, ["out of bounds"]),
    ],
)
def test_bad_arrays(shell, arrays, words):
    numpy.savez("bad.npz", **arrays)
    shell.refuses("train train.sgp --data bad.npz --checkpoint run --device cpu", *words)


@pytest.mark.parametrize(
    ("factor", "batch_size", "words"),
    [(-1, 26, ["every update was skipped", "sqrt (test_data"]), (0, 1, ["grad[sqrt] (test_data"])],
    ids=["an epoch of NaN", "too many skips"],
)
def test_a_run_that_stops_for_nan_names_the_op(shell, factor, batch_size, words):
    def loss(model, x):
        return (model(x).square() * factor).sqrt().mean()

    forward = sg.export(nn.Linear(4, 2), {"x": torch.tensor(X)}, fn=loss)
    forward.apply(sg.passes.Backward(), sg.passes.Sgd(0.1)).save("nan.sgp")
    line = f"train nan.sgp --data data.npz --batch-size {batch_size} --device cpu"
    shell.refuses(line, "In the last batch, ", *words)


def test_bad_files(shell):
    whole = (shell.folder / "data.npz").read_bytes()
    flipped = bytearray(whole)
    flipped[300] ^= 1
    torch.save(Toucher(), "torch.pt")
    for name, content, word in [
        ("empty", b"", "is empty"),
        ("cut", whole[:-30], "cut short"),
        ("flipped", flipped, "CRC"),
        ("cut.safetensors", safetensors.torch.save(tiny_batch())[:-3], "cut short"),
        ("pickle", pickle.dumps(Toucher()), "neither"),
        ("table.csv", b"x,label\n1,2\n", "neither"),
        ("torch.pt", (shell.folder / "torch.pt").read_bytes(), "pickles"),
    ]:
        (shell.folder / name).write_bytes(content)
        shell.refuses(f"compare train.sgp --data {name}", name, word)
    shell.refuses("train train.sgp --data date.npz", "did you mean 'data.npz'")


def test_a_scalar_feed_goes_whole_into_every_batch(tmp_path):
    example = {"heat": torch.tensor(1.0), "x": torch.ones(2, 4)}
    program = sg.export(nn.Linear(4, 2), example, fn=lambda model, heat, x: model(x) / heat)
    numpy.savez(tmp_path / "data.npz", heat=0.5, x=X)
    batches = Data(tmp_path / "data.npz", program, 3).first_batches(5)
    assert [(float(batch["heat"]), len(batch["x"])) for batch in batches] == [(0.5, 3)] * 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [numpy.savez, numpy.savez_compressed])
def test_damaged_archives_never_give_other_numbers(tmp_path, save):
    save(path := tmp_path / "data.npz", x=X, label=LABEL)
    whole, draw = path.read_bytes(), random.Random(0)
    for _ in range(400):
        changed = bytearray(whole)
        changed[draw.randrange(len(whole))] = draw.randrange(256)
        path.write_bytes(changed)
        with contextlib.suppress(sg.StepgraphError):
            found = read_arrays(path, ["x", "label"])
            assert (found["x"].tolist(), found["label"].tolist()) == (X.tolist(), LABEL.tolist())
