import pytest
import torch

from stepgraph._ir.context import Context
from stepgraph._ops.dropout import dropout_mask, unpack_mask
from stepgraph._ops.dropout.cuda import _draw
from tests.support.dropout import draw_octets, split_mix


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 1.0])
def test_dropout_mask_keeps_the_right_share_independently(device, p):
    bits, keep_scale = dropout_mask.run(Context(torch.device(device)), (8192, 64), p, torch.float32)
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
