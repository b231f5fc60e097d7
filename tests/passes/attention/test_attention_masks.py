"""Simplify drops a mask only if it is causal, or allows everything, at every size."""

import operator
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager

LENGTHS = {"x": ["batch", "seq"]}
LOWEST = torch.finfo(torch.float32).min
TABLE = torch.ones(400, 400, dtype=torch.bool)


class Averages(nn.Module):
    """Each query gets the mean of the values that it may see, so every entry of a mask counts."""

    def __init__(self, masks):
        super().__init__()
        self.masks = masks

    def forward(self, x):
        index, values = torch.arange(x.shape[1]), x[:, None].expand(-1, 2, -1, -1)
        masks = (mask_of(index[:, None], index[None], x) for mask_of in self.masks)
        zeros = torch.zeros_like(values)
        return torch.stack([F.scaled_dot_product_attention(zeros, zeros, values, m) for m in masks])


def folded(*masks, dynamic=LENGTHS, sizes=((1, 1), (2, 2), (5, 7), (2, 300))):
    """How many masks of each kind went, once the results are known to equal eager's."""
    model = Averages(masks)
    program = sg.export(model, {"x": torch.randn(3, 6, 4)}, dynamic=dynamic).apply(P.Simplify())
    exe = sg.Executor(program, device="cpu", backend="reference")
    for batch, length in sizes:
        x = torch.randn(batch, length, 4)
        (found,) = exe.run({"x": x}).values()
        torch.testing.assert_close(found, model(x), equal_nan=True)
    notes = re.findall(r"(\d+) (\S+) attention masks", program.history[-1])
    return {kind: int(count) for count, kind in notes}


def square(x, **options):
    return torch.ones(x.shape[1], x.shape[1], **options)


def same_sequence(positions, q, k, x):
    """How Hugging Face's models find sequences that are packed into one row."""
    positions = positions.expand(x.shape[0], -1)
    numbers = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    rows = torch.arange(x.shape[0])[:, None, None, None]
    return numbers[rows, q] == numbers[rows, k]


LOWER, BAND = TABLE.tril(), TABLE.tril().triu(-50)
CAUSAL = {
    "compared": lambda q, k, x: k <= q,
    "subtracted": lambda q, k, x: q - k + 1 > 0,
    "negated": lambda q, k, x: ~(2 * k > 2 * q),
    "from the end": lambda q, k, x: x.shape[1] - k >= x.shape[1] - q,
    "additive": lambda q, k, x: torch.where(k <= q, 0.0, LOWEST),
    "scaled": lambda q, k, x: (1.0 - (k <= q).float()) * LOWEST,
    "tril": lambda q, k, x: square(x, dtype=torch.bool).tril(),
    "triu": lambda q, k, x: (square(x) * -torch.inf).triu(1),
    "filled": lambda q, k, x: (square(x) * 0).masked_fill(square(x).triu().t() == 0, -1e30),
    "counted": lambda q, k, x: square(x).cumsum(1) <= square(x).cumsum(0),
    "not packed": lambda q, k, x: (k <= q) & same_sequence(k, q, k, x),
    "stored": lambda q, k, x: LOWER[: x.shape[1], : x.shape[1]],
}
# On the example, each of these is causal or allows everything.
LOOKALIKES = {
    "window": lambda q, k, x: (k <= q) & (k > q - 20),
    "window in two steps": lambda q, k, x: (k <= q) & (k > q - 20 - 20 - 20),
    "window of blocks": lambda q, k, x: (k <= q) & (q // 16 - k // 16 < 4),
    "window by a quotient": lambda q, k, x: (k <= q) & ((q - k) / 64 < 2),
    "window by a factor": lambda q, k, x: ((q - k) * 0.01).abs() < 1,
    "window for each head": lambda q, k, x: q - k < torch.tensor([32, 64])[:, None, None],
    "window too long to try": lambda q, k, x: (k <= q) & (k - q > -16384),
    "blocks": lambda q, k, x: k // 16 == q // 16,
    "prefix": lambda q, k, x: (k <= q) | (k < x.shape[1] // 32),
    "all but one distance": lambda q, k, x: q - k != 100,
    "product": lambda q, k, x: (k * (q - k) < 1000) & (k <= q),
    "rounded": lambda q, k, x: k.bfloat16() <= q.bfloat16(),
    "wrapped": lambda q, k, x: k.to(torch.int8) <= q.to(torch.int8),
    "band": lambda q, k, x: square(x, dtype=torch.bool).tril().triu(-50),
    "stored band": lambda q, k, x: BAND[: x.shape[1], : x.shape[1]],
    "packed": lambda q, k, x: (k <= q) & same_sequence(k % 100, q, k, x),
    "by row": lambda q, k, x: (k <= q) | (torch.arange(x.shape[0]) > 3)[:, None, None, None],
    "by the data": lambda q, k, x: (k <= q) | (x[0, :, 0] > 99),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_mask_becomes_a_flag(name):
    assert folded(CAUSAL[name]) == {"causal": 1}


def test_a_mask_that_allows_everything_goes():
    masks = (lambda q, k, x: (q >= 0) & (k < x.shape[1]), lambda q, k, x: square(x) - 1)
    assert folded(*masks) == {"all-true": 2}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_mask_that_differs_at_another_size_stays(name):
    assert not folded(LOOKALIKES[name])


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "mask_of",
    [CAUSAL["compared"], CAUSAL["additive"], lambda q, k, x: q + k >= 0, LOOKALIKES["window"]],
    ids=["causal", "additive", "all true", "window"],
)
def test_gradients_are_kept_too(mask_of):
    def function(m, x):
        index, h = torch.arange(x.shape[1]), m.fc(x).unsqueeze(1)
        return F.scaled_dot_product_attention(h, h, h, mask_of(index[:, None], index[None], x))

    model, (feed, longer) = (
        Net(function, fc=nn.Linear(8, 8)),
        ({"x": torch.randn(3, length, 8)} for length in (6, 30)),
    )
    program = assert_equals_eager(model, feed, P.Simplify(), dynamic=LENGTHS, other_feeds=[longer])
    assert ("attention masks" in program.history[-1]) == (mask_of is not LOOKALIKES["window"])


def test_a_mask_that_does_more_than_forbid_stays():
    assert not folded(lambda q, k, x: (k - q) * 0.1)


@pytest.mark.parametrize("low", [-1e4, -65504.0, -1e9])
def test_so_does_one_that_large_scores_outweigh(low):
    def function(m, x):
        mask = torch.full((6, 6), low).triu(1)
        return F.scaled_dot_product_attention(x, x.flip(1), m.fc(x.sign()), mask)

    model, x = Net(function, fc=nn.Linear(8, 8)), torch.randn(2, 6, 8)
    assert_equals_eager(model, {"x": x}, P.Simplify(), other_feeds=[{"x": x * 1e5}])


def test_a_window_beyond_a_fixed_length_is_causal():
    windows = LOOKALIKES["window"], LOOKALIKES["window of blocks"]
    assert folded(*windows, dynamic=None, sizes=[(3, 6)]) == {"causal": 2}
    assert folded(windows[0], dynamic={"x": ["batch"]}, sizes=[(9, 6)]) == {"causal": 1}


@pytest.mark.parametrize(("longest", "expected"), [(20, {"causal": 1}), (21, {})])
def test_so_is_one_beyond_the_lengths_that_the_model_allows(longest, expected):
    def window(q, k, x):
        assert x.shape[1] <= longest
        return LOOKALIKES["window"](q, k, x)

    assert folded(window, sizes=[(2, longest)]) == expected


def random_mask(chooser):
    def term():
        a, b, c, d = (chooser.choice([0, 0, 1, 1, -1, 2]) for _ in range(4))
        shift = chooser.choice([0, 0, 1, -1, 40, -40])
        bend = chooser.choice([*[lambda t: t] * 6, lambda t: t // 16, abs, lambda t: t.float()])
        return lambda q, k, x: bend(a * q + b * k + c * d * x.shape[1] + shift)

    compare = getattr(operator, chooser.choice(["lt", "le", "gt", "ge", "eq", "ne"]))
    left, right, join = term(), term(), chooser.choice([operator.and_, operator.or_])
    return lambda q, k, x: join(k <= q, compare(left(q, k, x), right(q, k, x)))


@pytest.mark.slow
def test_random_masks_keep_their_meaning():
    chooser = random.Random(0)
    counts = folded(*(random_mask(chooser) for _ in range(150)), sizes=[(1, 1), (2, 3), (1, 130)])
    assert counts["causal"] >= 20 and counts["all-true"] >= 5
