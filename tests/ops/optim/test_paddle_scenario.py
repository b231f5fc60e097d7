"""The scenario of Paddle's own DistributedFusedLamb test: fused against unfused on a ResNet."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.updates import assert_kernels_ran

RUNS = 6
CLIP, REDUCE = P.ClipByGlobalNorm(0.01), P.AllReduce()
REDUCTIONS = {"no-clip": [REDUCE], "clip-before": [CLIP, REDUCE], "clip-after": [REDUCE, CLIP]}
# Paddle's bound on the parameters; then ours, on each update and moment relative to its norm.
BOUNDS = {"fp32": (1e-7, 1e-3), "fp16": (8e-4, 1e-2), "fp16-half-norm": (1e-3, 1e-2)}


def make_resnet(size):
    from torchvision.models import resnet  # takes seconds, so not while tests are collected

    if size == "resnet18":
        return resnet.resnet18()
    shortcut = nn.Sequential(resnet.conv1x1(4, 12, 2), nn.BatchNorm2d(12))
    stem = nn.Conv2d(3, 4, 7, 2, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 10)
    return nn.Sequential(*stem, resnet.BasicBlock(4, 12, 2, shortcut), *head)


@functools.cache
def forward_program(size):
    torch.manual_seed(0)
    example = {"image": torch.randn(2, 3, 224, 224), "label": torch.tensor([0, 1])}
    program = sg.export(
        make_resnet(size), example, fn=lambda net, image, label: F.cross_entropy(net(image), label)
    )
    assert str(program.feeds["image"]) == "f32[batch,3,224,224]"
    return program


@functools.cache
def pruned_program(size, half):
    if not half:
        return forward_program(size).apply(P.FeedGradients())
    amp = P.Amp("fp16", level="O2", allow=["conv2d", "batch_norm"])
    return forward_program(size).apply(amp, P.FeedGradients(), P.LossScale(init=1.0, dynamic=False))


def train(program, device):
    """The masters before, and the masters and moments after."""
    exe = sg.Executor(program, device=device, backend="reference")
    initial = {name: exe.scope[name] for name in program.parameters}
    generator = torch.Generator(exe.device).manual_seed(1 + exe.data_rank)
    for _ in range(RUNS):
        draw = functools.partial(torch.rand, generator=generator, device=exe.device)
        exe.run({name: draw(fed.shape) for name, fed in program.feeds.items()})
    assert_kernels_ran(exe)
    context = exe._storage.context
    if context.buffers and exe.data_rank == 1:  # some trust ratio must need both ranks
        assert any(
            piece.start for name in context.buffers for piece in context.pieces(name, "data")
        )
    names = [name + suffix for name in initial for suffix in ("", "@m", "@v")]
    return initial, {name: exe.scope[name] for name in (*names, "@step")}


def differences(size, device, precision, reduction, merge):
    """The largest difference of a parameter, and the worst relative one of an update or moment."""
    pruned = pruned_program(size, half=precision != "fp32")
    lamb = P.Lamb(
        1e-3,
        weight_decay=0.1,
        no_decay=list(pruned.parameters)[::4],
        master_norm=precision != "fp16-half-norm",
    )
    merging = P.GradientMerge(merge, avg=False)
    program = pruned.apply(merging, *REDUCTIONS[reduction], lamb, P.FuseOptimizer())
    fused_ops, unfused_ops = program.op_counts(), program.baseline().op_counts()
    assert (fused_ops["distributed_fused_lamb"], fused_ops["lamb"]) == (1, 0)
    assert unfused_ops["lamb"] == unfused_ops["all_reduce"] == len(program.parameters)
    assert fused_ops["all_reduce"] == unfused_ops["conv2d"] == unfused_ops["grad"] == 0
    assert ("@f16" in str(program)) == (precision != "fp32")

    initial, expected = train(program.baseline(), device)
    _, found = train(program, device)
    assert found.pop("@step") == expected.pop("@step") == RUNS // merge
    absolute = torch.stack([(found[name] - expected[name]).abs().max() for name in initial])
    moved = {name: (expected[name] - initial.get(name, 0)).double().norm() for name in expected}
    relative = torch.stack([(found[n] - expected[n]).double().norm() / moved[n] for n in expected])
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return ranks, absolute.max().item(), relative.max().item()  # NaN if a tensor did not move


@pytest.mark.quick(2)
@pytest.mark.parametrize("merge", [1, 2, 3], ids=["no-merge", "merge-2", "merge-3"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("ranks", [1, 2], ids=["1-rank", "2-ranks"])
@pytest.mark.parametrize(
    ("size", "device"), [("narrow", "cpu"), pytest.param("resnet18", "cuda", marks=pytest.mark.gpu)]
)
def test_fused_lamb_equals_unfused(size, device, ranks, precision, reduction, merge, on_ranks):
    case = (size, device, precision, reduction, merge)
    results = [differences(*case)] if ranks == 1 else on_ranks(ranks, differences, *case)
    for world, absolute, relative in results:
        assert world == ranks
        assert absolute <= BOUNDS[precision][0]
        assert relative <= BOUNDS[precision][1]
    if device == "cuda":
        print(f"FIGURE {case} on {ranks}: parameters {absolute:.1e}, updates {relative:.1e}")
