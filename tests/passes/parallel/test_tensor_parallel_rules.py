"""Each rule for carrying a layout through an op, and each reason to stop, on a small model."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.sharding import assert_all_ranks_match, eager, observe, split_parameters


class Between(nn.Module):
    """`inner` between two linear layers. It gets 4 heads of width 6, as [batch, 5, 24]."""

    def __init__(self, inner, width=24):
        super().__init__()
        self.inner, self.up = inner, nn.Linear(8, width)
        self.gain, self.table = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(5, 4))
        self.down = nn.Linear(inner(self, torch.zeros(2, 5, width)).shape[-1], 8)

    def forward(self, x, direction):
        y = self.down(self.inner(self, self.up(x)))
        return {"loss": (y * direction).sum(-1).mean(), "y": y}


def heads(h, width=6):
    return h.unflatten(-1, (-1, width)).transpose(1, 2)


def merged(h):
    return h.movedim(1, 2).flatten(2)


def attend(q, k, v, **options):
    return merged(F.scaled_dot_product_attention(q, k, v, **options))


def by_einsum(m, h):
    q = h.view(-1, 5, 4, 6)
    weights = torch.einsum("bihd,bjhd->bhij", q, q.cos()).tril().softmax(-1)
    return torch.einsum("...hij,...jhd,d->...ihd", weights, q, m.gain).flatten(2)


def interleaved_groups(m, h):
    """[key head, (2 queries, key, value), width], as Falcon lays it out."""
    groups = h.view(-1, 5, 2, 4, 3)
    q, k, v = groups[:, :, :, :2].flatten(2, 3), groups[:, :, :, 2], groups[:, :, :, 3]
    return attend(*(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True, is_causal=True)


def repeated_keys(m, h):
    q, k = h.view(-1, 5, 2, 3, 4).permute(0, 2, 3, 1, 4).split([2, 1], 2)
    k = k.squeeze(2).repeat_interleave(2, dim=1)
    return attend(q.flatten(1, 2), k, k.sin())


def rotated_in_place(m, h):
    q = heads(h).clone()
    q[..., :2] = torch.stack([-q[..., 1], q[..., 0]], -1)
    q[..., 5] = heads(h).amax(-1)
    return merged(F.pad(q, (1, 0)).flip(-1).cumsum(2))


def relative_positions(m, h):
    """Scores picked by distance, on [batch * head], as DeBERTa's are."""
    q = heads(h).flatten(0, 1)
    distances = (torch.arange(5)[:, None] - torch.arange(5)).abs().expand(q.shape[0], 5, 5)
    keys = (m.table.softmax(-1).T[:, None, :] * m.gain[:, None]).repeat(h.shape[0], 1, 1)
    weights = (q @ keys).gather(-1, distances).softmax(-1).repeat(1, 1, 2)
    return merged((weights @ q.repeat(1, 2, 1)).unflatten(0, (-1, 4)))


def sliced_qkv(m, h):
    return attend(*(heads(x, 2) for x in (h[..., :8], h.narrow(-1, 8, 8), h[..., -8:])))


CLOSING = {
    "gated": lambda m, h: (lambda a, b: F.silu(a) * b)(*h.chunk(2, -1)),
    "joined": lambda m, h: merged(heads(h) @ heads(h).mT @ torch.cat([heads(h)] * 2, -1)),
    "relative-positions": relative_positions,
    "repeated": lambda m, h: h.relu().repeat(1, 1, 2).unflatten(-1, (2, 24)).sum(-2),
    "sliced-qkv": sliced_qkv,
    "unbound-qkv": lambda m, h: attend(*h.view(-1, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()),
    "einsum": by_einsum,
    "interleaved-groups": interleaved_groups,
    "repeated-keys": repeated_keys,
    "one-key-head": lambda m, h: attend(heads(h), *[m.gain * m.table[None, None, :, :1]] * 2),
    "head-norm": lambda m, h: merged(
        F.layer_norm(heads(h), [6], m.gain) * heads(h).var(-1, True, True)
    ),
    "head-bias": lambda m, h: merged(heads(h) + m.table.softmax(-1).T[:, :, None]),
    "rotated-in-place": rotated_in_place,
    "concatenated-groups": lambda m, h: attend(
        *(heads(x, 3) for x in h.split([12, 6, 6], -1)), enable_gqa=True
    ),
    "spelled-out-norm": lambda m, h: (y := h - h.mean(-1, True)) / y.square().sum(-1, True).sqrt(),
    "largest-of-each-head": lambda m, h: merged(
        heads(h).scatter_add(-1, *reversed(heads(h).topk(2)))
    ),
    "complex": lambda m, h: torch.view_as_real(
        torch.view_as_complex(h.unflatten(-1, (4, 3, 2))) * 1j
    ).flatten(2),
    "one-head-each": lambda m, h: merged(
        heads(h, 12).mean(-1, keepdim=True).squeeze(-1)[..., None] * m.gain
    ),
}

BLOCKED = {
    "norm": (lambda m, h: F.layer_norm(h, [24]), "layer_norm .* works across"),
    "softmax": (lambda m, h: h.softmax(-1), "softmax .* works across"),
    "shared": (lambda m, h: h * h.sum(), "sum .* needs the whole result of linear in up"),
    "narrow": (lambda m, h: h.unflatten(-1, (2, 12)).sum(-1), "it has too few inputs"),
    "unknown": (lambda m, h: h.roll(1, -1), "roll .* has no rule"),
    "noise": (lambda m, h: h + 0 * torch.randn_like(h), "randn_like .* draws random numbers"),
    "norm-of-another": (lambda m, h: h * h.amax(-1, True), "amax .* needs the whole result"),
}


def batch(rows=3):
    return {"x": torch.randn(rows, 5, 8), "direction": torch.randn(rows, 5, 8)}


def sharded(model, *passes, size=2, **options):
    forward = sg.export(model, batch())
    return forward.apply(P.TensorParallel(size, **options), *passes, P.Backward())


def check(on_ranks, model, program, ranks=2):
    """Returns the split parameters. The batch size is not the example's."""
    feed = batch(4)
    observed = on_ranks(ranks, observe, program, feed)
    assert_all_ranks_match(observed, eager(model, feed))
    return split_parameters(model, observed)


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", CLOSING)
def test_a_region_closes_and_equals_eager(on_ranks, name):
    model = Between(CLOSING[name])
    assert check(on_ranks, model, sharded(model)) == {"up.weight", "up.bias", "down.weight"}


@pytest.mark.parametrize("name", BLOCKED)
def test_a_blocked_region_stays_whole_and_names_the_op(name):
    inner, reason = BLOCKED[name]
    program = sharded(Between(inner))
    assert program.history[0].startswith("TensorParallel(2): nothing to do")
    assert not program._body.axes
    assert re.search(f"whole: down.weight, as {reason}", program.history[0])


@pytest.mark.slow
def test_torchs_own_transformer_layers(on_ranks):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerDecoderLayer(8, 4, 12, dropout=0, batch_first=True)

        def forward(self, x, direction):
            return {"loss": (self.layer(x, x.cos()) * direction).sum(-1).mean()}

    model = Decoder()
    matrices = {name for name, p in model.named_parameters() if p.dim() == 2}
    assert check(on_ranks, model, sharded(model)) >= matrices


class Watched(Between):
    """Returns a value from inside the region, and reads a weight outside it."""

    def forward(self, x, direction):
        hidden = self.up(x).tanh()
        penalty = self.down.weight.square().sum()
        return {"loss": (self.down(hidden) * direction).mean() + penalty, "hidden": hidden}


def test_outputs_and_weights_that_others_read_stay_whole(on_ranks):
    model = Watched(lambda m, h: h)
    program = sharded(model)
    assert check(on_ranks, model, program) == {"up.weight", "up.bias"}
    assert "stored whole, for another op that reads it: down.weight" in program.history[0]


def test_the_gradient_of_a_feed_is_whole(on_ranks):
    model, feed = Between(lambda m, h: h.relu()), batch()
    program = sg.export(model, feed).apply(P.TensorParallel(2), P.Backward(inputs=["x"]))
    observed = on_ranks(2, observe, program, feed)
    expected = eager(model, feed | {"x": (x := feed["x"].clone().requires_grad_())})
    assert_all_ranks_match(observed, expected | {"x@GRAD": x.grad})


def three_heads(m, h):
    return attend(*[heads(h, 8)] * 3)


def test_heads_that_do_not_divide_are_refused_with_the_sizes():
    with pytest.raises(sg.StepgraphError) as caught:
        sharded(Between(three_heads))
    assert "does not divide by 2" in caught.value.cause
    assert "f32[batch,5,3,8] out evenly among 2 ranks" in caught.value.cause
    assert "divides the heads and widths (3)" in caught.value.fix
    assert "skip=['down']" in caught.value.fix


def test_both_remedies_for_uneven_heads_work(on_ranks):
    model = Between(three_heads)
    assert "whole: down.weight, as skip asks" in sharded(model, skip=["down"]).history[0]
    assert len(check(on_ranks, model, sharded(model, size=3), ranks=3)) == 3


def test_a_rank_count_that_does_not_fit_is_refused_at_startup():
    with pytest.raises(sg.StepgraphError, match="size 2, which does not divide 1 rank"):
        sg.Executor(sharded(Between(lambda m, h: h.relu())))


def test_one_rank_changes_nothing():
    assert sharded(Between(three_heads), size=1).history[0] == "TensorParallel(1): nothing to do"


@pytest.mark.parametrize("size", [0, -2, 2.0, "2", True, None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(sg.StepgraphError, match="whole number"):
        P.TensorParallel(size)


def test_a_wrong_place_in_the_pipeline_is_refused():
    forward = sg.export(Between(three_heads), batch())
    with pytest.raises(sg.StepgraphError, match="move TensorParallel before Backward"):
        forward.apply(P.Backward(), P.TensorParallel(3))
    with pytest.raises(sg.StepgraphError, match="keep only one"):
        forward.apply(P.TensorParallel(3), P.TensorParallel(3))
