"""The layer ops against stock ops in float64: kernels on the GPU, plain definitions on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from stepgraph._ir.context import Context
from stepgraph._ops.batch_norm import fused_batch_norm
from stepgraph._ops.column_sums import _finish
from stepgraph._ops.cross_entropy import linear_cross_entropy
from stepgraph._ops.dropout import dropout_mask, unpack_mask
from stepgraph._ops.dropout.cuda import _draw
from stepgraph._ops.kernels import KERNEL
from stepgraph._ops.linear import ACTIVATIONS, bias_activation, split_linear
from stepgraph._ops.norm import add_norm
from stepgraph._ops.rotary import rotary
from tests.support.dropout import draw_octets, split_mix

F32 = torch.float32
TOLERANCE = {F32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


@pytest.fixture
def context(device):
    context = Context(torch.device(device))
    yield context
    assert device == "cpu" or all(
        KERNEL in v or v == "Hopper kernel" or "close to 0" in v for v in context.kernels.values()
    )


def assert_matches(fused, stock, inputs, dtype):
    """Results and gradients, each within the dtype's rounding of float64's; twice, to the bit."""

    def run(function, widen):
        leaves = [widen(x).detach().requires_grad_() for x in inputs]
        results = function(*leaves)
        generator = torch.Generator().manual_seed(1)
        live = [y for y in results if y.requires_grad]
        cotangents = [torch.randn(y.shape, generator=generator).to(dtype).to(y) for y in live]
        return [*results, *torch.autograd.grad(live, leaves, cotangents)]

    found, again = run(fused, lambda x: x), run(fused, lambda x: x)
    for index, (x, y, exact) in enumerate(
        zip(found, again, run(stock, torch.Tensor.double), strict=True)
    ):
        assert x.shape == exact.shape and torch.equal(x, y), index
        error = (x.double() - exact).norm() / exact.norm().clamp(min=1e-30)
        assert error <= TOLERANCE[dtype], f"tensor {index} is off by {error:.1e}"


def random(context, dtype, *shape):
    return torch.randn(shape, device=context.device).to(dtype)


def rows_for(context, many):
    """On the GPU, enough for every block to take several turns."""
    return many if context.device.type == "cuda" else 5


@each_dtype
@pytest.mark.parametrize("width", [8, 264, 768, 6144])
@pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])
def test_add_norm_with_everything(context, dtype, width, rms):
    shape = (3, rows_for(context, 1001), width)
    mask, keep_scale = dropout_mask.run(context, shape, 0.25, dtype)
    dtypes = list(dict.fromkeys([dtype, F32]))

    def fused(residual, x, bias, weight, shift):
        operands = (residual, x, bias, mask, keep_scale, weight, shift)
        return add_norm.run(context, *operands, eps=1e-3, rms=rms, dtypes=dtypes)

    def stock(residual, x, bias, weight, shift):
        total = residual + (x + bias) * unpack_mask(mask) / 0.75
        y = (F.rms_norm if rms else F.layer_norm)(total, [width], weight, eps=1e-3) + shift
        return total, *[y] * len(dtypes)

    branch = [random(context, dtype, *shape), random(context, dtype, width)]
    affine = [random(context, F32, width) for _ in range(2)]
    assert_matches(fused, stock, [random(context, F32, *shape) + 3, *branch, *affine], dtype)


@each_dtype
@pytest.mark.parametrize("with_branch", [False, True])
def test_add_norm_in_one_dtype_without_parameters(context, dtype, with_branch):
    def fused(residual, x=None):
        return add_norm.run(context, residual, x, *[None] * 5, eps=1e-5, rms=False, dtypes=[dtype])[
            1:
        ]

    inputs = [random(context, dtype, 40, 7).t() for _ in range(1 + with_branch)]
    assert_matches(fused, lambda *xs: [F.layer_norm(sum(xs), [40])], inputs, dtype)


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 1.0])
def test_dropout_mask_keeps_the_right_share_independently(context, p):
    bits, keep_scale = dropout_mask.run(context, (8192, 64), p, F32)
    kept = unpack_mask(bits).double()
    assert (kept.mean(0) - (1 - p)).abs().max() < 0.025
    assert (kept.t().cov() - torch.eye(64, device=kept.device) * p * (1 - p)).abs().max() < 0.02
    assert float(keep_scale) == pytest.approx(1 / (1 - p) if p < 1 else 0, rel=1e-4)


def test_split_mix_gives_the_published_stream():
    first = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # from the seed 0
    assert [x % 2**64 for x in split_mix(torch.arange(1, 4)).tolist()] == first


@pytest.mark.gpu
def test_the_kernel_draws_from_that_stream():
    seed = torch.tensor(2**62 - 5, device="cuda")
    assert torch.equal(_draw(seed, (7, 143), 3277).flatten(), draw_octets(seed, 1001, 3277))


@pytest.mark.gpu
def test_more_column_sums_than_one_launch_takes():
    widths, codes = list(range(1, 251)), [index % 3 for index in range(250)]
    partials = [torch.randint(-2, 3, (width * 7 % 140, width)).float().cuda() for width in widths]
    for sums, rows in zip(_finish(partials, widths, codes), partials, strict=True):
        assert torch.equal(sums.float(), rows.sum(0))


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("width", [8, 3080])
def test_bias_activation(context, dtype, activation, width):
    inputs = [
        random(context, dtype, 2, rows_for(context, 1501), width) * 2,
        random(context, dtype, width),
    ]
    inputs[0][0, 0, :4] = torch.tensor([-6e4, -30, 30, 100])
    assert_matches(
        lambda x, bias: [bias_activation.run(context, x, bias, activation)],
        lambda x, bias: [ACTIVATIONS[activation](x + bias)],
        inputs,
        dtype,
    )


def test_a_bias_that_is_frozen_or_absent(context):
    x, weight, bias = (random(context, F32, *shape) for shape in ((9, 24), (24, 24), (24,)))
    assert_matches(
        lambda x, w: split_linear.run(
            context, bias_activation.run(context, x, bias, "silu"), w, None, [8, 16]
        ),
        lambda x, w: F.linear(F.silu(x + bias), w).split([8, 16], -1),
        [x, weight],
        F32,
    )


@each_dtype
@pytest.mark.parametrize("widths", [[8, 8], [264, 64, 8, 512]], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_split_linear(context, dtype, widths, transposed):
    weight = random(context, dtype, sum(widths), 24)
    x, bias = (
        random(context, dtype, 2, rows_for(context, 2001), 24),
        random(context, dtype, sum(widths)),
    )
    assert_matches(
        lambda *operands: split_linear.run(context, *operands, widths),
        lambda *operands: F.linear(*operands).split(widths, -1),
        [x, weight.t().contiguous().t() if transposed else weight, bias],
        dtype,
    )


@each_dtype
@pytest.mark.parametrize(
    ("classes", "reduction", "smoothing", "counted"),
    [
        (3, "none", 0.0, 1),
        (64, "sum", 0.1, 0.5),
        (1001, "mean", 0.1, 0.15),
        (30522, "sum", 0.0, 0.15),
    ],
)
def test_linear_cross_entropy(context, dtype, classes, reduction, smoothing, counted):
    rows = rows_for(context, 1100) + 20
    target = torch.randint(classes, (rows,)).where(torch.rand(rows) < counted, -100)
    target[:2] = torch.tensor([0, classes - 1])
    target = target.to(context.device)
    options = {"reduction": reduction, "ignore_index": -100, "label_smoothing": smoothing}
    assert_matches(
        lambda *operands: [linear_cross_entropy.run(context, *operands, target, **options)],
        lambda *operands: [F.cross_entropy(F.linear(*operands), target, **options)],
        [
            random(context, dtype, rows, 72),
            random(context, dtype, classes, 72) / 8,
            random(context, dtype, classes),
        ],
        dtype,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("loss_scale", [1.0, 2.0**15])
def test_the_fp16_head_keeps_the_small_gradients_of_a_mean_over_many_rows(loss_scale):
    context, rows = Context(torch.device("cuda")), 2**16
    x, weight = (random(context, torch.float16, n, 64) / 32 for n in (rows, 8))
    target = (x @ weight.T).argmax(1)
    options = {"reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0}
    exact = weight.double().requires_grad_()
    (loss_scale * F.cross_entropy(x.double() @ exact.T, target)).backward()
    loss = linear_cross_entropy.run(context, x, weight.requires_grad_(), None, target, **options)
    (loss_scale * loss).backward()
    assert (weight.grad - exact.grad).norm() < 2e-3 * exact.grad.norm()


@pytest.mark.gpu
def test_a_target_out_of_range_gives_nan_rather_than_a_wrong_number():
    context = Context(torch.device("cuda"))
    x, weight, target = (
        random(context, F32, 3, 8),
        random(context, F32, 10, 8),
        torch.tensor([1, 10, -1]),
    )
    options = {"reduction": "none", "ignore_index": -100, "label_smoothing": 0.0}
    losses = linear_cross_entropy.run(context, x, weight, None, target.cuda(), **options)
    assert losses.isnan().tolist() == [False, True, True]


@each_dtype
@pytest.mark.parametrize("channels", [8, 24, 200])
@pytest.mark.parametrize(
    ("relu", "with_residual", "pool"),
    [
        (False, False, ()),
        (True, False, ()),
        (True, True, ()),
        (True, False, (3, 2, 1)),
        (False, False, (2, 2, 0)),
        (True, False, (2, 1, 1)),
        (False, False, (4, 3, 2)),
        (False, False, (2, 3, 0)),
    ],
)
def test_fused_batch_norm(context, dtype, channels, relu, with_residual, pool):
    if context.device.type == "cpu" and dtype != F32:
        pytest.skip(
            "stock half-precision ops round before the ReLU and the pool, and so branch apart"
        )
    shape = (rows_for(context, 150), channels, 13, 10)
    statistics = [random(context, F32, channels), random(context, F32, channels).abs()]

    def fused(x, weight, bias, residual=None):
        state = [weight, bias, *statistics]
        return fused_batch_norm.run(
            context, x, state, residual, momentum=0.1, eps=1e-3, relu=relu, pool=pool
        )

    def stock(x, weight, bias, residual=0):
        mean, variance = (tensor.double() for tensor in statistics)
        y = F.batch_norm(x, mean, variance, weight, bias, True, 0.1, 1e-3) + residual
        y = y.relu() if relu else y
        y = F.max_pool2d(y, *pool) if pool else y
        return y, y, mean, variance

    # On a coarse grid, so that fp32 and float64 agree on every ReLU and maximum.
    images = [
        (random(context, dtype, *shape) * 4).round() / 4 + 5 for _ in range(1 + with_residual)
    ]
    affine = [random(context, F32, channels) for _ in range(2)]
    assert_matches(fused, stock, [images[0], *affine, *(x - 5 for x in images[1:])], dtype)


def test_a_batch_with_every_row_ignored_has_a_zero_gradient(context):
    x, weight = (random(context, F32, rows, 8).requires_grad_() for rows in (3, 10))
    target = torch.full((3,), -100, device=context.device)
    options = {"reduction": "mean", "ignore_index": -100, "label_smoothing": 0.0}
    linear_cross_entropy.run(context, x, weight, None, target, **options).backward()
    assert not x.grad.any() and not weight.grad.any()


@each_dtype
@pytest.mark.parametrize(("heads", "rotated", "width"), [(1, 1, 16), (7, 5, 48), (36, 24, 64)])
@pytest.mark.parametrize("angles_per_row", [False, True])
def test_rotary(context, dtype, heads, rotated, width, angles_per_row):
    length = rows_for(context, 331)
    # Unlike a model's, the halves of these differ, so that none can stand in for another.
    cos, sin = random(context, F32, 2, 3 if angles_per_row else 1, length, width)

    def stock(packed):
        x = packed.unflatten(2, (heads, width))
        swapped = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
        turned = x * cos[:, :, None] + swapped * sin[:, :, None]
        return [torch.cat([turned[:, :, :rotated], x[:, :, rotated:]], 2).flatten(2)]

    x = random(context, dtype, 3, length, heads * width)
    assert_matches(lambda x: [rotary.run(context, x, cos, sin, rotated)], stock, [x], dtype)


@pytest.mark.parametrize(
    ("angles", "heads"), [((2, 5, 16), 1), ((3, 4, 16), 1), ((3, 5, 32), 1), ((3, 5, 16), 4)]
)
def test_rotary_refuses_operands_that_its_kernel_would_overrun(context, angles, heads):
    cos = random(context, F32, *angles)
    with pytest.raises(ValueError, match="do not fit"):
        rotary.run(context, random(context, F32, 3, 5, 48), cos, cos, heads)
