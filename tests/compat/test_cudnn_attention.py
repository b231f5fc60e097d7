import pytest
import torch

from stepgraph._compat.cudnn_attention import attend_with_log_sums


def heads(device):
    shapes = [(2, 70, count, 64) for count in (4, 2, 2)]
    return [torch.randn(shape, device=device).bfloat16().transpose(1, 2) for shape in shapes]


def test_its_results_have_the_layouts_that_we_take():
    query, key, value = heads("meta")
    out, log_sums = attend_with_log_sums(query, key, value, True, 0.1)
    assert out.stride() == query.stride() and log_sums.dtype == torch.float32


@pytest.mark.gpu
def test_its_logarithms_are_natural_and_include_the_scale():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs another GPU")
    query, key, value = heads("cuda")
    scores = query.double() @ key.double().repeat_interleave(2, 1).mT * 0.1
    found = attend_with_log_sums(query, key, value, False, 0.1)[1]
    torch.testing.assert_close(found, scores.logsumexp(3).float(), atol=1e-3, rtol=0)
