"""ATen ops whose meaning differs from their ONNX namesakes', exported and held to eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import DEVICES, run, run_program, written
from tests.support.models import Holder

AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.1, 0.5, -2.5, 1.5, 7.0, 1e-9, -3e4]
AWKWARD += [math.inf, -math.inf, math.nan]
WHOLE = [-7, -3, -1, 1, 2, 5, 2**53 + 1, -(2**60) - 3]

# Each takes a column and a row of floats, and a column and a row of integers.
VALUES = {
    "remainder": lambda a, b, i, j: a % b,
    "fmod": lambda a, b, i, j: torch.fmod(a, b),
    "floor_divide": lambda a, b, i, j: a.clamp(min=-9) // b.masked_fill(b.abs() == 1e-9, 3),
    "int_remainder": lambda a, b, i, j: i % j,
    "int_fmod": lambda a, b, i, j: torch.fmod(i, j),
    "int_floor_divide": lambda a, b, i, j: i // j,
    "int_trunc_divide": lambda a, b, i, j: torch.div(i, j, rounding_mode="trunc"),
    "int_true_divide": lambda a, b, i, j: i / j,
    "int_sum": lambda a, b, i, j: (i + j).sum(1),
    "int_extremes": lambda a, b, i, j: torch.maximum(i, j) + (i - j).amax(1, True) + i.sign(),
    "int_minima": lambda a, b, i, j: (i + j).amin(0) + (i > j).amax(0) + j.int().min(),
    "narrow_int": lambda a, b, i, j: i.to(torch.int8) * 100 + j.to(torch.uint8),
    "int_against_float": lambda a, b, i, j: i > 1.5,
    "bool_arithmetic": lambda a, b, i, j: (a > 0) + (b < 0) * (b != b),
    "bool_where": lambda a, b, i, j: torch.where(a > 0, b > 0, ~(b > 1)),
    "bool_sum": lambda a, b, i, j: (a > b).sum(0) + (a > b).cumsum(1),
    "any_all": lambda a, b, i, j: torch.stack([(a * b).any(1), (a * b).all(1)]),
    "bits": lambda a, b, i, j: (i & j) | ~i ^ j,
    "maximum": lambda a, b, i, j: torch.maximum(a, b),
    "minimum": lambda a, b, i, j: torch.minimum(a, b),
    "clamp": lambda a, b, i, j: torch.stack([a.clamp(min=0), a.clamp(max=1), a.clamp(2, 1)]),
    "relu": lambda a, b, i, j: (a + b).relu(),
    "sign": lambda a, b, i, j: a.sign(),
    "rounding": lambda a, b, i, j: torch.stack([a.round(), a.trunc(), a.floor(), a.ceil()]),
    "log1p": lambda a, b, i, j: a.log1p(),
    "expm1": lambda a, b, i, j: a.expm1(),
    "atan2": lambda a, b, i, j: torch.atan2(a, b),
    "pow": lambda a, b, i, j: torch.stack([a**2, a**-1, a**0.5, a**3, 2**a]),
    "amax": lambda a, b, i, j: torch.stack([(a + b).amax(1), (a + b)[:, :9].amin(1)]),
    "argmax": lambda a, b, i, j: torch.stack([(a * b).argmax(1), (a * b)[:, :9].argmin(1)]),
    "sort": lambda a, b, i, j: b.abs().sort(stable=True, descending=True)[1],
    "histogram": lambda a, b, i, j: a.histc(4, -1, 7),
    "nan_to_num": lambda a, b, i, j: a.nan_to_num(),
    "half_by_tiny": lambda a, b, i, j: a.half() * 1e-8,
    "negative_padding": lambda a, b, i, j: F.pad(i * j, (-2, 3, 1, -1), value=4),
    "negative_index": lambda a, b, i, j: (i + j)[j.clamp(-3, 3), i.clamp(-8, 7)],
    "empty": lambda a, b, i, j: (a + b)[:, :0].reshape(0, 3).sum(0),
    "arange": lambda a, b, i, j: torch.arange(0.1, 1.0, 0.3) + torch.arange(9, 0, -3),
}


@pytest.mark.quick(6)
@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("device", DEVICES)
def test_awkward_values_out_and_back_in(tmp_path, device, name):
    floats, whole = torch.tensor(AWKWARD), torch.tensor(WHOLE)
    operands = {"a": floats[:, None], "b": floats[None], "i": whole[:, None], "j": whole[None]}
    # A leading dimension of its own keeps the others fixed.
    feed = {key: x[None].clone() for key, x in operands.items()}

    def compute(model, **given):
        return {"y": VALUES[name](*(x[0] for x in given.values()))}

    path, expected = tmp_path / "m.onnx", VALUES[name](**operands)
    opened = written(sg.export(nn.Identity(), feed, fn=compute), path, device)
    tolerance = {"rtol": 1e-5, "atol": 0} if expected.is_floating_point() else {}
    for found in (run(opened, feed), run_program(sg.from_onnx(path), feed)):
        torch.testing.assert_close(found["y"], expected, equal_nan=True, **tolerance)


def filled(x, rows):
    x = x.clone()
    x[:, 1:3, ::2] = x[:, :1, ::2] * 2
    x[:, 0] = x[:, 3]
    x[:, rows] += 1
    return x


ROWS, LABELS = torch.tensor([3, 0, -2]), torch.tensor([1, 3, -100, 0, 3, 3, 2] * 6).view(7, 6)

# Each takes images [batch,4,7,6] and a parameter [4,2,3,3] of its own.
LAYERS = {
    "conv": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], stride=(2, 3), padding=(1, 2), groups=2),
    "dilated": lambda x, w: F.conv2d(x, w, stride=2, padding=2, dilation=2, groups=2),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2, dilation=2),
    "conv1d": lambda x, w: F.conv1d(x.flatten(2), w[..., 0], stride=4, groups=2),
    "max_pool": lambda x, w: F.max_pool2d(x, 3, 2, 1),
    "max_pool_ties": lambda x, w: F.max_pool2d(x.relu() + x - x.detach(), 2),
    "max_pool_ceil": lambda x, w: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    "avg_pool": lambda x, w: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "avg_pool_ceil": lambda x, w: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg_pool_divisor": lambda x, w: F.avg_pool2d(x, 2, divisor_override=3),
    "adaptive_pool": lambda x, w: F.adaptive_avg_pool2d(x, (3, 4)),
    "bilinear": lambda x, w: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "nearest": lambda x, w: F.interpolate(x, scale_factor=2),
    "reflect": lambda x, w: F.pad(x, (2, 1, 0, 3), mode="reflect"),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w[:, 0, 0, 0], training=True),
    "group_norm": lambda x, w: F.group_norm(x, 2, w[:, 0, 0, 0], w[:, 1, 0, 0]),
    "layer_norm": lambda x, w: F.layer_norm(x, [6], w[0, :, 0].flatten()),
    "rms_norm": lambda x, w: F.rms_norm(x, [7, 6]),
    "activations": lambda x, w: F.gelu(x) + F.silu(x) + F.elu(x) + F.softplus(x) + F.hardswish(x),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
    "cross_entropy": lambda x, w: F.cross_entropy(x, LABELS.expand(x.shape[0], 7, 6)),
    "smoothed": lambda x, w: F.cross_entropy(
        x[0].flatten(1).T, LABELS.flatten(), label_smoothing=0.1
    ),
    "embedding": lambda x, w: F.embedding(LABELS.clamp(min=0), w.flatten(1), padding_idx=1),
    "assignments": lambda x, w: filled(x, ROWS),
    "apart": lambda x, w: x[:, ROWS, :, ROWS],
    "statistics": lambda x, w: x.std(1) + x.logsumexp(1) + x.norm(dim=1) + x.max(1)[0],
    "top_k": lambda x, w: x.topk(2, 2)[0].cumsum(2).flip(1).roll(1, 3),
    "pieces": lambda x, w: torch.cat([*x.chunk(3, 2)[::-1], x.tril()], 2).repeat(1, 2, 1, 1),
    "einsum": lambda x, w: torch.einsum("bchw,cijk->bhij", x, w),
}


def weighted(y):
    return (y * torch.arange(y.numel()).reshape(y.shape).cos()).sum()


def layers(model, x):
    weights = dict(model.named_parameters())
    results = {n: f(x + weights[f"{n}_x"], weights[f"{n}_w"]) for n, f in LAYERS.items()}
    return results | {"loss": sum(map(weighted, results.values()))}


@pytest.fixture(scope="module", params=DEVICES)
def differentiated(tmp_path_factory, request):
    torch.manual_seed(0)
    shapes = {"x": (4, 7, 6), "w": (4, 2, 3, 3)}
    model = Holder({f"{n}_{k}": torch.randn(shape) for n in LAYERS for k, shape in shapes.items()})
    program = sg.export(model, {"x": torch.randn(2, 4, 7, 6)}, fn=layers).apply(P.Backward())
    opened = written(program, tmp_path_factory.mktemp("onnx") / "layers.onnx", request.param)
    pairs = []
    for batch in (3, 5):
        x = torch.randn(batch, 4, 7, 6)
        expected = layers(model, x)
        model.zero_grad()
        expected["loss"].backward()
        expected |= {f"{n}@GRAD": p.grad for n, p in model.named_parameters() if p.grad is not None}
        pairs.append((run(opened, {"x": x}), expected))
    return pairs


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients_at_other_batch_sizes(differentiated, name):
    for found, expected in differentiated:
        names = [key for key in (name, f"{name}_x@GRAD", f"{name}_w@GRAD") if key in expected]
        assert len(names) > 1
        for key in names:
            torch.testing.assert_close(found[key], expected[key], rtol=1e-4, atol=2e-5)
