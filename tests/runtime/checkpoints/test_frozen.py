"""`frozen=False` leaves out what does not train, and a load checks that it is the same."""

import functools

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._ir.types import TensorType
from stepgraph._runtime.checkpoints import digests
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from tests.support.distributed import error_of

BATCH = {"x": torch.arange(32.0).view(4, 8).sin()}
CHANGING = {"3.running_mean", "3.running_var", "3.num_batches_tracked", "4.weight", "4.bias"}


@functools.cache
def forward():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)]
    model = nn.Sequential(*layers).requires_grad_(False)
    model[4].requires_grad_(True)
    return sg.export(model, BATCH, fn=lambda model, x: model(x).square().mean())


def trainer(*first, device="cpu"):
    program = forward().apply(*first, *P.training(P.AdamW(0.1), precision="fp32"))
    return sg.Executor(program, device=device)


def train_and_save(folder, *first, device="cpu"):
    exe = trainer(*first, device=device)
    exe.run(BATCH)
    exe.save(folder, frozen=False)
    exe.run(BATCH)
    return exe.state_dict()


def test_the_state_dict_has_what_runs_change():
    assert trainer().state_dict(frozen=False).keys() == CHANGING
    assert sg.Executor(forward(), device="cpu").state_dict(frozen=False).keys() == CHANGING


def test_a_run_resumes_on_the_cpu_without_its_frozen_weights(tmp_path, device):
    expected, exe = train_and_save(tmp_path, device=device), trainer()
    assert {name for name in read_checkpoint(tmp_path) if "@" not in name} == CHANGING
    exe.load(tmp_path)
    exe.run(BATCH)
    torch.testing.assert_close(exe.state_dict(), expected, check_device=False, atol=1e-4, rtol=0)
    sg.Executor(forward(), device="cpu").load(tmp_path)


def test_the_digest_does_not_depend_on_sharding(on_ranks, tmp_path):
    expected, exe = on_ranks(2, train_and_save, tmp_path, P.TensorParallel(2))[0], trainer()
    exe.load(tmp_path)
    exe.run(BATCH)
    torch.testing.assert_close(exe.state_dict(), expected)


def test_other_frozen_weights_are_refused_before_state_changes(tmp_path):
    train_and_save(tmp_path)
    exe = trainer()
    exe.scope["2.weight"] = exe.scope["2.weight"].flip(0)
    before = dict(exe.scope)
    assert "beside other values of '2.weight'" in error_of(exe.load, tmp_path)
    torch.testing.assert_close(dict(exe.scope), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
def test_a_digest_changes_with_any_element_and_not_with_the_blocks(monkeypatch, dtype):
    def of(values):
        return digests.digest(Variable("x", TensorType.of(values), Kind.BUFFER), values)

    whole = [of(row) for row in torch.cat([torch.eye(13), torch.zeros(1, 13)]).to(dtype)]
    assert len({*whole, of(torch.zeros(0, dtype=dtype)), of(torch.zeros((), dtype=dtype))}) == 16
    monkeypatch.setattr(digests, "_BLOCK", 2)
    assert [of(row) for row in torch.eye(13).to(dtype)] == whole[:13]


def test_the_digest_is_the_one_that_checkpoints_hold():
    """Worked out with Python's integers, as docs/checkpoints.md gives it."""
    values, total = torch.tensor([7, -2, 0], dtype=torch.int32), 0
    for position, word in enumerate(values.tolist(), 1):
        z = (word + position * 0x9E3779B97F4A7C15) % 2**64
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            z = (z ^ z >> 32) * factor % 2**64
        total += z
    found = digests.digest(Variable("x", TensorType.of(values), Kind.BUFFER), values)
    assert found == f"int32[3]:{total % 2**64:016x}"
