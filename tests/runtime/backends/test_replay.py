"""Batches of any shape replay the graphs of their packed length. On a CPU those are imitated."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.backends.compiled import backend, cuda_graphs, replay
from tests.passes.padding.batches import (
    ANY_SHAPE,
    KINDS,
    Model,
    attending_as_kernels_do,
    own_labels,
    padded,
    skipping_for_any_shape,
)
from tests.support.lowering import without_inductor

BATCHES = [padded(kind, 2 + n % 3, 24 - n) for n, kind in enumerate(KINDS * 2)]


class Imitation(TorchDispatchMode):
    """Like a CUDA graph, it repeats its calls on the memory that they first had."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        found = op(*args, **kwargs or {})
        if not (op.is_view or "empty" in op.name()):
            self.calls.append((op, args, kwargs or {}, found))
        return found

    def replay(self):
        for op, args, kwargs, found in self.calls:
            for old, new in zip(tree_leaves(found), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


def with_imitated_graphs(program, monkeypatch):
    exe = sg.Executor(program, device="cpu")
    state = exe._storage.tensors

    def capture(function, *_):
        before = {name: x.clone() for name, x in state.items()}
        with Imitation() as graph:
            results = function()
        for name, x in before.items():
            state[name].copy_(x)
        return graph, results

    def zeros_like(*args, **kwargs):  # an imitation runs as it records, and needs valid indices
        with _disable_current_modes():
            return torch.zeros_like(*args, **kwargs)

    monkeypatch.setattr(torch, "empty_like", zeros_like)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr(cuda_graphs, "_capture_stream", mock.Mock)
    monkeypatch.setattr(replay, "capture", capture)
    monkeypatch.setattr(replay, "unowned", lambda x: x)
    exe._backend = backend.CompiledBackend(exe._body, exe._storage, generalize=True)
    exe._backend.graphs = cuda_graphs.GraphCache(exe._storage.guard.begin_writing, ["tokens"])
    return exe


def by_row(model, labels, **batch):
    """The loss unpacks its tokens, and a value of each is fetched."""
    logits = model.head(model(**batch)).flatten(0, 1)
    losses = F.cross_entropy(logits, labels.flatten(), reduction="none").view(labels.shape)
    return {"loss": losses.sum(1).log1p().mean(), "losses": losses[:, 1:], "labels": labels}


def assert_follows_reference(exe, batches, fetch):
    reference = sg.Executor(exe.program, device=exe.device, backend="reference")
    runs = [[each.run(batch, fetch) for batch in batches] for each in (exe, reference)]
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(exe.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "fetch", "graphs"),
    [(own_labels, ["loss"], 1), (by_row, ["loss", "losses", "labels"], 2)],
)
def test_shapes_that_never_recur_replay_graphs(fn, fetch, graphs, monkeypatch):
    program = skipping_for_any_shape(Model(), fn).apply(P.Sgd(0.1), P.FuseOptimizer())
    with without_inductor(), attending_as_kernels_do():
        exe = with_imitated_graphs(program, monkeypatch)
        with mock.patch.object(
            replay.Replay, "run", autospec=True, side_effect=replay.Replay.run
        ) as run:
            assert_follows_reference(exe, BATCHES, fetch)
    ((code,),) = exe._backend.lowered.values()
    assert run.call_count == len(BATCHES) - 1
    assert sum(piece.is_captured for piece in code.pieces) == graphs


@pytest.mark.slow
def test_layers_that_depend_on_the_shape_are_captured_for_each(monkeypatch):
    model = Model()
    for _ in range(3):  # torch's attention reads the rows in each layer
        model.layers.extend(Model().layers)
    program = skipping_for_any_shape(model, own_labels).apply(P.Sgd(0.1))
    with without_inductor():
        exe = with_imitated_graphs(program, monkeypatch)
        assert_follows_reference(exe, BATCHES[:3] * 2, ["loss"])
    ((code,),) = exe._backend.lowered.values()
    assert not code.uncaptured_dims and len(exe._backend.graphs._captured) == 3


def on_two_ranks():
    """One rank's shapes never recur, and the other's counts decide the packed length."""
    torch.manual_seed(0)
    model, rank = Model(), torch.distributed.get_rank()
    forward = sg.export(model, padded(), fn=own_labels, dynamic=ANY_SHAPE, check=False)
    program = forward.apply(*P.training(P.Sgd(0.1), precision="bf16"))
    batches = [padded("none", 4, 20) if rank else padded("left", 3, 24 - n) for n in range(6)]
    exe, reference = (sg.Executor(program, backend=name) for name in ("auto", "reference"))
    for each in (exe, reference):
        for batch in batches:
            each.run(batch)
    torch.testing.assert_close(exe.state_dict(), reference.state_dict(), rtol=0, atol=5e-3)
    return len(exe._backend.graphs._captured)


@pytest.mark.gpu
def test_ranks_with_their_own_shapes_capture_together(on_ranks):
    assert on_ranks(2, on_two_ranks, backend="nccl", timeout=200) == [1, 1]
