"""The fused MoE ops against a loop in float64: kernels on the GPU, plain definitions on the CPU."""

import functools
import gc

import pytest
import torch

from stepgraph._ir.context import Context
from stepgraph._ops.moe import moe_combine, moe_dispatch, moe_route
from stepgraph._ops.moe.fused_moe import (
    fused_moe_combine,
    fused_moe_dispatch,
    fused_moe_route,
    fused_moe_route_dispatch,
)
from tests.support.moe import ROUTERS, around_experts, by_loop, gain

TOP_2 = {"k": 2, "renormalize": "none", "aux": "all"}


def assert_matches_loop(device, logits, width, capacity, **options):
    x, cotangent = torch.randn(2, len(logits), width)

    def run(function, x, logits):
        leaves = [x.clone().requires_grad_(), logits.clone().requires_grad_()]
        y, loss, load = function(*leaves, capacity, **TOP_2 | options)
        gradients = torch.autograd.grad([y, loss], leaves, [cotangent.to(y), loss.new_tensor(50)])
        return [tensor.detach().cpu() for tensor in (load, y, loss, *gradients)]

    def loop(x, logits, capacity, **options):
        return by_loop(x, logits, lambda e, token: gain(e) * token, capacity, **options)

    found, apart = (
        run(functools.partial(around_experts, router), x.to(device), logits.to(device))
        for router in ROUTERS
    )
    expected = run(loop, x.double(), logits.double())
    assert torch.equal(found[0], expected[0])
    for index, (a, b, exact) in enumerate(zip(found, apart, expected, strict=True)):
        assert a.shape == exact.shape and torch.equal(a, b), index
        error = (a.double() - exact).norm() / exact.double().norm().clamp(min=1)
        assert error <= 1e-5, f"tensor {index} is off by {error:.1e}"


@pytest.mark.parametrize("renormalize", ["none", "before", "after"])
@pytest.mark.parametrize(("k", "aux"), [(1, "all"), (2, "first"), (3, "all")])
def test_options_over_several_blocks_of_tokens(device, k, renormalize, aux):
    logits = torch.randn(261, 35) + torch.linspace(0, 2, 35)
    assert_matches_loop(device, logits, 8, 4 * k, k=k, renormalize=renormalize, aux=aux)


@pytest.mark.parametrize(
    ("logits", "capacity"),
    [
        pytest.param(lambda: torch.randint(2, (40, 4)).float(), 16, id="ties"),
        pytest.param(lambda: torch.zeros(40, 4), 16, id="all equal"),
        pytest.param(lambda: torch.randn(1, 4), 4, id="one token"),
        pytest.param(lambda: torch.randn(9, 2), 9, id="every expert chosen"),
        pytest.param(lambda: torch.randn(40, 4) - torch.tensor([0, 30, 0, 0]), 20, id="one idle"),
        pytest.param(lambda: torch.randn(3, 35), 4, id="more experts than tokens"),
        pytest.param(lambda: torch.randn(40, 4) + torch.tensor([9, 0, 0, 0]), 6, id="one wanted"),
        pytest.param(lambda: torch.randn(40, 4), 40, id="dropless"),
    ],
)
def test_uneven_routing(device, logits, capacity):
    assert_matches_loop(device, logits(), 8, capacity)


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "renormalize"),
    [(4500, 5, 2, "none"), (70_001, 3, 2, "after"), (4096, 130, 8, "before")],
)
def test_many_tokens_take_the_slots_of_the_plain_form(device, tokens, experts, k, renormalize):
    logits, capacity = torch.randn(tokens, experts), k * tokens // experts
    options = {"k": k, "renormalize": renormalize, "aux": "all"}
    found = fused_moe_route.run(
        Context(torch.device(device)), logits.to(device), capacity, **options
    )
    torch.testing.assert_close(found, moe_route(logits, capacity, **options), check_device=False)
    kept = found[1][found[1] >= 0]
    assert len(kept.unique()) == len(kept) == found[2].clamp(max=capacity).sum() < k * tokens


def plain_router(logits, x, capacity, **options):
    weights, rows, load, loss = moe_route(logits, capacity, **options)
    return weights, rows, load, loss, moe_dispatch(x, rows, load, capacity)


@pytest.mark.parametrize(("tokens", "experts", "capacity"), [(1, 35, 4), (50, 7, 50), (9, 3, 200)])
def test_every_unused_row_is_cleared(device, tokens, experts, capacity):
    x, logits = torch.randn(tokens, 40, device=device), torch.randn(tokens, experts, device=device)
    _, rows, load, _ = moe_route(logits, capacity, **TOP_2)
    expected = moe_dispatch(x, rows, load, capacity)
    for router in ROUTERS:
        poison = [torch.full_like(expected, torch.nan) for _ in range(8)]
        del poison  # for the allocator to hand out next
        assert torch.equal(router(Context(x.device), logits, x, capacity, **TOP_2)[4], expected)


def test_overflowed_logits_still_pick_distinct_experts_and_show_in_the_loss(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[-inf, -inf, -inf], [nan, nan, nan], [-1, inf, nan], [-inf, -inf, 0]])
    _, rows, _, loss = fused_moe_route.run(
        Context(torch.device(device)), logits.to(device), 9, **TOP_2
    )
    assert (rows // 9).tolist() == [[0, 1], [0, 1], [1, 2], [2, 0]]
    assert loss.isnan()


def test_unused_rows_are_zero_and_never_reach_a_result(device):
    context, x = Context(torch.device(device)), torch.ones(3, 8, device=device)
    weights, rows, load, _ = fused_moe_route.run(context, x[:, :4], 5, **TOP_2)
    buffer = fused_moe_dispatch.run(context, x, rows, load, 5)
    assert buffer.sum(2).tolist() == [[8, 8, 8, 0, 0]] * 2 + [[0] * 5] * 2
    poisoned = buffer.masked_fill(buffer == 0, torch.nan).requires_grad_()
    y = fused_moe_combine.run(context, poisoned, weights.requires_grad_(), rows, load)
    y.sum().backward()
    torch.testing.assert_close((y, poisoned.grad), (x / 2, buffer / 4))
    assert (weights.grad == 8).all()


def test_operands_that_do_not_fit_are_refused(device):
    context, x = Context(torch.device(device)), torch.ones(3, 8, device=device)
    weights, rows, load, _ = fused_moe_route.run(context, x, 4, **TOP_2)
    buffer = fused_moe_dispatch.run(context, x, rows, load, 4)
    for op, operands, options in [
        (fused_moe_route, (x[0], 4), TOP_2),
        (fused_moe_route, (x, 0), TOP_2),
        (fused_moe_route, (x, 4), TOP_2 | {"k": 9}),
        (fused_moe_route, (x, 4), TOP_2 | {"renormalize": "name"}),
        (fused_moe_route_dispatch, (x, x[:2], 4), TOP_2),
        (fused_moe_dispatch, (x[:2], rows, load, 4), {}),
        (fused_moe_dispatch, (x, rows.int(), load, 4), {}),
        (fused_moe_combine, (buffer, weights[:, :1], rows, load), {}),
        (fused_moe_combine, (buffer, weights, rows, load[:2]), {}),
    ]:
        with pytest.raises(ValueError, match=r"must|cannot|needs"):
            op.run(context, *operands, **options)


@pytest.mark.gpu
def test_rows_outside_the_buffer_count_as_dropped():
    context, buffer = Context(torch.device("cuda")), torch.ones(2, 3, 8, device="cuda")
    rows, load = torch.tensor([[5, 6], [-7, 2**40]]).cuda(), torch.tensor([0, 3]).cuda()
    y = fused_moe_combine.run(context, buffer, torch.ones(2, 2, device="cuda"), rows, load)
    assert y.tolist() == [[1] * 8, [0] * 8]


FUSED = fused_moe_route_dispatch, fused_moe_combine


def back_to_back(ops, x, logits, cotangent):
    """Forward and backward with identity experts, so that each kernel reads the one before it."""
    router, combine = ops
    x, logits = x.detach().requires_grad_(), logits.detach().requires_grad_()
    capacity = 2 * len(x) // logits.shape[1]
    weights, rows, load, loss, buffer = router(logits, x, capacity, **TOP_2)
    y = combine(buffer, weights, rows, load)
    return y.detach(), *torch.autograd.grad([y, loss], [x, logits], [cotangent, loss.detach()])


def kernels():
    return [functools.partial(op.run, Context(torch.device("cuda"))) for op in FUSED]


def operands(tokens, width):
    return [torch.randn(tokens, columns, device="cuda") for columns in (width, 16, width)]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [100, 30_000])
def test_kernels_that_start_early_in_a_graph_see_fresh_data(tokens):
    given, graph = operands(tokens, 256), torch.cuda.CUDAGraph()
    back_to_back(kernels(), *given)
    with torch.cuda.graph(graph):  # which fails if anything waits for the host
        found = back_to_back(kernels(), *given)
    for _ in range(20):
        for tensor in given:
            tensor.normal_()
        graph.replay()
        expected = back_to_back((plain_router, moe_combine), *given)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_memory_is_linear_in_the_tokens():
    def peak(tokens):
        given = operands(tokens, 64)
        back_to_back(kernels(), *operands(16, 64))  # so that nothing large is left to be freed
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        back_to_back(kernels(), *given)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    assert peak(8 * 4096) == pytest.approx(8 * peak(4096), rel=0.02)
