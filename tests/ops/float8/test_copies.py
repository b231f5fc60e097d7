"""The weights' float8 copies must follow every way in which a weight can change."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.float8.copies import KeepFloat8Copies
from tests.support.lowering import notes


class Block(nn.Module):
    """Two layers that are merged, and one whose weight is stored transposed."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up = nn.Linear(128, 144, bias=False), nn.Linear(128, 144, bias=False)
        self.down = nn.Parameter(torch.randn(144, 128) / 12)
        self.norm = nn.RMSNorm(128)

    def forward(self, x):
        x = self.norm(x)
        return (F.silu(self.gate(x)) * self.up(x) @ self.down - x).square().mean()


FEED = {"x": torch.randn(40, 128, generator=torch.Generator().manual_seed(1))}


@pytest.fixture(scope="module")
def forward():
    return sg.export(Block(), FEED, check=False)


def training(forward, optimizer=None, **options):
    return forward.apply(*P.training(optimizer or P.AdamW(0.02), precision="fp8", **options))


def assert_as_without_copies(work, device):
    found = work()
    with mock.patch.object(KeepFloat8Copies, "rewrite", return_value=""):
        expected = work()
    assert len({round(float(loss), 3) for loss in expected}) >= 4
    torch.testing.assert_close(found, expected, atol=0, rtol=0 if device == "cpu" else 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (P.AdamW(0.02), {"merge_steps": 2}),
        (P.Lamb(0.1, state="int8"), {}),
        (P.Muon(0.1, params=["gate.*", "down"]), {}),
    ],
    ids=["merged", "small-state", "in-two-buckets"],
)
def test_updates_assignments_and_checkpoints(forward, optimizer, options, device, tmp_path):
    program = training(forward, optimizer, **options)

    def work():
        exe = sg.Executor(program, device=device)
        other = sg.Executor(program, device=device, scope=exe.scope, backend="lowered")
        exe.save(tmp_path)
        losses = [exe.run(FEED)["loss"] for _ in range(6)]
        exe.scope["up.weight"] = exe.scope["up.weight"] * 40
        losses += [each.run(FEED)["loss"] for each in (exe, exe, other, other, exe, exe)]
        exe.load(tmp_path)
        return [*losses, exe.run(FEED)["loss"]]

    assert_as_without_copies(work, device)


def test_weights_that_a_train_steps_user_writes(device):
    def work():
        model = Block().to(device)
        start = copy.deepcopy(model.state_dict())
        step = sg.TrainStep(model, torch.optim.SGD(model.parameters(), 1.0), precision="fp8")
        losses = [step(FEED)["loss"] for _ in range(3)]
        model.down.data.mul_(3)
        losses.append(step(FEED)["loss"])
        model.load_state_dict(start)
        return [*losses, step(FEED)["loss"]]

    assert_as_without_copies(work, device)


def on_this_rank(program):
    def work():
        exe = sg.Executor(program, device="cpu", backend="lowered")
        feed = {"x": FEED["x"][exe.data_rank :: exe.data_size]}
        return [exe.run(feed)["loss"] for _ in range(4)]

    assert_as_without_copies(work, "cpu")


@pytest.mark.slow
def test_each_rank_casts_what_the_others_have_updated(forward, on_ranks):
    on_ranks(2, on_this_rank, training(forward))


@dataclasses.dataclass(frozen=True)
class Clamp(sg.Pass):
    defining = True
    phase = sg.Phase.OPTIMIZER

    def rewrite(self, draft):
        draft.assign("down", draft.emit(torch.clamp, draft.read("down"), -0.1, 0.1))


@pytest.mark.slow
def test_which_weights_have_copies(forward):
    def kept(program):
        return notes(sg.lower(program, device="cpu")).get("KeepFloat8Copies")

    assert kept(training(forward)) == "2 weights"
    assert kept(training(forward, freeze=["down"])) == "1 weights"
    *passes, fuse = P.training(P.AdamW(0.02), precision="fp8")
    assert kept(forward.apply(*passes, Clamp(), fuse)) == "1 weights"
    assert not kept(training(forward, shard_parameters=True))
    assert not kept(training(forward, memory=1))
