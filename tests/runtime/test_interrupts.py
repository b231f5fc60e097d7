"""Wherever a signal or an interrupt meets a run, `save` writes a whole step or refuses."""

import itertools
import signal
from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import error_of
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import assert_same_bits, state_of


class AtOp(TorchDispatchMode):
    def __init__(self, index, action):
        super().__init__()
        self._index, self._action, self._count = index, action, itertools.count()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if next(self._count) == self._index:
            self._action()
        return op(*args, **kwargs or {})


@pytest.fixture(scope="module")
def program():
    passes = P.Backward(), P.GradientMerge(2), P.Sgd(0.1, momentum=0.9), P.FuseOptimizer()
    return sg.export(Mlp(), mlp_batch()).apply(*passes)


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def outcomes(program, action, folder):
    """Interrupts the run that updates at every 17th op, and holds each save to a whole step."""
    exe, batch, found = sg.Executor(program, device="cpu"), mlp_batch(), Counter()
    exe.run(batch), exe.save(folder / "start")
    states = {"before": state_of(exe)}
    exe.run(batch)
    states["after"] = state_of(exe)
    for index in itertools.count(0, 17):
        exe.load(folder / "start")
        try:
            with AtOp(index, action):
                exe.run(batch)
            return found
        except KeyboardInterrupt:
            pass
        if "not usable" in error_of(exe.save, folder / "saved"):
            found["refused"] += 1
            continue
        exe.load(folder / "saved")
        found[step := "before" if exe.scope._merged_runs else "after"] += 1
        assert_same_bits(state_of(exe), states[step])


def test_ctrl_c_lets_the_step_finish(program, handle, tmp_path):
    found = outcomes(program, lambda: signal.raise_signal(signal.SIGINT), tmp_path)
    assert found["after"] > 5 and not found["refused"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_stops_it_and_a_torn_state_is_not_saved(program, handle, tmp_path):
    def twice():
        signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)

    found = outcomes(program, twice, tmp_path)
    assert found["before"] and found["refused"]


def test_a_handler_that_saves_finds_a_whole_step(program, handle, tmp_path):
    exe, resumed = (sg.Executor(program, device="cpu") for _ in range(2))
    handle(signal.SIGTERM, lambda *_: exe.save(tmp_path / "saved"))
    with AtOp(20, lambda: signal.raise_signal(signal.SIGTERM)):
        exe.run(mlp_batch())
    resumed.load(tmp_path / "saved")
    assert_same_bits(state_of(resumed), state_of(exe))


def test_a_save_from_the_middle_of_a_run_is_refused(program, tmp_path):
    exe, errors = sg.Executor(program, device="cpu"), []
    with AtOp(20, lambda: errors.append(error_of(exe.save, tmp_path))):
        exe.run(mlp_batch())
    assert "the middle of another" in errors[0]
