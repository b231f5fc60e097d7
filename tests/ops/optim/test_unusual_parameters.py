"""Flattening and fusing keep each parameter's identity, shape and settings."""

import copy
import gc

import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import DTYPE_CODES, extension
from stepgraph._ops.optim.bucket import Span
from stepgraph._ops.optim.segments import SegmentTable
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import (
    as_feed,
    assert_kernels_ran,
    assert_near_float64,
    fed_program,
    in_float64,
    random_like,
    run_updates,
)

both_forms = pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
HUGE = 2**31 + 5


@both_forms
def test_the_trust_ratio_is_one_when_either_norm_is_zero(fuse, device):
    tensors = {"bias": torch.zeros(5), "still": torch.randn(5), "void": torch.zeros(5)}
    gradients = {"bias": torch.full((5,), 2.0), "still": torch.zeros(5), "void": torch.zeros(5)}
    program = fed_program(tensors, P.Lamb(0.1, no_decay=["still"]), *fuse)
    scope = run_updates(program, [gradients], device).scope
    torch.testing.assert_close(scope["bias"].cpu(), torch.full((5,), -0.1))
    assert torch.equal(scope["still"].cpu(), tensors["still"])
    assert torch.equal(scope["void"].cpu(), tensors["void"])
    assert all(value.isfinite().all() for value in scope.values())


@pytest.mark.quick(1)
@both_forms
def test_a_hundred_tensors_with_empty_ones_among_them(fuse, device):
    shapes = [(0,), (), (3,), (33, 31), (1025,), (4, 0)]
    picks = [0, 5, *torch.randint(len(shapes), (97,)).tolist(), 0]  # empty at both ends too
    tensors = {f"p{index}": torch.randn(shapes[pick]) for index, pick in enumerate(picks)}
    passes = [P.GradientMerge(2), P.ClipByGlobalNorm(1.0), P.Lamb(0.05, no_decay=["p*3"])]
    runs = [random_like(tensors) for _ in range(4)]
    exe = run_updates(fed_program(tensors, *passes, *fuse), runs, device)
    assert_near_float64(exe.scope, in_float64(tensors, passes, runs), tensors)


@pytest.mark.parametrize(
    "sizes", [(0,), (0, 0), (0, 300, 0, 300, 0)], ids=["one", "all", "whole-buckets"]
)
def test_buckets_that_hold_nothing(sizes, device):
    tensors = {f"p{index}": torch.randn(size) for index, size in enumerate(sizes)}
    passes = [P.ClipByGlobalNorm(1.0), P.GradientMerge(2), P.Lamb(0.05)]
    runs = [random_like(tensors) for _ in range(2)]
    exe = run_updates(fed_program(tensors, *passes, P.FuseOptimizer(bucket_mb=1e-3)), runs, device)
    assert_near_float64(exe.scope, in_float64(tensors, passes, runs), tensors)


@pytest.mark.quick(1)
@pytest.mark.parametrize("wide", ["first", "last"])
def test_one_parameter_in_float64_among_others(wide, device):
    model = nn.ParameterDict({"first": torch.randn(3), "last": torch.randn(3)})
    model[wide].data = model[wide].data.double()
    batch = {"x": torch.randn(3)}

    def loss(m, x):
        return ((x * m["first"]).sin() * m["last"]).sum()

    passes = P.training(P.AdamW(0.1, eps=0.01), precision="fp32", max_norm=0.1)
    exe = sg.Executor(sg.export(model, batch, fn=loss).apply(*passes), device=device)
    exe.run(batch)
    loss(model, **batch).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.AdamW(model.parameters(), 0.1, eps=0.01).step()
    expected = model.state_dict()
    torch.testing.assert_close(exe.state_dict(), expected, rtol=1e-5, atol=1e-6, check_device=False)


class ConvThenLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(16, 5)

    def forward(self, image):
        return self.linear(self.conv(image).flatten(1)).square().mean()


def train(model, batches, passes, device):
    program = sg.export(model, batches[0]).apply(P.Backward(), *passes)
    exe = sg.Executor(program, device=device, backend="reference")
    for batch in batches:
        exe.run(batch)
    assert_kernels_ran(exe)
    return {name: value.cpu() for name, value in exe.state_dict().items()}


@both_forms
def test_channels_last_and_transposed_weights_train_like_contiguous_ones(fuse, device):
    plain = ConvThenLinear()
    strided = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    strided.linear.weight = nn.Parameter(plain.linear.weight.detach().t().contiguous().t())
    assert not strided.conv.weight.is_contiguous()
    assert not strided.linear.weight.is_contiguous()
    batches = [{"image": torch.randn(2, 3, 4, 4)} for _ in range(3)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = train(plain, batches, [P.Lamb(0.05)], device)
        found = train(strided, batches, [P.Lamb(0.05), *fuse], device)
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found["conv.weight"], plain.conv.weight, atol=1e-3)


@both_forms
def test_unused_and_frozen_parameters_keep_their_bits(fuse, device):
    model = Mlp()
    model.unused = nn.Parameter(torch.randn(7))
    model.first.weight.requires_grad_(False)
    batches = [mlp_batch() for _ in range(5)]
    trained = train(model, batches, [P.Lamb(0.05, weight_decay=0.1), *fuse], device)
    same = {name for name, value in model.state_dict().items() if torch.equal(trained[name], value)}
    assert same == {"unused", "first.weight"}


@pytest.fixture
def roomy_gpu():
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties().total_memory < 60 * 2**30:
        pytest.skip("needs a GPU with 60 GB")
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
def test_a_tensor_of_more_than_2_to_the_31_elements():
    # It is constant but for four marks, so the formula needs five values and how often each occurs.
    places = [1, 0, HUGE // 2, 2**31, HUGE - 1]
    counts = torch.tensor([HUGE - 4, 1, 1, 1, 1], dtype=torch.float64)
    p = torch.tensor([0.5, 1.0, -2.0, 3.0, -4.0], dtype=torch.float64)
    g = torch.tensor([2**-14, -1.0, 2.0, 3.0, -0.5], dtype=torch.float64)

    def spread(values, device):
        whole = torch.full((HUGE,), values[0].item(), device=device)
        for place, value in zip(places, values.tolist(), strict=True):
            whole[place] = value
        return whole

    # The second tensor starts beyond 2^31 in the same flat buffers.
    lamb, after = P.Lamb(0.1, weight_decay=0.1), {"after": torch.randn(7)}
    tensors = {"huge": spread(p, "cpu"), **after}
    program = fed_program(tensors, lamb, P.FuseOptimizer(bucket_mb=2**15))
    del tensors
    assert program.op_counts()["pack"] == 1
    exe = sg.Executor(program, device="cuda", backend="reference")
    small = random_like(after, 0.1)
    torch.cuda.empty_cache()
    norm = exe.run(as_feed({"huge": spread(g, "cuda"), **small}), ["@grad_norm"])["@grad_norm"]
    assert_kernels_ran(exe)

    squares = (counts * g * g).sum() + small["after"].double().square().sum()
    assert norm.item() == pytest.approx(squares.sqrt().item(), rel=1e-6)
    u = g / (g.abs() + lamb.eps) + 0.1 * p
    ratio = ((counts * p * p).sum() / (counts * u * u).sum()).sqrt()
    for name, expected in {"huge": p - 0.1 * ratio * u, "huge@m": 0.1 * g}.items():
        whole = exe.scope[name]
        found = torch.stack([whole[place] for place in places])
        torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-6, atol=0)
        for place in places:
            whole[place] = found[0]
        assert whole.min() == whole.max()  # so no chunk was left out or done twice
        del whole
    assert_near_float64(exe.scope, in_float64(after, [lamb], [small]), after)


@pytest.mark.gpu
@pytest.mark.usefixtures("roomy_gpu")
def test_gradients_are_gathered_to_offsets_beyond_2_to_the_31():
    gradient, offset = torch.randn(8, device="cuda"), 2**31 + 64
    flat = torch.empty(offset + 8, device="cuda")
    segment = extension().Segment(count=8, offset=offset, gradient_type=DTYPE_CODES[torch.float32])
    table = SegmentTable([segment], flat.device)
    table.point_at([Span(gradient, 0, 8)])
    table.gather(flat, None, add=False)
    assert torch.equal(flat[offset:], gradient)
