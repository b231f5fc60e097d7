import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager


def net(function, width=16):
    vectors = {name: nn.Parameter(torch.ones(width)) for name in ("gain", "shift")}
    return Net(function, fc=nn.Linear(width, width), norm=nn.LayerNorm(width), **vectors)


def fused(function, width=16, **options):
    feed = {"x": torch.randn(3, 5, width)}
    return assert_equals_eager(net(function, width), feed, P.FuseNorm(), **options)


def spelled_layer_norm(m, h):
    centered = h - h.mean(-1, keepdim=True)
    return centered / torch.sqrt(centered.pow(2).mean(-1, keepdim=True) + 1e-5) * m.gain + m.shift


def weight_first(m, h):
    variance, mean = torch.var_mean(h, -1, correction=0, keepdim=True)
    return m.gain * (h - mean) / (variance + 1e-5).sqrt() + m.shift


@pytest.mark.parametrize(
    "norm",
    [
        lambda m, h: m.norm(h),
        lambda m, h: F.layer_norm(h, [16]),
        lambda m, h: F.rms_norm(h, [16], m.gain, 1e-6),
        lambda m, h: F.rms_norm(h, [16]),
        lambda m, h: m.gain * (h * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)),
        lambda m, h: (h - h.mean(2, True)) / (h.var(2, unbiased=False, keepdim=True) + 1e-5).sqrt(),
        spelled_layer_norm,
        weight_first,
        lambda m, h: h * m.gain * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6),
    ],
)
def test_every_spelling_is_fused_with_its_residual_add(norm, device):
    program = fused(lambda m, x: norm(m, x + m.fc(x)), device=device)
    counts = program.op_counts()
    assert counts["add_norm"] == 1
    assert not {"add", "layer_norm", "rms_norm", "mean", "rsqrt", "sqrt"} & counts.keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_default_eps_of_an_rms_norm_is_eagers(dtype):
    norm, x = nn.RMSNorm(8, dtype=dtype), torch.full((2, 8), 1e-4, dtype=dtype)
    program = sg.export(norm, {"x": x}, check=False).apply(P.FuseNorm())
    (found,) = sg.Executor(program, device="cpu").run({"x": x}).values()
    assert program.op_counts()["add_norm"] == 1
    torch.testing.assert_close(found, norm(x))


@pytest.mark.parametrize(
    "norm",
    [
        lambda m, h: F.layer_norm(h, [5, 16]),
        lambda m, h: h * torch.rsqrt(h.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda m, h: (h - h.mean(-1, True)) / (h.var(-1, keepdim=True) + 1e-5).sqrt(),  # unbiased
        lambda m, h: h.sigmoid() * h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6),
    ],
)
def test_other_normalizations_are_left_alone(norm):
    assert "nothing to do" in fused(lambda m, x: norm(m, m.fc(x))).history[-1]


def test_dropout_and_bias_move_in_and_the_sum_stays_available():
    def block(m, x):
        total = x + F.dropout(m.fc(x), 0.3)
        return total + m.norm(total)

    program = fused(block)
    assert (program.op_counts()["dropout"], program.op_counts()["dropout_mask"]) == (0, 1)
    assert "fc.bias" in next(line for line in str(program).splitlines() if "add_norm(" in line)


def test_a_branch_with_another_reader_keeps_its_bias():
    def block(m, x):
        branch = m.fc(x)
        return m.norm(x + branch) + branch

    assert fused(block).op_counts()["add_norm"] == 1


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_a_branch_that_is_added_to_itself_keeps_its_bias(p):
    def block(m, x):
        branch = F.dropout(m.fc(x), p)
        return m.norm(branch + branch)

    assert fused(block).op_counts()["add_norm"] == 1


def test_a_width_that_the_kernel_cannot_take_is_still_right(device):
    assert fused(lambda m, x: m.norm(x + m.fc(x)), 6, device=device).op_counts()["add_norm"] == 1


@pytest.mark.quick(1)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("fuse_first", [False, True])
def test_it_agrees_with_the_baseline_on_either_side_of_amp(level, fuse_first, device):
    def block(m, x):
        y = m.norm(x + F.dropout(m.fc(x), 0.1))
        return spelled_layer_norm(m, y + m.fc(y))

    passes = [P.Amp("bf16", level=level), P.FuseNorm()][:: -1 if fuse_first else 1]
    program = sg.export(net(block), {"x": torch.randn(3, 5, 16)}).apply(*passes, P.Backward())
    assert program.op_counts()["add_norm"] == 2
    report = sg.compare(program, device=device, backend="reference")
    assert report, report
