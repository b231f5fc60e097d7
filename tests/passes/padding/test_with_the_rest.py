"""A program that skips padding, with other passes, back ends, files and ranks."""

import functools

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.ir import Table
from tests.onnx import files as onnx
from tests.passes.padding.batches import (
    KINDS,
    Model,
    assert_as_eager,
    eager,
    own_labels,
    padded,
    sizes_of,
)
from tests.support.lowering import without_inductor

ALL = padded()["labels"].numel()


@functools.cache
def model():
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return Model()


@functools.cache
def forward():
    return sg.export(model(), padded(), fn=own_labels, check=False)


@functools.cache
def training(*first, **options):
    program = forward().apply(*first, *P.training(P.Sgd(1.0), precision="fp32", **options))
    assert program.op_counts()["pack_tokens"]
    return program


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def assert_one_step(state, batch):
    gradients = eager(model(), own_labels, batch)
    expected = {n: x - gradients[f"{n}@GRAD"] for n, x in model().state_dict().items()}
    torch.testing.assert_close({n: torch.as_tensor(x).cpu() for n, x in state.items()}, expected)


def test_merged_and_recomputed_runs_equal_one_large_batch():
    exe = sg.Executor(training(merge_steps=3, recompute=("layers.*", "norm")), device="cpu")
    batches = [padded("left"), padded("prompts")]
    for batch in batches:
        exe.run(batch)
    exe.flush()
    assert_one_step(exe.state_dict(), joined(batches))


@pytest.mark.slow
def test_all_lengths_share_one_compilation():
    with without_inductor():
        exe = sg.Executor(training(), device="cpu", backend="compiled")
        sizes = sizes_of(exe)
        exe.run(padded())
        assert_one_step(exe.state_dict(), padded())
        for kind in KINDS:
            exe.run(padded(kind, seed=1))
    assert len({each["tokens"] for each in sizes}) > 2
    assert [len(codes) for codes in exe._backend.lowered.values()] == [1]


def test_an_unpadded_batch_moves_no_tokens():
    counts = [
        sg.lower(training(), padded(kind), device="cpu").op_counts() for kind in ("none", "right")
    ]
    assert not counts[0]["index_select"] and counts[1]["index_select"]


def test_a_saved_program_still_skips(tmp_path):
    forward().apply(P.SkipPadding(), P.Backward()).save(tmp_path / "model.sgp")
    loaded = sg.load(tmp_path / "model.sgp")
    assert "size tokens >= count(" in str(loaded)
    assert assert_as_eager(loaded, model(), own_labels, [padded("left")])[0]["tokens"] < ALL


@pytest.mark.slow
def test_an_onnx_file_computes_every_token(tmp_path):
    pytest.importorskip("onnxruntime")
    sg.to_onnx(training(), tmp_path / "step.onnx")
    batch = padded("holes", rows=3)
    found = onnx.run(onnx.session(tmp_path / "step.onnx"), batch)
    assert_one_step({name: found[f"{name}@next"] for name in model().state_dict()}, batch)


def test_too_few_slots_are_an_error_and_no_update():
    exe = sg.Executor(training(), device="cpu")
    exe._sizer.sizes = lambda *_, **__: {"tokens": 8}
    with pytest.raises(sg.StepgraphError, match="after SkipPadding's tokens were counted"):
        exe.run(padded())
    torch.testing.assert_close(exe.state_dict(), model().state_dict())


def test_a_size_cannot_count_draws():
    class Drawn(sg.Pass):
        def rewrite(self, draft):
            draft.table(Table.SIZES)["tokens"] = draft.emit(lambda: torch.rand(ALL) < 0.5)

    with pytest.raises(sg.StepgraphError, match="not known before a run"):
        forward().apply(P.SkipPadding(), Drawn())


def step_on_a_rank(program, batches):
    exe = sg.Executor(program, device="cpu")
    sizes = sizes_of(exe)
    exe.run(batches[exe.data_rank])
    return exe.state_dict(), sizes[0]["tokens"]


@pytest.mark.slow
def test_data_ranks_agree_on_the_size_as_far_as_their_batches_allow(on_ranks):
    for batches, expected in [
        ([padded("prompts"), padded("holes")], [56, 56]),
        ([padded(rows=1), padded("none")], [24, ALL]),
    ]:
        states, sizes = zip(*on_ranks(2, step_on_a_rank, training(), batches), strict=True)
        assert list(sizes) == expected
        assert_one_step(states[1], joined(batches))


def test_tensor_parallel(on_ranks):
    program = training(P.TensorParallel(2))
    assert program.op_counts()["leave_region"] and "all tokens" not in " ".join(program.history)
    for state, size in on_ranks(2, step_on_a_rank, program, [padded("left")]):
        assert size < ALL
        assert_one_step(state, padded("left"))


@pytest.mark.gpu
def test_feeds_on_the_gpu_are_waited_for_only_while_they_are_padded():
    exe = sg.Executor(training(), backend="reference")
    sizes = sizes_of(exe)
    exe.scope["@lr"] = 0.0
    short, full = ({n: x.cuda() for n, x in padded(kind).items()} for kind in ("right", "none"))
    for batch in [short] + [full] * 8 + [short] * 10:
        exe.run(batch)
    assert [each["tokens"] < ALL for each in sizes] == [True] + [False] * 16 + [True] * 2
