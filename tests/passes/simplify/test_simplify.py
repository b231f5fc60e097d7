import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager

LENGTHS = {"x": ["batch", "seq"]}


def simplified(function, *passes, **options):
    model = Net(function, fc=nn.Linear(8, 8))
    return assert_equals_eager(model, {"x": torch.randn(3, 6, 8)}, *passes, P.Simplify(), **options)


def test_ops_that_do_nothing_go():
    def function(m, x):
        y = m.fc(x).view(-1, 8).view(-1, 6, 8).clone()[:, :] * 1 + 0
        return torch.cat([y[:, :0], y], 1)

    counts = simplified(function).op_counts()
    assert not {"clone", "slice", "cat", "add"} & counts.keys()
    assert counts["mul"] == 1  # the loss's own


def test_a_slice_that_is_whole_only_for_the_example_stays():
    longer = [{"x": torch.randn(2, 5, 8)}]
    program = simplified(lambda m, x: m.fc(x)[:, ::2], dynamic=LENGTHS, other_feeds=longer)
    assert program.op_counts()["slice"] == 1


@pytest.mark.parametrize(("fill", "pads_in"), [(0, "bf16"), (0.1, "f32")])
def test_a_narrowing_cast_goes_before_the_ops_that_only_move_values(fill, pads_in):
    def function(m, x):
        padded = F.pad(F.pad(x.sin(), (0, 0)), (0, 0, 0, 2), value=fill)
        y = m.fc(padded.roll(1, 1).permute(1, 0, 2).transpose(0, 1))
        return y + padded.new_full((8,), 2) * padded.new_ones(()) + padded.new_zeros(y.shape)

    forward = sg.export(Net(function, fc=nn.Linear(8, 8)), {"x": torch.randn(3, 6, 8)})
    program = forward.apply(P.Amp("bf16"), P.Simplify(), P.Backward())
    (pad,) = (line for line in str(program).splitlines() if "= pad(" in line)
    assert f": {pads_in}[" in pad
    sg.testing.assert_matches_baseline(program)


def test_common_ops_are_computed_once_but_random_ones_are_not():
    def function(m, x):
        return F.dropout(m.fc(x).tanh(), 0.5) + F.dropout(m.fc(x).tanh(), 0.5)

    counts = simplified(function).op_counts()
    assert (counts["linear"], counts["tanh"], counts["dropout"]) == (1, 1, 2)


def test_an_int_and_a_float_literal_are_not_the_same_op():
    def function(m, x):
        index = torch.arange(8, device=x.device)
        return m.fc(x)[..., index * 2 // 2] + index * 2.0

    assert simplified(function).op_counts()["mul"] == 3


def test_constants_are_folded():
    program = simplified(lambda m, x: m.fc(x) * torch.tensor([0.5] * 8).exp().sqrt())
    assert not {"exp", "sqrt"} & program.op_counts().keys()


@pytest.mark.parametrize(
    ("spelled", "op"),
    [
        (
            lambda h: 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))),
            "gelu",
        ),
        (lambda h: h * 0.5 * (1 + torch.erf(h / math.sqrt(2))), "gelu"),
        (lambda h: h * h.sigmoid(), "silu"),
        (lambda h: h * (1.702 * h).sigmoid(), "sigmoid"),
        (lambda h: 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.044715 * h**3))), "tanh"),
    ],
)
def test_spelled_out_activations_are_recognized_and_near_misses_are_not(spelled, op):
    assert simplified(lambda m, x: spelled(m.fc(x))).op_counts()[op] == 1


@pytest.mark.parametrize(
    ("spelled", "op"),
    [
        (lambda x, w: torch.einsum("btd,vd->btv", x, w[:5]), "linear"),
        (lambda x, w: torch.einsum("dv,...d->...v", w, x), "matmul"),
        (lambda x, w: torch.einsum("btd,vd->tbv", x, w), "einsum"),
        (lambda x, w: torch.einsum("btd,td->btd", x, w[:6]), "einsum"),
        (lambda x, w: torch.einsum("btd,vd->btv", x, w[:, :1]), "einsum"),
    ],
)
def test_an_einsum_with_a_matrix_becomes_a_layer(spelled, op):
    assert simplified(lambda m, x: spelled(x, m.fc.weight)).op_counts()[op] == 1


@pytest.mark.parametrize(("shape", "permutes"), [((-1, 8, 2, 3), 1), ((-1, 2, 6, 4), 0)])
def test_a_dimension_is_split_before_a_transposition_and_a_mix_of_them_is_not(shape, permutes):
    program = simplified(lambda m, x: m.fc(x.flatten(0, 1)).view(-1, 6, 8).mT.reshape(shape))
    assert program.op_counts()["permute"] == permutes


def test_a_cast_up_and_back_goes_but_one_down_and_back_stays():
    def casts(function):
        forward = sg.export(Net(function, fc=nn.Linear(8, 8)), {"x": torch.randn(3, 8)})
        return forward.apply(P.Backward(freeze=["fc.bias"]), P.Simplify()), forward

    up, forward = casts(lambda m, x: m.fc(x.double().float()))
    down, _ = casts(lambda m, x: m.fc(x.half().float()))
    assert up.op_counts()["cast"] == forward.op_counts()["cast"] - 2
    assert down.op_counts()["cast"] == forward.op_counts()["cast"]


def test_after_the_optimizer_it_leaves_the_training_step_right():
    model = Net(lambda m, x: m.fc(x.clone()).clone().tanh() + m.fc(x).tanh(), fc=nn.Linear(8, 8))
    passes = P.training(P.Lamb(1e-2), precision="fp16", merge_steps=2, max_norm=1.0)
    defining = [p for p in passes if p.defining]
    forward = sg.export(model, {"x": torch.randn(3, 8)})
    for pipeline in ([P.Simplify(), P.FuseOptimizer()], [P.FuseOptimizer(), P.Simplify()]):
        program = forward.apply(*defining, *pipeline)
        assert program.op_counts()["distributed_fused_lamb"] == 1
        assert sg.compare(program, device="cpu")


def test_a_feed_is_not_the_size_that_has_its_name():
    def function(m, x, seq):
        h = m.fc(x)
        return h / seq + h / x.shape[1]

    feed = {"x": torch.randn(3, 6, 8), "seq": torch.rand(3, 1, 1) + 1}
    model = Net(function, fc=nn.Linear(8, 8))
    assert assert_equals_eager(model, feed, P.Simplify(), dynamic=LENGTHS).op_counts()["div"] == 2
