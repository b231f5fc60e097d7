"""What may lie between a projection and its attention, and still leave them packed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net

LENGTH, WIDTH = 4, 16  # as many positions as the query has heads, so that a mix-up would fit
ANGLES = torch.randn(2, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0))


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def neighbours(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def by_parts(x, cos, sin):
    a, b, c, s = x[..., :8], x[..., 8:], cos[:, :8], sin[:, 8:]
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def by_pairs(x, cos, sin):
    x, both = x.unflatten(-1, (8, 2)), torch.stack([cos[:, :8], sin[:, :8]], -1)
    (a, b), (c, s) = x.unbind(-1), both.unbind(-1)
    return torch.stack([a * c - b * s, b * c + a * s], -1).flatten(3)


def as_complex(x, cos, sin):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:3], 8, 2))
    return torch.view_as_real(pairs * torch.complex(cos[:, :8], sin[:, :8])).flatten(3)


def partial(rotate, width):
    def function(x, cos, sin):
        return torch.cat(
            [rotate(x[..., :width], cos[:, :width], sin[:, :width]), x[..., width:]], -1
        )

    return function


def cut(x):
    return x.unflatten(2, (-1, WIDTH)).transpose(1, 2)


def both(function):
    return lambda m, q, k, v: (*(function(cut(x), *m.angles) for x in (q, k)), cut(v))


def gemma_norm(x, weight):
    return F.rms_norm(x.float(), [WIDTH], eps=1e-6) * (1 + weight)


def positions_first(m, q, k, v):
    cos, sin = m.angles[:, :, None, None]
    q, k = (halves(cut(x).permute(2, 0, 1, 3), cos, sin).permute(1, 2, 0, 3) for x in (q, k))
    return q, k, cut(v)


ROTATED = {
    "by parts": both(by_parts),
    "rolled": both(lambda x, cos, sin: x * cos + x.roll(8, -1) * sin),
    "positions first": positions_first,
}
PREPARED = {
    "neighbours": both(neighbours),
    "pairs": both(by_pairs),
    "complex": both(as_complex),
    "some halves": both(partial(halves, 6)),
    "some neighbours": both(partial(neighbours, 8)),
    "neighbours sorted into halves": both(
        lambda x, cos, sin: halves(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin)
    ),
    "layer norms alone": lambda m, q, k, v: (m.q_norm(cut(q)), m.k_norm(cut(k)), cut(v)),
    "one plus a weight": lambda m, q, k, v: (
        halves(gemma_norm(cut(q), m.q_norm.weight) * 0.5, *m.angles),
        halves(gemma_norm(cut(k), m.k_norm.weight), *m.angles),
        cut(v),
    ),
    "across heads": lambda m, q, k, v: both(halves)(m, m.q_wide(q), m.k_wide(k), v),
}
SCALED = {"a scaled query": lambda m, q, k, v: (cut(q * 3), cut(k) / 2, cut(v))}
LEFT_ALONE = {
    "only the query": lambda m, q, k, v: (halves(cut(q), *m.angles), cut(k), cut(v)),
    "other angles": lambda m, q, k, v: (
        halves(cut(q), *m.angles), halves(cut(k), *m.angles.flip(0)), cut(v)
    ),
    "angles of each head": lambda m, q, k, v: (
        halves(cut(q), *m.angles[:, :, None]), halves(cut(k), *m.angles[:, :2, None]), cut(v)
    ),
    "the last columns": both(
        lambda x, c, s: torch.cat([x[..., :8], halves(x[..., 8:], c[:, :8], s[:, :8])], -1)
    ),
    "a third term": both(lambda x, cos, sin: halves(x, cos, sin) + x.flip(-1) * sin),
    "rolled positions": both(lambda x, cos, sin: x * cos + x.roll(1, 2) * sin),
    "rotated twice": both(lambda x, cos, sin: halves(halves(x, cos, sin), sin, cos)),
    "one norm": lambda m, q, k, v: (m.q_norm(cut(q)), cut(k), cut(v)),
    "a norm afterwards": both(lambda x, c, s: F.rms_norm(halves(x, c, s), [WIDTH], eps=0.1)),
    "a value's norm": lambda m, q, k, v: (m.q_norm(cut(q)), m.k_norm(cut(k)), m.k_norm(cut(v))),
    "a negated query": lambda m, q, k, v: (cut(q * -1.0), cut(k), cut(v)),
    "angles from the value": lambda m, q, k, v: (
        *(halves(cut(x), cut(v)[:, :1].cos(), cut(v)[:, :1].sin()) for x in (q, k)), cut(v)
    ),
}  # fmt: skip


def fused(function, device="cpu", **layers):
    """The op counts, once the result and the gradients are near eager PyTorch's in fp32."""
    parts = {"q_norm": nn.LayerNorm(WIDTH), "k_norm": nn.LayerNorm(WIDTH)}
    parts |= {"q_wide": nn.RMSNorm(64, 1e-5), "k_wide": nn.RMSNorm(32, 1e-5)}
    model, feed = Net(function, **parts, **layers), {"x": torch.randn(2, LENGTH, 8)}
    model.register_buffer("angles", ANGLES)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    passes = P.Amp("fp16"), P.Simplify(), P.FuseNorm(), P.FuseLinears(), P.FuseAttention()
    program = sg.export(model, feed, dynamic={}, check=False).apply(*passes, P.Backward())
    if program.op_counts()["packed_attention"]:
        (expected := model(**feed)).pop("loss").backward()
        trained = ((n, p) for n, p in model.named_parameters() if p.grad is not None)
        expected |= {f"{name}@GRAD": parameter.grad for name, parameter in trained}
        found = sg.Executor(program, device=device, backend="reference").run(feed, list(expected))
        for name, exact in expected.items():
            assert (found[name].cpu() - exact).norm() < 0.01 * (exact.norm() + 1), name
    return program.op_counts()


def attending(prepare, device="cpu"):
    def function(m, x):
        heads = prepare(m, m.q(x), m.k(x), m.v(x))
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)

    return fused(function, device, q=nn.Linear(8, 64), k=nn.Linear(8, 32), v=nn.Linear(8, 32))


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ROTATED | PREPARED | SCALED)
def test_norms_and_rotations_in_any_spelling_keep_the_packed_form(name, device):
    counts = attending((ROTATED | PREPARED | SCALED)[name], device)
    assert (counts["packed_attention"], counts["add_norm"]) == (1, 0)
    assert (counts["rotary"], counts["norm_rotary"]) == (name in ROTATED, name in PREPARED)


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_the_kernels_do_not_compute_is_left_alone(name):
    counts = attending(LEFT_ALONE[name])
    assert (counts["fused_attention"], counts["packed_attention"]) == (1, 0)


ONE_LAYER = {
    "stacked": lambda y: y.unflatten(2, (3, 2, WIDTH)).permute(2, 0, 3, 1, 4).unbind(0),
    "selected": lambda y: [
        y.view(-1, LENGTH, 3, 2, WIDTH)[:, :, i].transpose(1, 2) for i in range(3)
    ],
    "sliced": lambda y: map(cut, (y[..., :32], y[..., 32:-32], y[..., -32:])),
    "head by head": lambda y: y.unflatten(2, (2, 3, WIDTH)).permute(3, 0, 2, 1, 4).unbind(0),
    "overlapping": lambda y: map(cut, (y[..., :32], y[..., 16:48], y[..., -32:])),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", ONE_LAYER)
def test_a_models_own_merged_projection_stays_packed_if_its_parts_lie_in_order(name):
    def function(m, x):
        return F.scaled_dot_product_attention(*ONE_LAYER[name](m.qkv(x)))

    counts = fused(function, qkv=nn.Linear(8, 96))
    assert counts["packed_attention"] == (name not in ("head by head", "overlapping"))


def test_attention_and_an_mlp_side_by_side_both_keep_their_fusions():
    def function(m, x):
        hidden = F.silu(m.gate(x)) * m.up(x)
        mixed = F.scaled_dot_product_attention(cut(m.q(x)), cut(m.k(x)), cut(m.v(x)))
        return mixed + cut(m.down(hidden))

    layers = {name: nn.Linear(8, 16) for name in ("q", "k", "v", "gate", "up")}
    counts = fused(function, **layers, down=nn.Linear(16, 16))
    assert counts["packed_attention"] == counts["gated_mlp"] == 1
