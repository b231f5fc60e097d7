import pytest
import torch

from stepgraph._ir.state.quantization import NF4_LEVELS, SCALE_DTYPES, Quantization


def test_the_levels_are_the_normal_quantiles_of_the_paper():
    offset = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (torch.special.ndtri(torch.linspace(offset, 0.5, n)[:-1]) for n in (9, 8))
    expected = torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]
    torch.testing.assert_close(torch.tensor(NF4_LEVELS), expected)


def nearest(row, bits):
    levels = torch.tensor(NF4_LEVELS) if bits == 4 else torch.arange(-127, 128) / 127
    for block in row.float().split(64):
        choices = levels * block.abs().max()
        yield choices[(block[:, None] - choices).abs().argmin(1)]


@pytest.mark.parametrize("scales", SCALE_DTYPES)
@pytest.mark.parametrize("width", [1, 67, 256])
@pytest.mark.parametrize("bits", [4, 8])
def test_each_element_gets_the_nearest_level_of_its_block(bits, width, scales, device):
    torch.manual_seed(0)
    matrix = (torch.randn(6, width) * torch.logspace(-2, 3, 6)[:, None]).to(SCALE_DTYPES[scales])
    matrix[2, :64] = 0
    layout, before = Quantization(bits, width, scales), matrix.clone()
    rows = layout.quantize(matrix.to(device))
    assert torch.equal(matrix, before) and torch.equal(rows.cpu(), layout.quantize(matrix))
    expected = torch.stack([torch.cat(list(nearest(row, bits))) for row in matrix])
    found = layout.dequantize(rows, torch.float32).cpu()
    # Either level will do for a tie.
    distances = (found - matrix).abs(), (expected - matrix).abs()
    assert ((distances[0] - distances[1]).abs() <= 1e-6 * matrix.abs().amax(1, True).float()).all()
    assert torch.equal(layout.quantize(layout.dequantize(rows)), rows)


def test_a_half_precision_weight_takes_a_quarter_of_a_bit_more():
    assert [Quantization(bits, 4096, "bf16").row_bytes * 8 / 4096 for bits in (4, 8)] == [
        4.25,
        8.25,
    ]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_what_is_not_finite_stays_so(bad):
    layout, matrix = Quantization(4, 128, "f32"), torch.ones(1, 128)
    matrix[0, 3] = bad
    finite = layout.dequantize(layout.quantize(matrix)).isfinite()
    assert not finite[0, 3] and finite[0, 64:].all()
