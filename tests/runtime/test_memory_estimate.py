"""`sg.estimate_memory`, against sums worked out by hand and against a GPU's allocator."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.dispatch import apply
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph.testing import _op_checks as checks
from tests.ops.table import SAMPLED

ROWS, WIDTH, DEPTH = 512, 64, 6
ACTIVATION, WEIGHT = ROWS * WIDTH * 4, WIDTH * WIDTH * 4


@pytest.fixture(scope="module")
def forward():
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.GELU()) for _ in range(DEPTH))
    feed = {"x": torch.ones(ROWS, WIDTH)}
    return sg.export(nn.Sequential(*blocks), feed, fn=lambda m, x: m(x).mean(), check=False)


def test_the_parts_are_those_worked_out_by_hand(forward):
    estimate = sg.estimate_memory(forward.apply(P.Backward(), P.Adam(0.1), P.FuseOptimizer()))
    parts = estimate.parts
    assert parts["parameters"] == DEPTH * WEIGHT and parts["feeds"] == 2 * ACTIVATION
    assert parts["optimizer state"] == pytest.approx(2 * DEPTH * WEIGHT, abs=64)
    # Each GELU's input and each later layer's, and the first gradient of the backward.
    assert parts["activations"] == (2 * DEPTH - 1) * ACTIVATION
    assert parts["temporaries"] == pytest.approx(ACTIVATION, abs=64)
    assert estimate.peak_bytes == sum(parts.values())
    assert "in grad[gelu] 5.1 " in str(estimate) and "%  activations" in str(estimate)


def test_it_follows_the_sizes_the_ranks_and_recomputation(forward):
    passes = P.Backward(), P.AllReduce(), P.Adam(0.1), P.FuseOptimizer()
    whole = sg.estimate_memory(program := forward.apply(*passes)).parts
    doubled = sg.estimate_memory(program, {"x": torch.ones(2 * ROWS, WIDTH)}).parts
    assert doubled["activations"] == 2 * whole["activations"]
    shared = sg.estimate_memory(program, ranks=4).parts["optimizer state"]
    assert shared == pytest.approx(whole["optimizer state"] / 4, abs=64)
    lean = sg.estimate_memory(forward.apply(passes[0], P.Recompute("?"), *passes[1:])).parts
    assert lean["activations"] == (DEPTH - 1) * ACTIVATION


def test_a_gpus_kernels_are_counted_even_without_one():
    """Plain attention with dropout would keep its scores, and even their mask takes a byte each."""

    def attend(m, x):
        q = m(x).unflatten(-1, (1, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q.sin(), q.cos(), dropout_p=0.1).float().mean()

    forward = sg.export(nn.Linear(64, 64), {"x": torch.ones(1, 4096, 64)}, fn=attend, check=False)
    estimate = sg.estimate_memory(forward.apply(*P.training(P.Sgd(0.1), precision="bf16")))
    assert estimate.parts["activations"] < 4096 * 4096 / 2


@pytest.mark.quick(9)
@pytest.mark.parametrize("op", [op for op in SAMPLED if op.implementations], ids=str)
def test_every_implementation_can_be_traced_for_a_gpu_that_is_not_there(op):
    """One that asks the GPU something new needs an answer in `_ImaginedGpu`."""
    mode, traced = FakeTensorMode(allow_non_fake_inputs=True), set()
    for case in checks.cases(op, torch.device("cpu")):
        call, leaves = case.call(mode.from_tensor)
        with imagining_a_gpu(), mode:
            usable = (each for each in op.implementations if not each.unsupported_reason(call))
            for each in [each for each in usable if each.name not in traced]:
                found = tree_leaves(apply(each.function, call))
                results = [y.sum() for y in found if y.requires_grad]
                assert not results or torch.autograd.grad(results, leaves, allow_unused=True)
                traced.add(each.name)
    assert traced


@pytest.mark.gpu
def test_it_is_within_5_percent_of_the_allocators_peak():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    feed = {"x": torch.randn(32, 512, 512)}
    forward = sg.export(model, feed, fn=lambda m, x: m(x).tanh().mean(), check=False)
    program = forward.apply(*P.training(P.AdamW(1e-4), precision="bf16"))
    gc.collect()
    before, exe = torch.cuda.memory_allocated(), sg.Executor(program)
    exe.run(feed)
    torch.cuda.reset_peak_memory_stats()
    exe.run(feed)
    peak = torch.cuda.max_memory_allocated() - before
    assert sg.estimate_memory(program).peak_bytes == pytest.approx(peak, rel=0.05)
