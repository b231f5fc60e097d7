"""FuseAttention gives a mask by its structure wherever it has one, for all sizes and feeds."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.ir import arguments, is_computation, tensor_type
from stepgraph.ops import fused_attention
from tests.support.fusions import Net

LOWEST = torch.finfo(torch.float32).min


def feed(rows, length):
    """`ids` serve as padding with holes, as documents in any order, and as positions."""
    ids = torch.randint(4, (rows, length))
    ids[0] = torch.arange(length) % 5
    return {"x": torch.randn(rows, 2, length, 8).bfloat16(), "ids": ids}


def fused(*masks):
    """Each attention's arguments, once the results are known to be eager's."""

    def averages(_, x, ids):
        index, zeros = torch.arange(x.shape[2]), x * 0
        once = {mask_of: mask_of(index[:, None], index[None], ids) for mask_of in masks}
        made = map(once.get, masks)
        return torch.stack([F.scaled_dot_product_attention(zeros, zeros, x, m) for m in made])

    dynamic = {"x": ["batch", None, "seq"], "ids": ["batch", "seq"]}
    program = sg.export(
        Net(lambda m, x, ids: averages(m, x, ids).float()), feed(3, 6), dynamic=dynamic, check=False
    )
    program = program.apply(P.FuseAttention())
    exe = sg.Executor(program, device="cpu", backend="reference")
    for given in feed(1, 2), feed(2, 7), feed(4, 23):
        found, expected = exe.run(given, ["y"])["y"], averages(None, **given).float()
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    nodes = list(filter(is_computation, program._body.graph.nodes))
    return [arguments(node) for node in nodes if node.target is fused_attention], nodes


def queries(x):
    return x[:, None, :, None]


def keys(x):
    return x[:, None, None]


def square(ids, **options):
    return torch.ones(ids.shape[1], ids.shape[1], **options)


def documents(positions):
    numbers = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return queries(numbers) == keys(numbers)


STRUCTURED = {
    "padding": lambda q, k, ids: keys(ids > 0),
    "padding of both": lambda q, k, ids: queries(ids > 0) * keys(ids > 0),
    "causal with padding": lambda q, k, ids: (k <= q) & keys(ids.bool()),
    "documents": lambda q, k, ids: (k <= q) & documents(ids),
    "documents by positions": lambda q, k, ids: (keys(ids) <= queries(ids)) & documents(ids),
    "documents that are fed": lambda q, k, ids: (ids[:, :, None] == ids[:, None])[:, None],
    "other documents": lambda q, k, ids: queries(ids) != keys(ids),
    "from a document's start": lambda q, k, ids: (k <= q) & (k >= q - queries(ids)),
    "window": lambda q, k, ids: (k <= q) & (q - k < 4),
    "window on both sides": lambda q, k, ids: (q - k).abs() <= 3,
    "window of each head": lambda q, k, ids: (
        (k <= q) & (q - k < torch.tensor([2, 5])[:, None, None])
    ),
    "window by the size": lambda q, k, ids: 2 * (q - k) < ids.shape[1],
    "chunks": lambda q, k, ids: (k <= q) & (k // 4 == q // 4),
    "prefix": lambda q, k, ids: (k <= q) | (k < keys(ids[:, :1])),
    "window or global keys": lambda q, k, ids: ((q - k).abs() < 2) | keys(ids == 0),
    "either but not both": lambda q, k, ids: (k <= q) ^ keys(ids == 0),
    "band": lambda q, k, ids: square(ids, dtype=torch.bool).tril().triu(-3),
    "transposed": lambda q, k, ids: (square(ids).tril(2).t() * keys(ids > 0)) != 0,
    "repeated": lambda q, k, ids: ((k <= q) & (ids > 0)[:, None]).unsqueeze(1).repeat(1, 2, 1, 1),
    "cut": lambda q, k, ids: torch.ones(ids.shape[1] + 2, ids.shape[1]).tril().bool()[2:],
    "nothing": lambda q, k, ids: square(ids) == 0,
    "additive": lambda q, k, ids: torch.where((k <= q) & keys(ids > 0), 0, -torch.inf),
    "additive and finite": lambda q, k, ids: (1.0 - ((k <= q) & keys(ids > 0)).float()) * LOWEST,
    "additive of keys": lambda q, k, ids: keys((ids == 0).float()) * LOWEST,
    "filled twice": lambda q, k, ids: (
        (square(ids) * LOWEST).triu(1).masked_fill(keys(ids == 0), LOWEST)
    ),
}
DENSE = {
    "dilated": lambda q, k, ids: (q - k) % 2 == 0,
    "product": lambda q, k, ids: q * k < 30,
    "rounded": lambda q, k, ids: (q * 100).bfloat16() <= (k * 100).bfloat16(),
    "wrapped": lambda q, k, ids: (q * 20).to(torch.int8) - (k * 20).to(torch.int8) >= 0,
    "flipped": lambda q, k, ids: (k <= q).flip(0),
    "additive": lambda q, k, ids: torch.where(q * k < 30, 0, LOWEST),
}
BIASES = {
    "mild": lambda q, k, ids: torch.where(k <= q, 0, -5.0),
    "of integers, which may be 2": lambda q, k, ids: (1.0 - keys(ids)) * -1.5,
    "by distance": lambda q, k, ids: (q - k).abs() * -0.5,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STRUCTURED)
def test_no_matrix_is_built_for_a_mask_with_a_structure(name):
    (given,), nodes = fused(STRUCTURED[name])
    assert given["ranges"] and not (given["mask"] or given["bias"])
    assert all(str(tensor_type(node).shape).count("seq") < 2 for node in nodes)


@pytest.mark.quick(3)
@pytest.mark.parametrize("name", DENSE)
def test_any_other_stays_a_matrix(name):
    (given,), _ = fused(DENSE[name])
    assert given["mask"] and not (given["ranges"] or given["bias"])


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", BIASES)
def test_what_does_not_just_forbid_is_a_bias(name):
    (given,), _ = fused(BIASES[name])
    assert given["bias"] and not (given["ranges"] or given["mask"] or given["is_causal"])


@pytest.mark.parametrize("low", [-1e4, -1e9])
def test_a_value_that_scores_could_outweigh_is_kept(low):
    (given,), _ = fused(lambda q, k, ids: torch.where(k <= q, 0, low))
    assert given["is_causal"] and given["fill"] == low and not given["bias"]


def test_a_mask_is_taken_out_of_a_bias():
    def mask(q, k, ids):
        return (k <= q) & keys(ids > 0)

    found, _ = fused(
        lambda q, k, ids: torch.where(mask(q, k, ids), (q - k) * 0.1, LOWEST),
        lambda q, k, ids: torch.where(mask(q, k, ids), 0, LOWEST) + (q - k) * 0.1,
    )
    assert [given["fill_replaces"] for given in found] == ["bias", ""]
    assert all(given["ranges"] and given["bias"] and given["fill"] == LOWEST for given in found)


def test_a_causal_window_is_one_term_and_layers_share_it():
    window = STRUCTURED["window"]
    (first, second), _ = fused(window, window)
    assert tensor_type(first["labels"]).shape[:2] == (1, 1) and first["ranges"] is second["ranges"]


def random_mask(chooser, depth=2):
    if depth:
        left, right = (
            random_mask(chooser, depth - 1),
            random_mask(chooser, chooser.randrange(depth)),
        )
        join = chooser.choice(
            [operator.and_, operator.or_, lambda a, b: a & ~b, lambda a, b: ~(a & b)]
        )
        return lambda *given: join(left(*given), right(*given))
    a, b, c, d, shift = (chooser.choice([0, 1, 1, -1, 2]) for _ in range(5))
    compare = getattr(operator, chooser.choice(["lt", "le", "gt", "ge", "eq", "ne"]))
    return lambda q, k, ids: compare(a * q - b * k + c * keys(ids), d * queries(ids) + shift)


@pytest.mark.slow
def test_random_formulas_keep_their_meaning():
    chooser = random.Random(0)
    found, _ = fused(*(random_mask(chooser) for _ in range(8)))
    assert sum(bool(given["ranges"]) for given in found) >= 6
