"""A result of an elementwise kernel that only generated code reads is neither written nor kept."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.library import _scoped_library

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.batch_norm import fused_batch_norm
from stepgraph._ops.batch_norm import lowering as batch_norm_passes
from stepgraph._ops.dropout import unpack_mask
from stepgraph._ops.linear import ACTIVATIONS, bias_activation
from tests.support.fusions import Net, assert_equals_eager
from tests.support.lowering import kernels_on_the_cpu, notes


def gated(m, y):
    return y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid()


GENERATED = {
    "gate": gated,
    "silu and gate": lambda m, y: gated(m, F.silu(y)),
    "relu and gate": lambda m, y: gated(m, y.relu()),
    "hard swish": lambda m, y: F.hardswish(y),
    "relu6": lambda m, y: F.relu6(y),
}
LEFT_ALONE = {
    "convolution": lambda m, y: y,
    "silu": lambda m, y: F.silu(y),
    "also a convolution": lambda m, y: m.gate(y) * y,
    "relu": lambda m, y: y.relu(),
    "pool": lambda m, y: F.max_pool2d(y, 2).sin(),
    "residual": lambda m, y: (y + m.gate.weight.sum().expand_as(y)).sin(),
}
FUSIONS, PIXELS = (P.FuseBatchNorm(), P.ChannelsLast()), (0, 1, 2)


def block(between):
    convolutions = {name: nn.Conv2d(8, 8, 1, bias=False) for name in ("first", "gate", "last")}
    function = lambda m, x: m.last(between(m, m.norm(m.first(x))))  # noqa: E731
    model = Net(function, norm=nn.BatchNorm2d(8), **convolutions)
    nn.init.normal_(model.norm.weight, 1, 0.5), nn.init.normal_(model.norm.bias)
    return model, {"x": torch.randn(4, 8, 6, 5)}


def lowered(between, **options):
    program = sg.export(*block(between)).apply(
        *FUSIONS, P.Backward(), P.Sgd(0.1), P.FuseOptimizer()
    )
    with kernels_on_the_cpu(fused_batch_norm):
        return sg.lower(program, device="cpu", **options)


@pytest.mark.parametrize("name", GENERATED)
def test_the_backward_keeps_one_image_less(name):
    with_it, without = (lowered(GENERATED[name], skip=s) for s in ([], ["ComputeInReaders"]))
    assert without.op_counts()["batch_norm_apply"] == 1
    assert not with_it.op_counts()["batch_norm_apply"]
    assert without.saved_bytes - with_it.saved_bytes >= 4 * 8 * 6 * 5 * 4


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_the_kernel_stays_where_its_results_are_needed(name):
    found = lowered(LEFT_ALONE[name])
    assert found.op_counts()["batch_norm_apply"] == 1 and "ComputeInReaders" not in notes(found)


def statistics(x, weight, mean, variance, momentum, eps):
    center, rstd = x.mean(PIXELS), (x.var(PIXELS, correction=0) + eps).rsqrt()
    running = mean.lerp(center, momentum), variance.lerp(x.var(PIXELS), momentum)
    return [torch.stack([center, rstd, rstd * weight]), *running]


def backward(x, bias, saved, alive, picked, position, cotangents, silu, *_):
    (g,), normal = cotangents, (x - saved[0]) * saved[1]
    g = torch.ops.aten.silu_backward(g, (x - saved[0]) * saved[2] + bias) if silu else g
    dx = saved[2] * (g - g.mean(PIXELS) - normal * (g * normal).mean(PIXELS))
    return [dx.contiguous(), x.new_empty(0), (g * normal).sum(PIXELS), g.sum(PIXELS)]


@pytest.mark.parametrize("name", GENERATED)
def test_the_generated_code_gives_eagers_results(name):
    with kernels_on_the_cpu(fused_batch_norm), _scoped_library("stepgraph", "IMPL") as library:
        library.impl("batch_norm_statistics", statistics, "CPU")  # they stand for the other kernels
        library.impl("batch_norm_backward", backward, "CPU")
        assert_equals_eager(*block(GENERATED[name]), *FUSIONS, backend="lowered")


@pytest.mark.gpu
@pytest.mark.parametrize("name", GENERATED)
def test_compiled_gradients_are_eagers(name):
    model, feed = block(GENERATED[name])
    other = {"x": torch.randn(3, 8, 6, 5)}
    options = {"device": "cuda", "backend": "compiled", "other_feeds": [other]}
    assert_equals_eager(model, feed, *FUSIONS, **options)
    program = sg.export(model, feed).apply(*P.training(P.Sgd(0.1), precision="bf16"))
    assert "ComputeInReaders" in notes(sg.lower(program))
    report = sg.compare(program, backend="compiled")
    assert report.ok and "lowering  gradient" in str(report), report


def activated(activation, reader):
    model = Net(lambda m, x: reader(m, activation(m.fc(x))), fc=nn.Linear(8, 16))
    return model, {"x": torch.randn(4, 5, 8)}


def response_norm(m, y):
    return y * y.norm(dim=1, keepdim=True)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "relu", "silu"])
def test_an_activation_is_computed_by_its_readers(name):
    model, feed = activated(ACTIVATIONS[name], response_norm)
    program = sg.export(model, feed).apply(P.FuseLinears())
    assert program.op_counts()["bias_activation"] == 1
    with kernels_on_the_cpu(bias_activation):  # which could not run there
        found = sg.Executor(program, device="cpu", backend="lowered").run(feed, ["y"])
    torch.testing.assert_close(found["y"], model(**feed)["y"])


@pytest.mark.parametrize(
    ("reader", "kernels"), [(response_norm, 0), (lambda m, y: y @ y.mT, 1), (lambda m, y: y, 1)]
)
def test_an_activation_that_is_multiplied_or_fetched_keeps_its_kernel(reader, kernels):
    program = sg.export(*activated(F.gelu, reader)).apply(P.FuseLinears())
    with kernels_on_the_cpu(bias_activation):
        counts = sg.lower(program, device="cpu", fetch=["y"]).op_counts()
    assert counts["bias_activation_forward"] == kernels


@pytest.mark.gpu
def test_a_compiled_activation_has_eagers_gradients():
    options = {"device": "cuda", "backend": "compiled"}
    assert_equals_eager(*activated(F.gelu, response_norm), P.FuseLinears(), **options)


TAILS = [(True, False, ()), (False, True, ()), (False, True, (3, 2, 1)), (False, False, (2, 3, 0))]


def operands(device):
    """On a coarse grid, so that there are ties and both sides break them alike."""
    x = (torch.randn(2, 7, 6, 16, device=device) * 4).round() / 4
    return x, None, torch.randn(3, 16, device=device), torch.randn(16, device=device)


@pytest.mark.parametrize(("silu", "relu", "pool"), TAILS)
def test_the_meaning_says_where_each_result_came_from(silu, relu, pool):
    x, _, saved, bias = given = operands("cpu")
    y, alive, picked, position = batch_norm_passes._apply(*given, silu, relu, pool)
    if pool:
        size, stride, padding = pool
        padded = F.pad(x, (0, 0, *[padding] * 4))
        windows = padded.unfold(1, size, stride).unfold(2, size, stride).flatten(-2)
        assert torch.equal(windows.gather(-1, position[..., None].long())[..., 0], picked)
    activation = F.silu if silu else F.relu if relu else torch.clone
    expected = activation(((picked if pool else x) - saved[0]) * saved[2] + bias)
    torch.testing.assert_close(y, expected)
    assert not relu or torch.equal(unpack_mask(alive).bool(), y > 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("silu", "relu", "pool"), TAILS)
def test_the_meaning_is_what_the_kernel_computes(silu, relu, pool):
    given = *operands("cuda"), silu, relu, pool
    torch.testing.assert_close(batch_norm_passes.APPLY(*given), batch_norm_passes._apply(*given))
