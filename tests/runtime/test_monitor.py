"""What only the device knows of a run becomes an error on the host, without a wait."""

import gc
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.backends import ReferenceBackend
from tests.support.distributed import error_of, rank

GOOD, NAN = {"x": torch.ones(2, 4)}, {"x": torch.full((2, 4), torch.nan)}
ZERO, NEGATIVE = {"x": torch.zeros(2, 4)}, {"x": -torch.ones(2, 4)}


def lengths(*passes):
    """The loss is finite for a row of zeros, and its gradient is not."""
    model = nn.Linear(4, 4, bias=False)
    forward = sg.export(model, GOOD, fn=lambda model, x: model(x).square().sum(1).sqrt().mean())
    return forward.apply(*passes, P.AllReduce(), P.Sgd(1e-4))


def first_error(exe, feeds):
    """The number of the run that raises, and what it says."""
    for number, feed in enumerate(feeds, 1):
        if (error := error_of(exe.run, feed)) != "no error":
            return number, error
    return None, error_of(exe.state_dict)


@pytest.mark.parametrize(
    ("scale", "pattern", "at", "words"),
    [
        ([], [NAN], 25, ["25 of the last 25 updates", "In 25 of them the loss", "in the data"]),
        ([], [GOOD, GOOD, ZERO], 75, ["of the last 73", "losses were finite", "sqrt"]),
        ([P.LossScale(init=1e37, dynamic=False)], [ZERO], 25, ["lower the static loss scale"]),
        ([P.LossScale(init=16.0)], [NAN, GOOD], 2 * (4 + 25) - 1, ["loss scale is down to 1,"]),
    ],
    ids=["in-a-row", "every-third", "static-scale", "dynamic-scale"],
)
def test_a_run_that_keeps_skipping_stops_and_says_why(scale, pattern, at, words, device):
    exe = sg.Executor(lengths(P.Backward(), *scale), device=device, backend="reference")
    number, error = first_error(exe, pattern * 100)
    assert number == at if device == "cpu" else at < number <= at + 17
    assert all(word in error for word in words), error
    assert first_error(exe, [GOOD] * 3) == (None, "no error")


def test_a_dynamic_scale_may_take_long_to_find_its_level():
    program = lengths(P.Amp("fp16"), P.Backward(), P.LossScale(init=2.0**60, growth_interval=1))
    exe = sg.Executor(program, device="cpu")
    assert first_error(exe, [GOOD] * 120) == (None, "no error")
    assert 10 < exe.scope["@step"] < 120 - 70


def test_rare_skips_are_no_error():
    exe = sg.Executor(lengths(P.Backward()), device="cpu")
    assert first_error(exe, ([GOOD] * 10 + [NAN]) * 27) == (None, "no error")


def test_a_stored_program_stops_too():
    program = sg.load(Path(__file__).parents[1] / "data/runs_v1/users-optimizer/program.sgp")
    example = program._body.example
    feed = {n: x * torch.nan if x.is_floating_point() else x for n, x in example.items()}
    assert (
        "updates were skipped" in first_error(sg.Executor(program, device="cpu"), [feed] * 130)[1]
    )


@dataclass(frozen=True)
class NotNegative(sg.Pass):
    defining = True

    def rewrite(self, draft):
        draft.check(draft.emit(lambda x: x >= 0, draft.read("x")), "An input is negative.")


@pytest.mark.parametrize("backend", ["reference", "onnxruntime"])
def test_a_failed_check_is_an_error_and_trains_nothing(backend, tmp_path):
    lengths(NotNegative(), P.Backward()).save(tmp_path / "program")
    program = sg.load(tmp_path / "program")
    assert "check all, 'An input is negative.'" in str(program)
    exe = sg.Executor(program, device="cpu", backend=backend)
    number, error = first_error(exe, [GOOD, NEGATIVE, GOOD])
    assert number == 2 and "is negative. That was in this executor's run 2" in error
    assert list(exe.run(GOOD)) == ["loss"]
    assert exe.scope["@step"] == 2


@pytest.mark.gpu
def test_a_failure_in_the_last_run_is_not_lost():
    exe = sg.Executor(
        sg.export(nn.Embedding(3, 2), {"input": torch.arange(3)}), backend="reference"
    )
    assert exe.run({"input": [1, 3]})["output"].isnan().all()
    with pytest.warns(RuntimeWarning, match="an index is negative, or not below 3"):
        del exe
        gc.collect()


def test_a_check_belongs_to_the_forward():
    with pytest.raises(sg.StepgraphError, match="belongs to the update"):
        lengths(P.Backward(), NotNegative())


def errors_of_ranks(folder):
    program = lengths(NotNegative(), P.Backward(), P.GradientMerge(2))
    exe, own = sg.Executor(program, device="cpu"), NEGATIVE if rank() else GOOD
    checked = first_error(exe, [own, GOOD])
    exe.run(own)
    saved = error_of(exe.save, folder)
    return checked, saved, int(exe.scope["@step"]), first_error(exe, [ZERO] * 60)[0]


def test_all_ranks_raise_in_one_call_and_a_save_comes_first(on_ranks, tmp_path):
    first, second = on_ranks(2, errors_of_ranks, tmp_path / "saved")
    (number, checked), saved, updates, stopped = first
    assert first == second and (number, updates, stopped) == (2, 0, 50)
    assert "On rank 1: An input is negative" in checked and "run 2" in saved
    assert (tmp_path / "saved" / "manifest.json").exists()


def looking_up(model, ids, label, column):
    logits = model(ids)
    weighted = F.cross_entropy(logits, label, torch.linspace(1, 2, 5, device=logits.device))
    return weighted + logits.gather(1, column[:, None]).mean()


def test_bad_labels_and_ids_neither_wrap_around_nor_end_the_process(device):
    model = nn.Embedding(7, 5)
    good = {"ids": [0, 6, 3], "label": [4, -100, 0], "column": [4, 0, 1]}
    good = {name: torch.tensor(values) for name, values in good.items()}
    program = sg.export(model, good, fn=looking_up).apply(P.Backward(), P.Sgd(1.0))
    assert "GuardIndices: 3 ops" in sg.lower(program, device=device).history
    exe = sg.Executor(program, device=device, backend="compiled")
    if device == "cpu":  # the guards are in the program by now, and compiling takes seconds
        exe._backend = ReferenceBackend(exe._storage)
    for name, value, words in [
        ("ids", 7, "embedding .* an index is negative, or not below 7"),
        ("ids", -1, "embedding"),
        ("label", -1, "cross_entropy .* a label is negative, or not below 5"),
        ("column", 5, "gather"),
    ]:
        with pytest.raises(sg.StepgraphError, match=words):
            assert exe.run(good | {name: torch.full((3,), value)})["loss"].isnan()
            exe.state_dict()
    loss = looking_up(model, **good)
    loss.backward()
    torch.testing.assert_close(exe.run(good)["loss"].cpu(), loss.detach())
    torch.testing.assert_close(exe.scope["weight"].cpu(), (model.weight - model.weight.grad).data)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize(("rows", "classes"), [(64, 1000), (1024, 2**14)], ids=["cublas", "hopper"])
def test_a_label_outside_the_vocabulary_is_an_error_without_a_wait(backend, rows, classes):
    batch = {"x": torch.randn(rows, 64).cuda(), "y": torch.randint(classes, (rows,)).cuda()}
    batch["y"][0] = -100
    forward = sg.export(nn.Linear(64, classes), batch, fn=lambda m, x, y: F.cross_entropy(m(x), y))
    exe = sg.Executor(forward.apply(*P.training(P.Sgd(0.1), precision="bf16")), backend=backend)
    assert first_error(exe, [batch] * 3) == (None, "no error")
    for label in (classes, -1):
        bad, before = batch | {"y": batch["y"].clone()}, exe.state_dict()
        bad["y"][5] = label
        torch.cuda._sleep(10**9)
        exe.run(bad)
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        with pytest.raises(
            sg.StepgraphError, match=r"linear_cross_entropy.* a label is negative, or not below"
        ):
            exe.run(batch)
        torch.testing.assert_close(exe.state_dict(), before, rtol=0, atol=0)
    number, error = first_error(exe, [bad] + [batch] * 20)
    assert number <= 10 and "a label is negative" in error
