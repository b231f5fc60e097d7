"""Norms with gates, with modulations, before a residual add, and over groups of channels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager


def model_of(function):
    vectors = {name: nn.Parameter(torch.randn(8)) for name in "uw"}
    layers = {"fc": nn.Linear(8, 8), "ada": nn.Linear(8, 24), "norm": nn.LayerNorm(8)}
    return Net(function, **vectors, **layers)


def feed():
    return {"x": torch.randn(3, 5, 8), "c": torch.randn(3, 8)}


def gemma(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) * (1 + weight)


def dit(m, x, c, norm=None):
    shift, scale, gate = m.ada(c)[:, None].chunk(3, -1)
    total = x + gate * m.fc(x)
    return (norm(total) if norm else F.layer_norm(total, [8])) * (1 + scale) + shift + total


FUSED = {
    "a sandwich": lambda m, x, c: gemma(x + gemma(m.fc(x), m.u), m.w),
    "a modulation": dit,
    "a modulation after a weight": lambda m, x, c: dit(m, x, c, m.norm),
    "no residual": lambda m, x, c: (m.norm(x) + c[:, None]) * c.unsqueeze(1).cos(),
    "a layer scale and a dropped path": lambda m, x, c: m.norm(m.fc(x) * m.u * c[:, :1, None] + x),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", FUSED)
def test_gates_and_modulations_join_the_norm(name, device):
    forward = assert_equals_eager(model_of(FUSED[name]), feed(), P.FuseNorm(), device=device)
    counts = forward.op_counts()
    assert (counts["modulated_norm"], counts["add_norm"], counts["layer_norm"]) == (1, 0, 0)


def test_one_plus_a_weight_is_a_weight():
    model = model_of(lambda m, x, c: gemma(x + m.fc(x), m.w))
    counts = assert_equals_eager(model, feed(), P.FuseNorm()).op_counts()
    assert (counts["add_norm"], counts["mul"], counts["add"]) == (1, 1, 1)  # the loss's, and 1 + w


def test_a_norm_before_the_add_takes_the_cast_after_it():
    model = model_of(lambda m, x, c: m.ada(h := x + gemma(m.fc(x), m.u))[..., :8] + h)
    program = sg.export(model, feed()).apply(P.Amp("bf16"), P.FuseNorm(), P.Backward())
    assert (program.op_counts()["modulated_norm"], program.op_counts()["add_norm"]) == (1, 0)
    sg.testing.assert_matches_baseline(program)


LEFT_ALONE = {
    "a gate of each token": lambda m, x, c: m.norm(x + m.fc(x) * x.sigmoid()),
    "a scale of each position": lambda m, x, c: m.norm(x) * x[:1].cos(),
    "a gated branch that is read twice": lambda m, x, c: m.norm(x + (y := m.fc(x) * m.u)) * y,
    "an inner norm that is read twice": lambda m, x, c: m.norm(x + (y := gemma(x, m.u))) * y,
    "an inner layer norm": lambda m, x, c: gemma(x + m.norm(m.fc(x)), m.w),
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_the_op_does_not_compute_is_left_alone(name):
    counts = assert_equals_eager(model_of(LEFT_ALONE[name]), feed(), P.FuseNorm()).op_counts()
    assert counts["modulated_norm"] == 0 < counts["add_norm"]


def test_a_modulation_that_is_computed_from_the_sum_leaves_the_sum_outside():
    model = model_of(lambda m, x, c: m.norm(h := x + m.fc(x)) * h.mean(1, keepdim=True))
    counts = assert_equals_eager(model, feed(), P.FuseNorm()).op_counts()
    assert (counts["modulated_norm"], counts["add"]) == (1, 1)


def images(function, *passes, device="cpu"):
    layers = {"conv": nn.Conv2d(3, 8, 1), "norm": nn.GroupNorm(2, 8), "batch": nn.BatchNorm2d(8)}
    given = {"x": torch.randn(3, 3, 4, 8), "t": torch.randn(3, 8)}
    return assert_equals_eager(Net(function, **layers), given, *passes, device=device).op_counts()


def test_a_group_norm_takes_in_offsets_a_modulation_and_the_activation(device):
    def function(m, x, t):
        t = t[:, :, None, None]
        return F.silu(m.norm(t + m.conv(x)) * t + t)

    counts = images(function, P.FuseNorm(), device=device)
    assert (counts["fused_group_norm"], counts["group_norm"], counts["silu"]) == (1, 0, 0)


@pytest.mark.parametrize(("shape", "fused"), [((3, 8, 32), 1), ((96, 8), 0)])
def test_a_group_norm_of_sequences_fuses_and_one_of_rows_does_not(shape, fused, device):
    def function(m, x, t):
        return F.gelu(m.norm(m.conv(x).reshape(-1, *shape[1:])))

    counts = images(function, P.FuseNorm(), device=device)
    assert (counts["fused_group_norm"], counts["gelu"]) == (fused, 1 - fused)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, t: F.silu(m.norm(y := m.conv(x))) * y,
        lambda m, x, t: F.silu(y := m.norm(m.conv(x))) * y,
        lambda m, x, t: m.norm(m.conv(x) + t[:, None, None]) * t[0],
    ],
    ids=["the input is read twice", "the result is read twice", "vectors along the width"],
)
def test_a_group_norm_leaves_what_others_need(function):
    assert images(function, P.FuseNorm())["fused_group_norm"] == 1


@pytest.mark.parametrize("residual", [False, True])
def test_a_batch_norm_takes_in_a_silu_unless_an_add_lies_between(residual, device):
    def function(m, x, t):
        y = m.batch(z := m.conv(x))
        return F.silu(y + z if residual else y)

    counts = images(function, P.FuseBatchNorm(), device=device)
    assert (counts["fused_batch_norm"], counts["silu"]) == (1, residual)


ROWS = {
    "rows": (1, lambda m, x: F.silu(m.norm(m.fc(x).flatten(0, 1)))),
    "a residual": (1, lambda m, x: (y := F.relu(m.norm(m.fc(x).mT) + x.mT)) * y.cos()),
    "a pool over channels": (1, lambda m, x: F.max_pool2d(m.norm(m.fc(x).mT), 2)),
    "positions last": (0, lambda m, x: F.relu(m.norm(m.fc(x)))),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_batch_norm_of_rows_or_sequences_fuses_if_its_channels_lie_last(name, device):
    model = Net(ROWS[name][1], fc=nn.Linear(8, 8), norm=nn.BatchNorm1d(8))
    given = {"x": torch.randn(3, 8, 8)}
    program = assert_equals_eager(model, given, P.FuseBatchNorm(), device=device)
    assert program.op_counts()["fused_batch_norm"] == ROWS[name][0]


def test_a_group_norm_of_volumes_takes_in_the_bias_the_time_and_the_activation(device):
    def function(m, x, t):
        return F.silu(m.norm(m.conv(x) + t[..., None, None, None]))

    def videos(frames):
        return {"x": torch.randn(2, 3, frames, 4, 5), "t": torch.randn(2, 8)}

    model = Net(function, conv=nn.Conv3d(3, 8, 1), norm=nn.GroupNorm(2, 8))
    sizes = {"dynamic": {"x": [None, None, "frames", None, None]}, "other_feeds": [videos(5)]}
    counts = assert_equals_eager(model, videos(3), P.FuseNorm(), device=device, **sizes).op_counts()
    assert (counts["fused_group_norm"], counts["add"], counts["silu"]) == (1, 1, 0)


def test_the_bias_of_a_convolution_without_a_batch_is_not_along_the_norms_channels():
    model = Net(lambda m, x: m.norm(m.conv(x)), conv=nn.Conv2d(3, 8, 1), norm=nn.GroupNorm(2, 8))
    program = assert_equals_eager(model, {"x": torch.randn(3, 8, 4)}, P.FuseNorm(), dynamic={})
    assert program.op_counts()["fused_group_norm"] == 1
