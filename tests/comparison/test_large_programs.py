"""What a comparison does to fit a large program, tried on small ones under lowered limits."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._comparison import blocks, lowering, piecewise, sides, trials
from stepgraph._ops.optim import plain
from stepgraph._runtime.backends.lowered import LoweredBackend
from tests.comparison.planted import BUGS, NEED_RANKS, find, with_bug
from tests.comparison.test_compare import Edit, compare
from tests.support.memory import PeakBytes
from tests.support.zoo import ZOO

WIDTH, DEPTH = 96, 20


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh().sin()


def stack(rows, frozen=False, depth=DEPTH):
    model = nn.Sequential(*(Residual(WIDTH, WIDTH, False) for _ in range(depth)))
    model[1:].requires_grad_(not frozen)
    feed = {"x": torch.randn(rows, WIDTH)}
    return sg.export(model, feed, fn=lambda m, x: m(x).square().mean(), check=False)


def peak_bytes(program, **options):
    with PeakBytes() as counter:
        sg.testing.assert_matches_baseline(program, device="cpu", **options)
    return counter.peak


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(blocks, "MOST_BLOCK_BYTES", 64)
    monkeypatch.setattr(sides, "LARGE_STATE", 0)


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", [None, *(name for name in BUGS if name not in NEED_RANKS)])
def test_block_by_block_the_same_bugs_are_blamed(name, as_if_large):
    report = compare(with_bug(name, "bf16"))
    assert (report.ok, report.culprit) == (name is None, name), report


def test_frozen_weights_are_held_once_and_in_their_own_dtype(as_if_large):
    program = stack(1, frozen=True).apply(P.Backward())
    assert peak_bytes(program) < 2 * DEPTH * WIDTH**2 * 4  # one float64 copy would take that


@pytest.mark.slow
def test_joined_weights_wait_for_the_backward_in_their_own_dtype(as_if_large):
    def joined(layers, x):
        for first, second in zip(layers[::2], layers[1::2], strict=True):
            x = F.linear(x.sin(), torch.cat([first.weight, second.weight])).view(2, -1).sum(0)
        return x.float().sum()

    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, False) for _ in range(4 * DEPTH)).bfloat16()
    layers[1:].requires_grad_(False)
    forward = sg.export(layers, {"x": torch.randn(WIDTH).bfloat16()}, fn=joined, check=False)
    wide = len(layers) * WIDTH**2 * 8
    assert peak_bytes(forward.apply(P.Backward()), backend="lowered") < wide


@pytest.mark.slow
def test_activations_are_held_for_a_block_at_a_time(as_if_large):
    program, value = stack(512, frozen=True, depth=36).apply(P.Backward()), 512 * WIDTH * 8
    assert peak_bytes(program) < 36 * value  # each layer's backward reads two


@pytest.mark.slow
def test_a_trained_parameter_takes_under_56_bytes(monkeypatch, as_if_large):
    monkeypatch.setattr("stepgraph._comparison.measures._CHUNK", WIDTH**2)
    program = stack(1).apply(*P.training(P.AdamW(1e-3), precision="bf16", max_norm=1.0))
    assert peak_bytes(program, backend="lowered") < 56 * DEPTH * WIDTH**2


def test_state_in_fp32_still_shows_a_lost_decay_of_less_than_a_rounding(monkeypatch, as_if_large):
    monkeypatch.setattr(plain, "CHUNK", 4096)
    step = stack(2, depth=1).apply(P.Backward())
    right, wrong = (
        step.apply(P.AdamW(1e-5, weight_decay=decay), P.FuseOptimizer()) for decay in (1e-3, 0)
    )
    assert "stored in fp32" in str(report := compare(right)) and report.ok
    failed = json.loads(compare(wrong, baseline=right.baseline()).to_json())["tensors"]
    assert [(row["test"], row["name"]) for row in failed if not row["ok"]] == [
        ("logic", "0.weight")
    ]


@pytest.mark.slow
def test_lamb_in_chunks_has_the_norms_of_whole_tensors(monkeypatch):
    monkeypatch.setattr(plain, "CHUNK", 4096)
    assert compare(stack(2, depth=1).apply(P.Backward(), P.Lamb(1e-2), P.FuseOptimizer()))


@pytest.mark.slow
def test_a_write_to_a_frozen_weight_is_noticed_though_the_sides_share_it(monkeypatch):
    run = LoweredBackend.run

    def scribbling(self, *args):
        self._storage.tensors["1.weight"][0, 0] = 0
        return run(self, *args)

    monkeypatch.setattr(LoweredBackend, "run", scribbling)
    report = compare(stack(2, frozen=True, depth=2).apply(P.Backward()), backend="lowered")
    assert not report.ok and "writes to 1.weight" in str(report)


def test_rows_that_do_not_fit_at_once_take_turns_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(trials, "_MOST_VALUE_BYTES", 2 * 4 * 8)
    monkeypatch.setattr(lowering, "_MOST_FORWARD_BYTES", 1)
    x = torch.rand(4, 4) + torch.tensor([0, 0, 0, 9])[:, None]
    forward = sg.export(nn.Linear(4, 4), {"x": x}, fn=lambda m, x: m(x * 1).sum(), check=False)
    report = compare(forward.apply(P.Backward()), backend="lowered")
    assert report.ok and "the logic test took 2 of a batch's rows" in str(report)
    assert "the logic test tried no larger batch" in str(report)
    assert "the lowering test took 1 of a batch's rows" in str(report)

    def clamp(draft):  # only the last row shows it
        draft.replace(node := find(draft, "mul"), draft.emit(torch.clamp, node, max=2.0))

    assert compare(forward.apply(Edit(clamp))).culprit == "Edit"


@pytest.mark.parametrize("mask", [None, (2, 1, 5, 5), (4, 5, 5)])
def test_attention_a_head_at_a_time_is_torchs(mask, monkeypatch):
    monkeypatch.setattr(piecewise, "MOST_SCORES", 3 * 2 * 5 * 5)
    heads = [torch.randn(2, n, 5, 3, dtype=torch.float64, requires_grad=True) for n in (4, 2, 2)]
    given = *heads, mask and torch.randn(mask, dtype=torch.float64)

    def results():
        y = F.scaled_dot_product_attention(*given, is_causal=not mask, enable_gqa=True)
        return y, torch.autograd.grad(y.square().sum(), heads)

    with piecewise.HeadsInTurn():
        found = results()
    assert found[0].grad_fn.name() == "CatBackward0"
    torch.testing.assert_close(found, results())


@pytest.mark.slow
def test_a_decoder_passes_with_every_means_in_use(monkeypatch, as_if_large):
    monkeypatch.setattr(piecewise, "MOST_SCORES", 1)
    monkeypatch.setattr(plain, "CHUNK", 1024)
    forward = ZOO["llama"].export(ZOO["llama"].model())
    program = forward.apply(*P.training(P.AdamW(1e-3), precision="bf16", max_norm=1.0))
    sg.testing.assert_matches_baseline(program, device="cpu")
