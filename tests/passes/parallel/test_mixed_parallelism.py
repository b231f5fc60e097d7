"""A transformer with a mixture of experts, on expert, tensor and data ranks at once."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import assert_identical, error_of, state
from tests.support.moe import export_fixed, mixture

WORDS, WIDTH, STEPS = 21, 16, 4
LAYOUTS = {
    "experts": ((P.ExpertParallel(2),), 2),
    "tensor": ((P.TensorParallel(2),), 1),
    "experts-tensor": ((P.ExpertParallel(2), P.TensorParallel(2)), 2),
    "tensor-experts": ((P.TensorParallel(2, skip=["moe.experts.*"]), P.ExpertParallel(2)), 2),
}  # the passes, and the number of data ranks


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.moe = mixture(WIDTH, capacity_factor=1.0)
        self.register_buffer("rounding", torch.zeros(WIDTH))

    def forward(self, ids):
        x = self.words(ids) / 4
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        y, aux, load, _ = self.moe(self.norm(x) + self.rounding, counts=True)
        logits = F.linear(x + y, self.words.weight)
        loss = F.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten()) + 0.1 * aux
        return {"loss": loss, "load": load, "logits": logits}


def model():
    torch.manual_seed(3)
    return Model()


def batch(step, share=0, rows=4):
    generator = torch.Generator().manual_seed(100 * share + step)
    return {"ids": torch.randint(WORDS, (rows, 6), generator=generator)}


@functools.cache
def forward():
    return export_fixed(model(), batch(0), lambda model, ids: model(ids))


@functools.cache
def training(layout, precision="fp32"):
    recipe = P.training(P.AdamW(0.01, eps=1e-3), precision=precision, max_norm=0.5)
    return forward().apply(*LAYOUTS[layout][0], *recipe)


def ranks_of(layout):
    return 2 ** len(LAYOUTS[layout][0])


def trained_eagerly(shares):
    eager = model()
    optimizer = torch.optim.AdamW(eager.parameters(), 0.01, eps=1e-3)
    for step in range(STEPS):
        optimizer.zero_grad()
        for share in range(shares):
            (eager(**batch(step, share))["loss"] / shares).backward()
        assert torch.nn.utils.clip_grad_norm_(eager.parameters(), 0.5) > 0.5
        optimizer.step()
    return eager.state_dict()


def trained(program, device, backend, folder):
    exe = sg.Executor(program, device=device, backend=backend)
    for step in range(STEPS):
        exe.run(batch(step, exe.data_rank))
    exe.save(folder)
    return {n: x.cpu() for n, x in exe.state_dict().items()}, dict(exe._storage.context.kernels)


def assert_trains_as_eager(on_ranks, folder, layout, precision, device, backend):
    program, transport = training(layout, precision), "nccl" if device == "cuda" else "gloo"
    found = on_ranks(ranks_of(layout), trained, program, device, backend, folder, backend=transport)
    (weights, kernels), reader = found[0], sg.Executor(forward(), device="cpu")
    reader.load(folder)
    assert_identical([own for own, _ in found], [reader.state_dict()] * len(found))
    before, expected = model().state_dict(), trained_eagerly(LAYOUTS[layout][1])
    changed = (name for name in expected if name != "rounding")
    errors = {
        n: (weights[n] - expected[n]).norm() / (expected[n] - before[n]).norm() for n in changed
    }
    print(f"FIGURE {layout}, {precision}: the updates differ by {max(errors.values()):.1e}")
    # In half precision a few tokens choose other experts.
    assert max(errors.values()) < (1e-3 if precision == "fp32" else 0.15), errors
    return kernels


@pytest.mark.quick(1)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_equals_eager(on_ranks, tmp_path, layout):
    assert_trains_as_eager(on_ranks, tmp_path, layout, "fp32", "cpu", "reference")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["experts", "experts-tensor"])
def test_sharded_parameters_on_four_ranks_equal_eager(on_ranks, tmp_path, layout):
    program = training(layout).apply(P.ShardParameters())
    assert "whole" not in program.history[-1]
    weights, _ = on_ranks(4, trained, program, "cpu", "lowered", tmp_path)[-1]
    expected = trained_eagerly(8 // ranks_of(layout))
    torch.testing.assert_close(weights, dict(expected), atol=2e-5, rtol=0)


def merged(program):
    """Each update merges two shares of the data from each of two data ranks."""
    exe = sg.Executor(program, device="cpu")
    for step in range(STEPS):
        for half in range(2):
            exe.run(batch(step, 2 * half + exe.data_rank))
    return exe.state_dict()


@pytest.mark.slow
def test_merged_gradients_are_sharded_beside_experts(on_ranks):
    options = {"precision": "fp32", "max_norm": 0.5, "merge_steps": 2, "shard_parameters": True}
    program = forward().apply(P.ExpertParallel(2), *P.training(P.AdamW(0.01, eps=1e-3), **options))
    assert "whole" not in program.history[-1] and "unfused" not in program.history[-2]
    weights = on_ranks(2, merged, program)[-1]
    torch.testing.assert_close(weights, dict(trained_eagerly(4)), atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["experts", "experts-tensor"])
def test_compiled_gloo_ranks_equal_eager(on_ranks, tmp_path, layout):
    assert_trains_as_eager(on_ranks, tmp_path, layout, "fp32", "cpu", "compiled")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "precision"), [("experts", "fp32"), ("experts", "bf16"), ("experts-tensor", "fp32")]
)
def test_nccl_ranks_in_a_cuda_graph_equal_eager(on_ranks, tmp_path, layout, precision):
    kernels = assert_trains_as_eager(on_ranks, tmp_path, layout, precision, "cuda", "compiled")
    assert kernels["CUDA graph"] == "yes"
    assert kernels["fused_moe_route_dispatch"] == "CUDA kernel"


def handed_on(programs, folder):
    """Each program loads what the one before it saved, and trains on."""
    saved = None
    for step, program in enumerate(programs):
        exe = sg.Executor(program, device="cpu")
        if saved:
            exe.load(folder)
            assert_identical(state(exe), saved)
        exe.run(batch(step, exe.data_rank))
        exe.save(folder)
        saved = state(exe)
    return saved["@step"]


@pytest.mark.slow
def test_a_checkpoint_passes_from_any_layout_to_another(on_ranks, tmp_path):
    programs = [training(layout) for layout in ("experts", "tensor", "experts-tensor", "experts")]
    assert on_ranks(4, handed_on, programs, tmp_path) == [4] * 4


def test_the_history_says_that_dealt_out_experts_stay_whole():
    line = training("experts-tensor").history[1]
    assert "columns of qkv.weight with rows of out.weight" in line
    assert "whole: moe.experts.*.0.weight, as ExpertParallel has dealt it out" in line


def rounding_apart(program):
    """The ranks' values differ slightly, as they do when kernels sum in another order."""
    exe = sg.Executor(program, device="cpu")
    exe.scope["moe.gate.weight"] = torch.eye(4, WIDTH) * 1e-6 + 0.1  # all experts nearly tie
    exe._storage.write("rounding", torch.eye(WIDTH)[dist.get_rank() % 2] * 0.1)
    loads = [exe.run(batch(step, exe.data_rank), ["load"])["load"] for step in range(3)]
    return loads, {name: exe.scope[name] for name in exe.scope if name != "rounding"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor", "experts-tensor"])
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_tensor_ranks_that_round_apart_still_route_and_update_alike(on_ranks, layout, fused):
    passes = [P.Backward(), P.GradientMerge(3), P.AllReduce(), P.Lamb(0.01)]
    program = forward().apply(*LAYOUTS[layout][0], *passes, *[P.FuseOptimizer()] * fused)
    found = on_ranks(ranks_of(layout), rounding_apart, program)
    assert found[0][1]["@step"] == 1
    assert_identical(found[::2], found[1::2])


def mistakes(program):
    exe, rank = sg.Executor(program, device="cpu"), dist.get_rank()
    own, last = batch(0, exe.data_rank), rank == 3
    errors = [
        error_of(exe.run, batch(0, rank)),
        error_of(exe.run, batch(0, exe.data_rank, rows=4 + last)),
        error_of(exe.run, own, ["loss", "logits"][: 1 + last]),
        error_of(exe.run, own, ["qkv.weight@GRAD", "out.weight@GRAD"][:: -1 if last else 1]),
    ]
    assert exe.scope["@step"] == 0
    for _ in range(3):  # a report is each rank's own business, and so is the type of a feed
        exe.run({"ids": own["ids"].int()} if last else own, ["loss", "@skipped"][: 1 + last])
    return [*errors, error_of(exe.run, batch(1, 5) if last else batch(1, exe.data_rank))]


@pytest.mark.slow
def test_ranks_that_are_asked_for_different_runs_all_say_so(on_ranks):
    passes = (*LAYOUTS["experts-tensor"][0], P.Backward(), P.AllReduce(), P.Sgd(0.1))
    errors, *others = on_ranks(4, mistakes, sg.export(model(), batch(0)).apply(*passes))
    assert others == [errors] * 3
    expected = [
        "Ranks 0 and 1 are in one tensor group, but their feeds 'ids' differ",
        "2 and 3 are in one tensor group, but their feeds 'ids' have shapes [4, 6] and [5, 6]",
        "Ranks 0 and 3 compute each run together, but they fetch ['loss'] and ['loss', 'logits']",
        "in the same order",
        "Ranks 2 and 3 are in one tensor group, but their feeds 'ids' differ",
    ]
    for error, words in zip(errors, expected, strict=True):
        assert words in error
