"""The ops that are built on our own matmul, against stock ops in float64."""

import pytest
import torch
import torch.nn.functional as F

from stepgraph._ir.context import Context
from stepgraph._ops.cross_entropy import linear_cross_entropy
from stepgraph._ops.kernels import HOPPER_KERNEL
from stepgraph._ops.linear import ACTIVATIONS
from stepgraph._ops.mlp import gated_mlp, mlp
from tests.ops.test_layer_kernels import assert_matches, random

pytestmark = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture
def context(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("stepgraph._ops.mlp.hopper.FEWEST_ACTIVATIONS", 0)
    monkeypatch.setattr("stepgraph._ops.cross_entropy.hopper.FEWEST_CLASSES", 0)
    monkeypatch.setattr("stepgraph._ops.cross_entropy.hopper.FEWEST_LOGITS", 0)
    context = Context(torch.device("cuda"))
    yield context
    assert set(context.kernels.values()) == {HOPPER_KERNEL}


def mlp_operands(context, dtype, rows, ends, hidden, transposed=False, parts=1):
    def weight(outputs, inputs):
        found = random(context, dtype, outputs, inputs) * inputs**-0.5
        return found.t().contiguous().t() if transposed else found

    up = [weight(parts * hidden, ends[0]), random(context, dtype, parts * hidden)]
    down = [weight(ends[1], hidden), random(context, dtype, ends[1])]
    return [random(context, dtype, *rows, ends[0]), *up, *down]


def stock_mlp(x, up, up_bias, down, down_bias, activation, gate=None):
    z, function = F.linear(x, up, up_bias), ACTIVATIONS[activation]
    hidden = function(z) if gate is None else function(z.chunk(2, -1)[gate]) * z.chunk(2, -1)[~gate]
    return F.linear(hidden, down, down_bias)


def check_mlp(context, operands, activation="gelu", trained=range(5), gate=None):
    op, options = (mlp, [activation]) if gate is None else (gated_mlp, [activation, gate])

    def run(function):
        def of_trained(*leaves):
            given = [x if x is None else x.to(leaves[0].dtype) for x in operands]
            for index, leaf in zip(trained, leaves, strict=True):
                given[index] = leaf
            return [function(*given, *options)]

        return of_trained

    inputs = [operands[index] for index in trained]
    assert_matches(
        run(lambda *given: op.run(context, *given)), run(stock_mlp), inputs, inputs[0].dtype
    )


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_mlp_with_ragged_tiles_and_several_for_each_block(context, dtype, transposed):
    operands = mlp_operands(context, dtype, (3, 1111), (456, 264), 2120, transposed)
    for activation in ACTIVATIONS:
        check_mlp(context, operands, activation)


@pytest.mark.parametrize("rows", [(0,), (), (129,)], ids=str)
def test_the_smallest_mlps(context, rows):
    check_mlp(context, mlp_operands(context, BF16, rows, (8, 16), 24))


def test_mlp_with_frozen_or_absent_operands(context):
    operands = mlp_operands(context, BF16, (200,), (72, 40), 136)
    for index in range(5):
        check_mlp(context, operands, trained=[index])
    operands[2] = operands[4] = None
    check_mlp(context, operands, trained=[0, 1, 3])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("gate", [0, 1])
def test_gated_mlp_with_halves_that_end_inside_a_tile(context, dtype, transposed, gate):
    operands = mlp_operands(context, dtype, (3, 1111), (456, 264), 17 * 64, transposed, parts=2)
    for activation in ACTIVATIONS:
        check_mlp(context, operands, activation, gate=gate)


@pytest.mark.parametrize("rows", [(0,), (), (129,)], ids=str)
def test_small_gated_mlps_with_frozen_or_absent_operands(context, rows):
    operands = mlp_operands(context, BF16, rows, (8, 16), 128, parts=2)
    for index in range(5):
        check_mlp(context, operands, "silu", trained=[index], gate=0)
    operands[2] = operands[4] = None
    check_mlp(context, operands, "silu", trained=[0, 1, 3], gate=0)


def head(context, rows, classes, depth, counted=1.0):
    target = torch.randint(classes, (rows,)).where(torch.rand(rows) < counted, -100)
    if counted and rows > 1:
        target[[0, -1]] = torch.tensor([0, classes - 1])
    weight = random(context, BF16, classes, depth) * depth**-0.5
    return random(context, BF16, rows, depth), weight, random(context, BF16, classes), target.cuda()


def losses(context, x, weight, bias, target, reduction="none"):
    options = {"reduction": reduction, "ignore_index": -100, "label_smoothing": 0.0}
    return linear_cross_entropy.run(context, x, weight, bias, target, **options)


def check_head(context, x, weight, bias, target):
    assert_matches(
        lambda x, weight, bias=None: [losses(context, x, weight, bias, target)],
        lambda *operands: [F.cross_entropy(F.linear(*operands), target, reduction="none")],
        [x, weight] + ([] if bias is None else [bias]),
        BF16,
    )


@pytest.mark.parametrize(
    ("rows", "classes", "depth", "counted"),
    [
        (0, 4096, 8, 1),
        (1, 2, 8, 1),
        (300, 4097, 72, 0),
        (2500, 30522, 264, 0.15),
        (4500, 5003, 520, 1),
        (17000, 300, 8, 1),
    ],
)
def test_head(context, rows, classes, depth, counted):
    x, weight, bias, target = head(context, rows, classes, depth, counted)
    check_head(context, x, weight, bias, target)
    check_head(context, x, weight.t().contiguous().t(), None, target)


@pytest.mark.parametrize(("gain", "offset"), [(8, 0), (300, 0), (1, 500), (20, -500)])
def test_head_with_logits_beyond_the_range_of_exp(context, gain, offset):
    x, weight, bias, target = head(context, 700, 5003, 72, 0.9)
    x[::3] *= gain
    check_head(context, x, weight, bias + offset, target)


def test_head_with_tiny_losses_and_forbidden_classes(context):
    x, weight, bias, target = head(context, 300, 5003, 264)
    bias[~torch.isin(torch.arange(5003).cuda(), target) & (bias > 0)] = -torch.inf
    x = weight[target] * 28
    assert losses(context, x, weight, bias, target).max() < 1e-3
    check_head(context, x, weight, bias, target)


def test_head_with_targets_that_cannot_be_hit(context):
    x, weight, bias, _ = head(context, 5, 5003, 8)
    bias[7] = -torch.inf
    found = losses(context, x, weight, bias, torch.tensor([1, 5003, -1, 2**32, 7]).cuda())
    assert found.isnan().tolist() == [False, True, True, True, False] and found[4] == torch.inf


def test_one_cuda_graph_serves_any_number_of_counted_rows(context):
    x, weight, bias, target = head(context, 900, 5003, 72)
    weight.requires_grad_()

    def run():
        return torch.autograd.grad(losses(context, x, weight, bias, target, "mean"), weight)[0]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    for counted in (1, 0.01, 0, 0.5):
        target.copy_(head(context, 900, 5003, 72, counted)[3])
        graph.replay()
        assert torch.equal(found, run()) and found.any() == bool(counted)
