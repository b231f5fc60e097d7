"""Attention as a product, a softmax and a product, in the ways that models write it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.attention import fused_attention, packed_attention
from stepgraph.ir import arguments, tensor_type
from tests.support.fusions import Net

LOWEST = torch.finfo(torch.float32).min
FUSIONS = (P.Amp("bf16"), P.Simplify(), P.FuseLinears(), P.FuseAttention())


def past(q):
    index = torch.arange(q.shape[-2])
    return index <= index[:, None]


def additive(allowed):
    return torch.where(allowed, 0.0, LOWEST)


def learned(m, q):
    index = torch.arange(q.shape[-2])
    return m.table[:, (index - index[:, None]).clamp(-3, 3)]


def by_rows(m, q, k, v, seen):
    """As Bloom, with heads and batch in one dimension, and a bias for each key."""
    rows, heads, length, width = q.shape
    slopes = (m.table[:, :1, None] * torch.arange(length)).repeat(rows, 1, 1)
    q, k, v = (x.reshape(-1, length, width) for x in (q, k, v))
    scores = torch.baddbmm(slopes, q, k.mT, beta=0.5, alpha=0.25).view(rows, heads, length, length)
    weights = (scores + additive(seen)).softmax(-1).view(-1, length, length)
    return torch.bmm(weights, v)


def with_sinks(m, q, k, v, seen):
    sinks = m.table[:, 0].reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
    scores = torch.cat([q @ k.mT * 0.25 + additive(seen), sinks], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def in_windows(m, q, k, v, seen):
    """As Swin, whose mask has a dimension of its own."""
    rows, heads, length, _ = q.shape
    q, k, v = (torch.cat([x, x * 0.5]) for x in (q, k, v))
    scores = (q * 0.25) @ k.mT + learned(m, q)
    shifted = torch.stack([past(q), past(q).mT]).float() * -100
    scores = scores.view(rows, 2, heads, length, length) + shifted[None, :, None]
    return scores.view(-1, heads, length, length).softmax(-1) @ v


def by_einsum(m, q, k, v, seen):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = torch.einsum("bjhd,bihd->bhij", k, q).softmax(-1)
    return torch.einsum("...hij,...jhd->...ihd", weights, v)


def zeroed(m, q, k, v, seen):
    hidden = ~seen
    return (q @ k.mT).masked_fill(hidden, LOWEST).softmax(-1).masked_fill(hidden, 0) @ v


# With the arguments of the op that each must set.
TAKEN = {
    "plain": (lambda m, q, k, v, seen: (q @ k.mT / 4).softmax(-1) @ v, ""),
    "causal": (
        lambda m, q, k, v, seen: (q @ k.mT).masked_fill(~past(q), -torch.inf).softmax(-1) @ v,
        "is_causal",
    ),
    "capped": (
        lambda m, q, k, v, seen: ((q @ k.mT / 2).tanh() * 3 + additive(seen)).softmax(-1) @ v,
        "ranges fill softcap",
    ),
    "filled with little": (
        lambda m, q, k, v, seen: (
            ((q @ k.mT + learned(m, q)).masked_fill(~seen, -4) / 2).softmax(-1) @ v
        ),
        "ranges bias fill fill_replaces",
    ),
    "masked twice": (
        lambda m, q, k, v, seen: (
            (torch.where(past(q), q @ k.mT, LOWEST) + additive(seen)).softmax(-1) @ v
        ),
        "is_causal bias fill fill_replaces",
    ),
    "filled twice": (
        lambda m, q, k, v, seen: (
            (q @ k.mT).masked_fill(~past(q), -1e9).masked_fill(~seen[:, :, -1:], -1e9).softmax(-1)
            @ v
        ),
        "ranges fill fill_replaces",
    ),
    "a learned temperature": (
        lambda m, q, k, v, seen: (q @ k.mT * m.table[:, :1, None].exp()).softmax(-1) @ v,
        "",
    ),
    "one head": (lambda m, q, k, v, seen: (q[:, 0] @ k[:, 0].mT).softmax(-1) @ v[:, 1], ""),
    "one key head": (lambda m, q, k, v, seen: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1], ""),
    "by rows": (by_rows, "ranges bias fill"),
    "sinks": (with_sinks, "ranges fill sinks"),
    "windows": (in_windows, "bias"),
    "einsum": (by_einsum, ""),
    "zeroed": (zeroed, "ranges"),
}
LEFT = {
    "over the queries": lambda m, q, k, v, seen: (q @ k.mT).softmax(-2) @ v,
    "weights read again": lambda m, q, k, v, seen: (w := (q @ k.mT).softmax(-1)) @ v + w[..., :1],
    "weights transposed": lambda m, q, k, v, seen: (q @ k.mT).softmax(-1).mT @ v,
    "weights on the right": lambda m, q, k, v, seen: v.mT @ (q @ k.mT).softmax(-1),
    "weights cut": lambda m, q, k, v, seen: (q @ k.mT).softmax(-1)[..., :-1] @ v[:, :, :-1],
    "weights masked": lambda m, q, k, v, seen: (q @ k.mT).softmax(-1).masked_fill(seen, 0) @ v,
    "filled with two values": lambda m, q, k, v, seen: (
        (q @ k.mT).masked_fill(seen, -2).masked_fill(past(q), -3).softmax(-1) @ v
    ),
    "negated": lambda m, q, k, v, seen: (q @ k.mT * -1).softmax(-1) @ v,
    "scaled for each key": lambda m, q, k, v, seen: (q @ k.mT * k[..., None, :, 0]).softmax(-1) @ v,
    "capped after a bias": lambda m, q, k, v, seen: (
        (q @ k.mT + learned(m, q)).tanh().softmax(-1) @ v
    ),
}


def batch(rows=3, length=6):
    """Rows are padded on the left, so that some queries see no key."""
    return {
        "x": torch.randn(rows, length, 16),
        "present": torch.arange(length) >= torch.arange(rows)[:, None],
    }


def exported(attend):
    def function(m, x, present):
        heads = (f(x).unflatten(2, (2, 8)).transpose(1, 2) for f in (m.q, m.k, m.v))
        return attend(m, *heads, past(x) & present[:, None, None]).square()

    model = Net(function, **{name: nn.Linear(16, 16) for name in "qkv"})
    model.table, sizes = nn.Parameter(torch.randn(2, 7)), ["batch", "length"]
    return sg.export(model, batch(), dynamic={"x": sizes, "present": sizes}, check=False)


def calls(program):
    targets = fused_attention, packed_attention
    return [node for node in program._body.graph.nodes if node.target in targets]


@pytest.mark.slow
@pytest.mark.parametrize("name", TAKEN)
def test_it_is_fused_and_computes_the_same(name, device):
    attend, expected = TAKEN[name]
    program = exported(attend).apply(*FUSIONS, P.Backward())
    (call,) = calls(program)
    options = ["mask", "is_causal", "ranges", "bias", "fill", "fill_replaces", "softcap", "sinks"]
    assert [option for option in options if arguments(call)[option]] == expected.split()
    sg.testing.assert_matches_baseline(program, [batch(4, 11)], device=device, backend="reference")


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", LEFT)
def test_what_only_looks_like_it_is_left(name):
    assert not calls(exported(LEFT[name]).apply(*FUSIONS))


@pytest.mark.slow
def test_a_bias_for_each_window_is_not_copied_for_each_row():
    (call,) = calls(exported(in_windows).apply(*FUSIONS))
    assert tensor_type(arguments(call)["bias"]).shape[:2] == (2, 2)


def test_its_dropout_is_taken_in_and_its_projection_packed():
    forward = exported(lambda m, q, k, v, seen: F.dropout((q @ k.mT).softmax(-1), 0.25) @ v)
    (call,) = calls(forward.apply(*FUSIONS))
    assert call.target is packed_attention and arguments(call)["dropout_p"] == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["capped", "filled with little", "sinks"])
def test_onnx_runtime_gives_the_same(name):
    pytest.importorskip("onnxruntime")
    program = exported(TAKEN[name][0]).apply(P.Amp("fp16"), *FUSIONS[1:], P.Backward())
    fetch, feed = ["y", "q.weight@GRAD"], batch(4, 11)
    found, expected = (
        sg.Executor(program, device="cpu", backend=b).run(feed, fetch)
        for b in ("onnxruntime", "reference")
    )
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=1e-2)
