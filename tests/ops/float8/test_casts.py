"""The kernels of float8's operands, bit for bit against torch's own casts."""

import pytest
import torch

from stepgraph._ops.float8 import GRADIENTS, VALUES, largest_of, scale_for
from stepgraph._ops.float8.cuda import Source
from stepgraph._ops.linear import ACTIVATIONS

pytestmark = pytest.mark.gpu
ours = torch.ops.stepgraph


def assert_is_cast(source, expected, dtype, flips=0.0):
    """Returns how many times the scale is the definition's."""
    from stepgraph._ops.float8.triton_casts import HEADROOM

    rows, columns, scale = ours.float8_cast(*source, dtype, True, True)
    ratio = scale / scale_for(largest_of(expected), dtype)
    assert 1 <= ratio <= HEADROOM[dtype] and scale.frexp().mantissa == 0.5
    exact = (expected.float() / scale).to(dtype).float()
    assert (rows.float() != exact).float().mean() <= flips
    assert torch.equal(columns.float()[:, : len(rows)], rows.float().t())
    assert not columns.float()[:, len(rows) :].any()
    return ratio


@pytest.mark.parametrize("dtype", [VALUES, GRADIENTS])
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float16, torch.float32])
def test_a_matrix_whose_small_elements_underflow(dtype, wide):
    x = torch.randn(333, 272, device="cuda") * torch.logspace(-14, 0, 272, device="cuda")
    assert_is_cast(Source(x.to(wide)), x.to(wide), dtype)


@pytest.mark.parametrize(("activation", "gate"), [(x, i % 2) for i, x in enumerate(ACTIVATIONS)])
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float32])
def test_a_gate_in_both_directions(activation, gate, wide):
    z = torch.randn(333, 2 * 272, device="cuda").to(wide)
    cotangent = torch.randn(333, 272, device="cuda").to(wide)
    of_z, hidden = ours.gate(z, cotangent, activation, gate, True)
    assert_is_cast(Source(z, None, None, activation, gate), hidden, VALUES, flips=1e-3)
    assert_is_cast(Source(z, None, None, activation, gate, cotangent), of_z, GRADIENTS, flips=1e-3)


@pytest.mark.parametrize("activation", ["", "gelu"])
def test_a_norms_last_step_and_an_activation(activation):
    x = torch.randn(333, 272, device="cuda").bfloat16()
    weight, shift = torch.randn(2, 272, device="cuda")
    y = ACTIVATIONS.get(activation, torch.clone)(x * weight + shift).bfloat16()
    assert_is_cast(Source(x, weight, shift, activation), y, VALUES, flips=1e-3)


@pytest.mark.parametrize("dtype", [VALUES, GRADIENTS])
@pytest.mark.parametrize("shape", [(5, 48), (4099, 2064)], ids=["no-sample", "many-tiles"])
@pytest.mark.parametrize("row", [0, -1])
def test_an_outlier_beside_the_sample_gets_the_definitions_scale(dtype, shape, row):
    x = torch.randn(shape, device="cuda").bfloat16()
    x[row, -3] = -1e4
    assert assert_is_cast(Source(x), x, dtype) == 1
    z = torch.cat([x.abs(), torch.ones_like(x)], 1)
    assert assert_is_cast(Source(z, None, None, "relu", 0), x.abs(), dtype) == 1
