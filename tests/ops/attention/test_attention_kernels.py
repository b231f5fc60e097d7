"""The attention kernels against attention spelled out in float64, with the same dropout mask."""

import dataclasses
import itertools

import pytest
import torch

from stepgraph._ir.context import Context
from stepgraph._ops.attention import fused_attention, hopper, packed_attention
from stepgraph._ops.attention.choice import CUDNN_FORWARD
from stepgraph._ops.kernels import HOPPER_KERNEL, TRITON_KERNEL, without_hopper
from tests.support.attention import kept_weights, spelled_out, structure, structures

pytestmark = pytest.mark.gpu
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3}
KERNELS = {"hopper": HOPPER_KERNEL, "triton": TRITON_KERNEL, "cudnn": CUDNN_FORWARD}
KERNELS["relay"] = HOPPER_KERNEL  # with the backward of five matmuls, however short the rows
TRITON = pytest.param("triton", marks=pytest.mark.slow)
also_in_a_relay = pytest.mark.parametrize("context", ["hopper", "relay", TRITON], indirect=True)


def crossed(*more_kernels, **axes):
    """Every combination, for Hopper's kernels, which have other code for each. Triton's have one
    source and compile for seconds in each, so they get just enough to meet every value."""
    values = [list(axis) for axis in axes.values()]
    few = [[axis[-i % len(axis)] for axis in values] for i in range(1, max(map(len, values)) + 1)]
    cases = list(itertools.product(["hopper", *more_kernels], *values))
    cases += [pytest.param("triton", *case, marks=pytest.mark.slow) for case in few]
    return pytest.mark.parametrize(["context", *axes], cases, indirect=["context"], ids=str)


@pytest.fixture(params=["hopper", TRITON])
def context(request, monkeypatch):
    too_old, name = torch.cuda.get_device_capability() < (8, 0), KERNELS[request.param]
    if too_old or (name == HOPPER_KERNEL and without_hopper()):
        pytest.skip("needs another GPU")
    for op in (fused_attention, packed_attention):
        (chosen,) = (x for x in op.implementations if x.name == name)
        monkeypatch.setitem(vars(op), "implementations", [dataclasses.replace(chosen, slower=None)])
    if request.param == "relay":
        monkeypatch.setattr(hopper, "SHORTEST_FOR_RELAY", 0)
    context = Context(torch.device("cuda"))
    yield context
    assert set(context.kernels.values()) == {name}


def next_seed():
    """The one that the op will draw."""
    torch.manual_seed(1)
    seed = int(torch.randint(2**62, (), device="cuda"))
    torch.manual_seed(1)
    return seed


def assert_matches(fused, exact, inputs):
    """The result and the gradients, within rounding of float64's; twice, to the bit."""
    dtype = inputs[0].dtype

    def run(function, widen):
        leaves = [widen(x).detach().requires_grad_() for x in inputs]
        y = function(next_seed(), *leaves)
        torch.manual_seed(2)
        cotangent = torch.randn(y.shape, device="cuda")
        return y, *torch.autograd.grad(y, leaves, cotangent.to(dtype).to(y))

    found, again = run(fused, lambda x: x), run(fused, lambda x: x)
    for index, (x, y, z) in enumerate(
        zip(found, again, run(exact, torch.Tensor.double), strict=True)
    ):
        assert x.shape == z.shape and torch.equal(x, y), index
        error = (x.double() - z).norm() / z.norm().clamp(min=1)
        assert error <= TOLERANCE[dtype], f"tensor {index} is off by {error:.1e}"


def check(context, inputs, mask=None, p=0.0, is_causal=False, scale=None, trained=(), **more):
    options, names = (mask, p, is_causal, scale), list(trained)

    def given(tensors):
        return more | dict(zip(names, tensors[3:], strict=True))

    assert_matches(
        lambda seed, *x: fused_attention.run(context, *x[:3], *options, **given(x)),
        lambda seed, *x: spelled_out(*x[:3], *options, seed, **given(x)),
        [*inputs, *(more[name] for name in names)],
    )


def heads(queries, keys, *, width=64, counts=(3, 3), batches=2, dtype=torch.bfloat16):
    shapes = [(counts[0], queries), (counts[1], keys), (counts[1], keys)]
    return [torch.randn(batches, *shape, width, device="cuda").to(dtype) for shape in shapes]


@crossed(
    "relay",
    size=[(100, 40), (461, 8), (461, 64), (99, 80), (461, 128), (77, 136), (461, 256)],
    dtype=TOLERANCE,
    p=[0.1, 0.0],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_kernel(context, dtype, size, p, is_causal):
    length, width = size
    check(context, heads(length, length, width=width, dtype=dtype), None, p, is_causal)


@pytest.mark.parametrize(
    "lengths", [(3, 7), (5, 5), (64, 64), (65, 127), (128, 128), (70, 700), (700, 70)], ids=str
)
@pytest.mark.parametrize("counts", [(2, 2), (6, 2), (5, 1)], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
@also_in_a_relay
def test_lengths_and_shared_heads(context, lengths, counts, is_causal):
    batches = max(2, 256 // lengths[0])  # the rounding of a few rows varies by a factor of 3
    check(
        context, heads(*lengths, counts=counts, batches=batches), None, 0.25, is_causal, scale=0.2
    )


@pytest.mark.parametrize("lengths", [(70, 2100), (2300, 2050), (2100, 2100)], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_long_rows_of_wide_heads(context, lengths, is_causal):
    check(context, heads(*lengths, width=104, counts=(6, 2)), is_causal=is_causal)


@pytest.mark.parametrize("context", ["cudnn"], indirect=True)
@pytest.mark.parametrize(("width", "is_causal"), [(64, True), (128, False)])
def test_cudnns_forward_serves_our_backward(context, width, is_causal):
    inputs = heads(461, 461, width=width, counts=(4, 2))
    check(context, inputs, None, 0.0, is_causal, 0.2)
    check(context, [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs])


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", [None, "causal", "left padding", "window or first keys"])
@also_in_a_relay
def test_more_jobs_than_run_at_once(context, width, name):
    """Blocks then add to the queries' gradient in their second and later jobs."""
    mask = structures(701, "cuda", batches=7)[name] if name else {"is_causal": True}
    check(context, heads(701, 701, width=width, counts=(22, 11), batches=7), **mask)


@also_in_a_relay
def test_one_query(context):
    check(context, heads(1, 200), None, 0.1)


@pytest.mark.parametrize("length", [128, 256])
def test_more_heads_than_run_at_once(context, length):
    check(context, heads(length, length, counts=(7, 7), batches=83), is_causal=True)


@pytest.mark.parametrize(
    "shape",
    [(2, 1, 1, 200), (2, 1, 130, 200), (1, 4, 130, 200), (2, 4, 130, 1), (130, 200)],
    ids=str,
)
def test_masks(context, shape):
    mask = torch.rand(shape, device="cuda") < 0.7
    if shape[-2] > 1:
        mask[..., 3, :], mask[..., 5, :150] = False, False
    check(context, heads(130, 200, counts=(4, 2)), mask, 0.1)


def test_a_mask_on_short_rows(context):
    mask = torch.rand(2, 1, 100, 120, device="cuda") < 0.7
    mask[0, 0, 3] = False
    check(context, heads(100, 120), mask, 0.1)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_scores_that_keep_growing_or_lie_far_below_zero(context, dtype):
    query, key, value = heads(100, 300, dtype=dtype)
    query[..., 0], query[..., 1] = 2, 40
    key[..., 0], key[..., 1] = torch.linspace(-80, 80, 300), -40
    found = fused_attention.run(context, query, key, value, None, 0.0, False, None)
    exact = spelled_out(query.double(), key.double(), value.double(), None, 0, False, None, 0)
    assert (found - exact).norm() / exact.norm() <= TOLERANCE[dtype]


@pytest.mark.parametrize("p", [2**-10, 0.1, 0.484375, 0.5, 0.96875])
def test_the_mask_is_the_one_whose_statistics_are_tested(context, p):
    zeros = torch.zeros(2, 3, 128, 128, device="cuda", dtype=torch.float16)
    seed, value = next_seed(), zeros + torch.eye(128, device="cuda", dtype=torch.float16)
    weights = fused_attention.run(context, zeros, zeros, value, None, p, False, None)
    assert torch.equal(weights.flatten(0, 1).cpu() != 0, kept_weights(seed, 6, 128, 128, p))


@also_in_a_relay
def test_layouts_that_must_be_copied_or_need_not(context):
    query, key, value = heads(70, 70, width=72)
    check(context, [query[..., 8:], key[..., 1:65], value[:1, :, :, :64].expand(2, -1, -1, -1)])
    check(context, [x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3) for x in heads(70, 70)])


@pytest.mark.parametrize(("batches", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_nothing_to_attend_to(context, batches, queries, keys):
    check(context, heads(queries, keys, batches=batches))


def test_an_overflow_reaches_the_result(context):
    query, key, value = heads(70, 70, dtype=torch.float16)
    key[0, 0, 3] = torch.inf
    y = fused_attention.run(context, query, key, value, None, 0.0, False, None)
    assert y[0, 0].isnan().all() and y[1].isfinite().all()


@crossed(
    "relay",
    size=[(128, 64, 4), (77, 32, 4), (333, 40, 4), (333, 96, 2), (150, 256, 1), (1100, 32, 1)],
    dtype=TOLERANCE,
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_with_its_bias(context, dtype, size, is_causal):
    length, width, key_heads = size
    counts, options = [4, key_heads, key_heads], (None, 0.1, is_causal, None)
    packed = torch.randn(3, length, sum(counts) * width, device="cuda").to(dtype)

    def exact(seed, x, bias):
        whole = (x + (bias - bias.detach())).unflatten(2, (-1, width)).transpose(1, 2)
        return spelled_out(*whole.split(counts, 1), *options, seed)

    assert_matches(
        lambda seed, x, bias: packed_attention.run(context, x, bias, 4, key_heads, *options),
        exact,
        [packed, torch.randn_like(packed[0, 0])],
    )


each_structure = pytest.mark.parametrize("name", structures(5))
LOWEST = torch.finfo(torch.float32).min


@each_structure
@pytest.mark.parametrize(
    ("length", "width", "counts"),
    [(101, 64, (2, 2)), (1301, 64, (2, 1)), (701, 128, (2, 1)), (333, 256, (2, 1))],
    ids=str,
)
def test_structured_masks(context, name, length, width, counts):
    inputs = heads(length, length, width=width, counts=counts)
    check(context, inputs, **structures(length, "cuda")[name])


@pytest.mark.parametrize("name", ["window or first keys", "documents", "strided"])
def test_structured_masks_with_dropout_and_the_causal_flag(context, name):
    check(context, heads(1100, 1100), None, 0.1, True, **structures(1100, "cuda")[name])


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_tiles_that_are_wholly_masked_are_not_read(context, dense, width):
    query, key, value = (x.requires_grad_() for x in heads(640, 640, width=width))
    present = torch.arange(640, device="cuda") // 128 % 2 == 0
    given = structure([(torch.ones(1, 640).cuda(), present[None], torch.ones(1, 640).cuda())])
    options = {"mask": present.repeat(640, 1)} if dense else {"mask": None, **given}
    poisoned = [torch.where(present[:, None], x, torch.nan) for x in (key, value)]
    y = fused_attention.run(
        context, query, *poisoned, dropout_p=0, is_causal=False, scale=None, **options
    )
    assert y.isfinite().all() and torch.autograd.grad(y.sum(), query)[0].isfinite().all()


@pytest.mark.parametrize("widths", [(192, 128), (32, 64), (128, 40)], ids=str)
@also_in_a_relay
def test_values_of_another_width(context, widths):
    query, key, _ = heads(100, 120, width=widths[0])
    check(context, [query, key, heads(100, 120, width=widths[1])[2]], is_causal=True)


@pytest.mark.parametrize(
    "shape",
    [(1, 4, 130, 200), (2, 1, 130, 200), (2, 4, 1, 200), (130, 200), (2, 4, 130, 200)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_trained_bias(context, shape, dtype):
    bias = torch.randn(shape[::-1], device="cuda").to(dtype).permute(*range(len(shape))[::-1])
    check(context, heads(130, 200, counts=(4, 2)), None, 0.1, trained=["bias"], bias=bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_bias_that_repeats_along_the_batch(context, dtype):
    options = None, 0.0, False, None
    assert_matches(
        lambda _, q, k, v, bias: fused_attention.run(context, q, k, v, *options, bias=bias),
        lambda _, q, k, v, bias: spelled_out(q, k, v, *options, 0, bias=bias.repeat(4, 1, 1, 1)),
        [*heads(49, 49, width=32, batches=12), torch.randn(3, 3, 49, 49, device="cuda").to(dtype)],
    )


@crossed(dtype=TOLERANCE, width=[64, 128, 256], p=[0.0, 0.1])
def test_a_bias_and_sinks_under_a_window(context, dtype, width, p):
    """With many heads, since the relative error of a few sinks' gradients varies widely."""
    bias, sinks = torch.randn(24, 333, 333, device="cuda").to(dtype), torch.randn(24).cuda() + 2
    more = {"bias": bias, "sinks": sinks}
    inputs = heads(333, 333, width=width, counts=(24, 12), dtype=dtype)
    check(context, inputs, None, p, trained=more, **more, **structures(333, "cuda")["window"])


@crossed(width=[64, 128, 256], p=[0.1, 0.0])
def test_a_soft_cap(context, width, p):
    check(context, heads(333, 333, width=width), None, p, True, 0.3, softcap=3.0)


@pytest.mark.parametrize("fill", [LOWEST, -3.0])
@crossed(replaced=["", "product", "bias", "both"], width=[64, 256])
def test_a_finite_fill_spreads_a_blind_query_over_all_keys(context, fill, replaced, width):
    more = {"fill": fill, "fill_replaces": replaced, **structures(333, "cuda")["left padding"]}
    bias = torch.randn(3, 333, 333, device="cuda")
    check(context, heads(333, 333, width=width), trained=["bias"], bias=bias, **more)


def test_a_bias_as_low_as_the_fill_gives_forbidden_keys_weight(context):
    bias = torch.where(torch.arange(333, device="cuda") < 100, LOWEST, 0)
    more = {"fill": LOWEST, "fill_replaces": "product"}
    check(context, heads(333, 333), is_causal=True, bias=bias, **more)


@pytest.mark.parametrize("size", [1, 400])
def test_a_mild_fill_is_skipped_only_while_no_score_can_outweigh_it(context, size):
    query, key, value = heads(200, 200)
    query[..., 0], key[..., 0], key[:, :, 150, 0] = size, 0, size
    options = None, 0.0, True, None
    found = fused_attention.run(context, query, key, value, *options, fill=-1e4)
    exact = spelled_out(query.double(), key.double(), value.double(), *options, 0, fill=-1e4)
    assert (found - exact).norm() / exact.norm() <= TOLERANCE[query.dtype]
    value[:, :, 150] = torch.nan
    first = fused_attention.run(context, query, key, value, *options, fill=-1e4)[:, :, :128]
    assert first.isfinite().all() == (size == 1)
