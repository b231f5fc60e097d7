"""Torch's decompositions of `interpolate` differ from its eager kernels. Ours follows those."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._runtime.backends.compiled.backend import CompiledBackend
from tests.support.lowering import without_inductor

MODES = [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)]
MODES += [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
# At the first two, 9 becomes 9 or 18. At the last, an index lies on a tie.
RESIZES = [{"scale_factor": factor} for factor in (1.1, 2.1, 0.6, 2)] + [{"size": 6}]


def resized(mode, resizes):
    def function(m, x):
        results = [F.interpolate(m[0] * x, mode=mode, **options) for options in resizes]
        loss = sum(y.sin().sum() for y in results)
        return {"loss": loss, **{f"y{index}": y for index, y in enumerate(results)}}

    return function


def assert_equals_eager(exe, model, function, x):
    model.zero_grad()
    expected = function(model, x)
    expected["loss"].backward()
    expected["0@GRAD"] = model[0].grad
    torch.testing.assert_close(exe.run({"x": x}, list(expected)), expected, rtol=1e-4, atol=2e-3)


@pytest.mark.quick(1)
@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_values_and_gradients_equal_eager(mode, rank, device):
    shape = (1, 4, *(9, 5, 3)[:rank])
    x = torch.randn(shape[:1] + shape[:0:-1], device=device).movedim(-1, 1)  # channels last
    model = nn.ParameterList([torch.randn_like(x)])
    uneven = [{"scale_factor": (1.1, 1.5, 2.1)[:rank]}]
    corners = [] if "nearest" in mode else [{"scale_factor": 1.1, "align_corners": True}]
    function = resized(mode, RESIZES + uneven + corners)
    program = sg.export(model.to(memory_format=torch.contiguous_format), {"x": x}, fn=function)
    exe = sg.Executor(program.apply(P.Backward()), device=device, backend="lowered")
    assert_equals_eager(exe, model, function, x.contiguous())


@pytest.mark.slow
def test_varying_sizes_share_the_eager_call(device):
    model = nn.ParameterList([torch.randn(2, 1, device=device)])
    function = resized("linear", [{"scale_factor": 1.1}, {"scale_factor": 2}])
    example, dynamic = {"x": torch.randn(1, 2, 12, device=device)}, {"x": [None, None, "seq"]}
    exe = sg.Executor(sg.export(model, example, fn=function, dynamic=dynamic).apply(P.Backward()))
    exe._backend = CompiledBackend(exe._body, exe._storage, generalize=True)
    with without_inductor():
        for length in (12, 14, 9):
            assert_equals_eager(exe, model, function, torch.randn(1, 2, length, device=device))


def test_only_inexact_calls_are_kept_from_the_compiler(device):
    def function(_, x):
        return F.interpolate(x, scale_factor=1.1, mode="bilinear")

    feed = {"x": torch.randn(2, 1, 9, 9, device=device)}
    program = sg.export(nn.Identity(), feed, fn=function)
    found = sg.Executor(program, device=device, backend="compiled").run(feed)["output"]
    torch.testing.assert_close(found, function(None, **feed))
    doubled = sg.export(nn.Upsample(scale_factor=2), {"input": feed["x"]})
    assert not sg.lower(doubled, device=device).op_counts()["eager_interpolate"]
