"""A checkpoint has everything that the next step reads, whoever wrote it and whoever reads it."""

import json
import pathlib

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.checkpoints import saving
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from tests.support.distributed import (
    Average,
    Momentum,
    assert_identical,
    batch,
    error_of,
    forward,
    lasting,
    net,
    program,
    rank,
    state,
    train,
)
from tests.support.models import export_holder

VERSION_1 = pathlib.Path(__file__).parents[2] / "data" / "checkpoint_v1"
EVERYTHING = {"merge": 2, "dropout": 0.3, "batch_norm": True, "extra": (Average(),)}


def executor(**options):
    return sg.Executor(program(**options), device="cpu")


def straight(folder, stop, options):
    torch.manual_seed(rank())
    exe = executor(**options)
    exe.scope["@lr"] = 0.01
    train(exe, range(stop))
    exe.save(folder, {"step": stop})
    return train(exe, range(stop, 10)), state(exe), torch.rand(3)


def resumed(folder, options):
    exe = executor(**options)
    train(exe, [99])  # all that this leaves must go
    return train(exe, range(exe.load(folder)["step"], 10)), state(exe), torch.rand(3)


@pytest.mark.quick(2)
@pytest.mark.parametrize("stop", [4, 5], ids=["between-updates", "mid-merge"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resume_in_another_process_is_bit_equal(on_ranks, tmp_path, precision, stop):
    options = {"precision": precision, **EVERYTHING}
    expected = straight(tmp_path, stop, options)
    (actual,) = on_ranks(1, resumed, tmp_path, options)
    assert_identical(actual, expected)
    assert actual[1]["@step"] == 5 and actual[1]["@lr"] == 0.01
    assert {actual[1][f"first.weight{s}"].dtype for s in ("", "@m", "@v")} == {torch.float32}


@pytest.mark.quick(1)
@pytest.mark.parametrize("stop", [4, 5], ids=["between-updates", "mid-merge"])
def test_a_resume_on_the_same_ranks_is_bit_equal_on_each(on_ranks, tmp_path, stop):
    options = {"precision": "fp16", **EVERYTHING}
    expected = on_ranks(2, straight, tmp_path, stop, options)
    assert_identical(on_ranks(2, resumed, tmp_path, options), expected)
    assert not torch.equal(*(each[1]["norm.running_mean"] for each in expected))


def train_and_save(folder, options, steps=4):
    saving.CHUNK_ELEMENTS, saving.FILE_BYTES, usual = (
        50,
        2000,
        (saving.CHUNK_ELEMENTS, saving.FILE_BYTES),
    )
    try:
        exe = executor(**options)
        train(exe, range(steps))
        exe.save(folder)
    finally:
        saving.CHUNK_ELEMENTS, saving.FILE_BYTES = usual
    return state(exe)


def load(folder, options):
    exe = executor(**options)
    exe.load(folder)
    return state(exe), train(exe, [7])


@pytest.mark.slow
def test_any_ranks_merge_and_fusion_get_every_moment(on_ranks, tmp_path):
    same = {"precision": "bf16", "extra": (Average(),)}
    saved = lasting(on_ranks(2, train_and_save, tmp_path, {"merge": 2, **same})[0])
    assert saved["first.weight@v"].count_nonzero() == 5 * 37
    assert_identical(read_checkpoint(tmp_path), saved)
    unfused = executor(fused=False, **same)
    for name, value in saved.items():
        unfused.scope[name] = value
    loss = train(unfused, [7])[0]
    for ranks, options in [
        (1, {}),
        (1, {"fused": False}),
        (3, {"merge": 3}),
        (4, {"group_size": 2}),
    ]:
        results = on_ranks(ranks, load, tmp_path, options | same)
        for loaded, _ in results:
            assert_identical(lasting(loaded), saved)
        # The forward reads the half-precision copies, which no checkpoint holds.
        assert sum(losses[0] for _, losses in results) / ranks == pytest.approx(loss, rel=1e-5)


def test_an_unfused_checkpoint_opens_sharded(on_ranks, tmp_path):
    saved = train_and_save(tmp_path, {"fused": False})
    assert_identical(on_ranks(3, load, tmp_path, {})[2][0], saved)


@pytest.mark.slow
def test_other_ranks_get_rank_zeros_batch_statistics(on_ranks, tmp_path):
    saved = on_ranks(2, train_and_save, tmp_path, {"batch_norm": True})
    for loaded, _ in on_ranks(3, load, tmp_path, {"batch_norm": True}):
        assert_identical(loaded, saved[0])


def with_own_state(merge):
    passes = P.Backward(), Momentum(), P.GradientMerge(merge), P.AllReduce(), P.Sgd(0.1)
    return sg.Executor(forward().apply(*passes), device="cpu")


def own_state_round_trip(folder):
    exe, other = with_own_state(1), with_own_state(2)
    train(exe, range(2))
    exe.save(folder)
    other.load(folder)
    reordered = forward().apply(P.Backward(), P.AllReduce(), Momentum(), P.Sgd(0.1))
    assert "saved its own value" in error_of(sg.Executor(reordered, device="cpu").load, folder)
    return exe.scope["last.bias@trace"], other.scope["last.bias@trace"], state(other)


def test_a_passs_per_rank_state_returns_to_its_rank_or_is_refused(on_ranks, tmp_path):
    first, second = on_ranks(2, own_state_round_trip, tmp_path)
    assert not torch.equal(first[0], second[0])
    for saved, loaded, everything in (first, second):
        assert_identical(loaded, saved)
        assert_identical(everything["last.bias@trace@kept"], saved)
    assert "Each of 2 ranks saved its own value" in error_of(with_own_state(1).load, tmp_path)


def test_half_a_merge_is_refused_where_it_cannot_go_on(on_ranks, tmp_path):
    saved = train_and_save(tmp_path, {"merge": 3}, steps=4)
    assert_identical(load(tmp_path, {"merge": 3, "fused": False})[0], saved)
    assert "half a merge: 1 of 3 runs" in error_of(load, tmp_path, {"merge": 2})
    assert "half a merge" in on_ranks(2, error_of, load, tmp_path, {"merge": 3})[1]


class ChannelsLast(sg.Pass):
    def rewrite(self, draft):
        draft.update_variable("weight", order=(0, 2, 3, 1))


def convolution(*layout):
    model, example = nn.Conv2d(3, 5, 3), {"x": torch.ones(2, 3, 4, 4)}
    exported = sg.export(model, example, fn=lambda m, x: m(x).square().mean())
    passes = *layout, P.Backward(), P.AllReduce(), P.Adam(0.1), P.FuseOptimizer()
    return sg.Executor(exported.apply(*passes), device="cpu")


def between_orders(folder, on_writer):
    ordered, plain = convolution(ChannelsLast()), convolution()
    assert ordered._body.variables["weight@m"].order
    writer, reader = (ordered, plain) if on_writer else (plain, ordered)
    writer.run({"x": torch.randn(2, 3, 4, 4)})
    writer.save(folder)
    reader.load(folder)
    assert_identical(state(reader), state(writer))


@pytest.mark.parametrize("on_writer", [True, False])
def test_the_order_in_memory_may_differ(on_ranks, tmp_path, on_writer):
    on_ranks(2, between_orders, tmp_path, on_writer)


class Blocked(nn.Module):
    """A padded, tied embedding, and a weight whose parts are not contiguous in the whole."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.up, self.down = nn.Linear(6, 24), nn.Linear(12, 6)

    def forward(self, ids):
        gate, value = self.up(self.embedding(ids)).chunk(2, -1)
        return F.cross_entropy(F.linear(self.down(gate.tanh() * value), self.embedding.weight), ids)


def with_tensor_ranks(size, folder, saving):
    exported = sg.export(Blocked(), {"ids": torch.arange(11)})
    passes = P.Backward(), P.AllReduce(), P.Lamb(0.1), P.FuseOptimizer()
    split = exported.apply(*[P.TensorParallel(size)] * (size > 1), *passes)
    exe = sg.Executor(split, device="cpu")
    assert size == 1 or all(
        exe._body.variables[f"{n}.weight@m"].split_axis for n in ("up", "embedding")
    )
    if saving:
        exe.run({"ids": torch.arange(11)})
        exe.save(folder)
    else:
        exe.load(folder)
    return state(exe), exe.run({"ids": torch.arange(11)})["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("writers", [(4, 2), (1, 1)], ids=["split", "whole"])
def test_any_tensor_parallel_size_reads_any_other(on_ranks, tmp_path, writers):
    ranks, size = writers
    saved, loss = on_ranks(ranks, with_tensor_ranks, size, tmp_path, True)[0]
    assert_identical(read_checkpoint(tmp_path), saved)
    for ranks, size in [(1, 1), (2, 2), (3, 3)]:
        for loaded, next_loss in on_ranks(ranks, with_tensor_ranks, size, tmp_path, False):
            assert_identical(loaded, saved)
            torch.testing.assert_close(next_loss, loss)


def test_empty_scalar_and_frozen_tensors_are_kept(tmp_path):
    def make():
        tensors = {"none": torch.ones(0, 3), "one": torch.randn(()), "frozen": torch.randn(2)}
        passes = P.Backward(freeze=["frozen"]), P.Lamb(0.1), P.FuseOptimizer()
        return sg.Executor(export_holder(tensors).apply(*passes), device="cpu")

    writer, reader = make(), make()
    writer.run({"x": torch.ones(2)})
    writer.save(tmp_path)
    reader.load(tmp_path)
    assert_identical(state(reader), state(writer))


def test_executors_that_share_a_scope_agree_after_a_load(tmp_path):
    saved = train_and_save(tmp_path, {})
    exe = executor()
    evaluator = sg.Executor(forward(), device="cpu", scope=exe.scope)
    train(exe, [1])
    evaluator.run(batch(0))
    assert "has no place for" in error_of(evaluator.load, tmp_path)
    exe.load(tmp_path)
    model = net()
    model.load_state_dict({name: saved[name] for name in model.state_dict()})
    torch.testing.assert_close(evaluator.run(batch(0))["loss"], model(**batch(0))["loss"])


def test_a_forward_program_takes_the_weights_of_a_training_checkpoint(tmp_path):
    saved = train_and_save(tmp_path, {"merge": 3})
    exe = sg.Executor(forward(), device="cpu")
    exe.load(tmp_path)
    assert_identical(exe.state_dict(), {name: saved[name] for name in net().state_dict()})


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ({"precision": "fp16"}, {}, "holds '@loss_scale'"),
        ({}, {"extra": (Average(),)}, "lacks 'first.weight@average'"),
        ({}, {"width": 36}, r"'first.weight' is torch.float32 \[37, 5\] in the checkpoint"),
    ],
)
def test_state_without_a_counterpart_is_refused(tmp_path, saved, loading, message):
    train_and_save(tmp_path, saved)
    exe = executor(**loading)
    before = state(exe)
    with pytest.raises(sg.StepgraphError, match=message):
        exe.load(tmp_path)
    assert_identical(state(exe), before)


@pytest.mark.parametrize("extra", [{"t": torch.ones(1)}, [{1: "a"}], {"s": {1}}])
def test_an_extra_that_would_not_come_back_is_refused(tmp_path, extra):
    with pytest.raises(sg.StepgraphError, match="extra cannot be stored"):
        executor().save(tmp_path / "new", extra)
    assert not list(tmp_path.iterdir())


def version_1_program():
    model = nn.Sequential(nn.Linear(5, 20), nn.BatchNorm1d(20), nn.Linear(20, 3))
    exported = sg.export(model, batch(0), fn=lambda m, x, label: F.cross_entropy(m(x), label))
    return exported.apply(P.Backward(), P.AllReduce(), P.Adam(0.01), P.FuseOptimizer())


def test_a_checkpoint_of_version_1_still_loads():
    """Two ranks wrote it. `expected.safetensors` is what rank 0's scope held."""
    assert json.loads((VERSION_1 / "manifest.json").read_text())["version"] == 1
    exe = sg.Executor(version_1_program(), device="cpu")
    assert exe.load(VERSION_1) == {"epoch": 3}
    expected = safetensors.torch.load_file(VERSION_1 / "expected.safetensors")
    assert_identical({name: exe.scope[name] for name in expected}, expected)
    assert expected["@step"] == 3 and expected["0.weight@v"].all()
