import pytest
import torch

from stepgraph._compat.cuda import cudnn_settings, raw_stream


def test_cudnns_settings_change_for_a_while():
    cudnn = torch.backends.cudnn
    with cudnn_settings(enabled=False, benchmark=True, deterministic=True):
        assert (cudnn.enabled, cudnn.benchmark, cudnn.deterministic) == (False, True, True)
    assert (cudnn.enabled, cudnn.benchmark, cudnn.deterministic) == (True, False, False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_the_raw_stream_is_the_current_one(name):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert raw_stream(torch.device(name)) == stream.cuda_stream
    assert raw_stream(torch.device(name)) == torch.cuda.current_stream().cuda_stream
