import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._compat.faults.pooling import AVERAGE_POOLS, pool_padded_apart


@pytest.mark.parametrize("pool", AVERAGE_POOLS, ids=str)
def test_padding_apart_changes_no_value_or_gradient(pool):
    dims = AVERAGE_POOLS[pool]
    x = torch.randn(2, 3, *(7, 5)[-dims:], dtype=torch.float64, requires_grad=True)
    windows = [([3], [], [1]), ([2], [2], [1]), ([3, 5][-dims:], [1, 3][-dims:], [0, 2][-dims:])]
    divisors = [(True,), (False,), (True, 5)][: dims + 1]
    for window, ceil_mode, divisor in itertools.product(windows, (False, True), divisors):
        options = *window, ceil_mode, *divisor
        results = pool_padded_apart(pool, x, *options), pool(x, *options)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in results))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["reference", "lowered", "compiled"])
def test_pools_after_a_convolution_get_the_gradients_of_the_cpu(backend):
    def loss(convolution, x):
        y = convolution(x)
        pooled = [
            F.avg_pool2d(y, 3, 1, 1, count_include_pad=False),
            F.avg_pool2d(y, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(y, 7, 1, 3),
            F.avg_pool2d(y, 2),
            F.avg_pool1d(y.flatten(2), 2),
            F.avg_pool1d(y.flatten(2), 3, 1, 1),
        ]
        return sum(each.sin().mean() for each in pooled)

    model, feed = nn.Conv2d(8, 8, 1), {"x": torch.randn(2, 8, 8, 8)}
    program = sg.export(model, feed, fn=loss).apply(P.ChannelsLast(), P.Backward())
    found = sg.Executor(program, device="cuda", backend=backend).run(feed, "weight@GRAD")
    loss(model, **feed).backward()
    torch.testing.assert_close(found["weight@GRAD"].cpu(), model.weight.grad, rtol=0.01, atol=1e-4)


@pytest.mark.slow
def test_one_size_in_a_list_serves_all_dimensions_in_compiled_code(device):
    def loss(convolution, x):
        y = convolution(x)
        pooled = [
            F.avg_pool2d(y, 3, (2,), (1,)),
            F.max_pool2d(y, [3], [2], [1], [1]),
            F.avg_pool3d(y[:, None], [2]),
        ]
        return sum(each.sin().mean() for each in pooled)

    model, feed = nn.Conv2d(3, 4, 1), {"x": torch.randn(2, 3, 8, 8)}
    program = sg.export(model, feed, fn=loss).apply(P.Backward())
    found = sg.Executor(program, device=device, backend="compiled").run(feed, "weight@GRAD")
    loss(model, **feed).backward()
    torch.testing.assert_close(found["weight@GRAD"].cpu(), model.weight.grad, rtol=0.01, atol=1e-4)


def test_a_cpu_pools_volumes_in_half_precision():
    model = nn.Sequential(nn.Conv3d(2, 3, 1), nn.AvgPool3d(2))
    x = torch.randn(2, 2, 4, 4, 4)
    program = sg.export(model, {"x": x}, fn=lambda m, x: m(x)).apply(P.Amp("bf16"))
    found = sg.Executor(program, device="cpu").run({"x": x})["output"]
    torch.testing.assert_close(found.float(), model(x), atol=0.02, rtol=0.02)
