import pytest
import torch

from stepgraph._compat.cuda import raw_stream


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_the_raw_stream_is_the_current_one(name):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert raw_stream(torch.device(name)) == stream.cuda_stream
    assert raw_stream(torch.device(name)) == torch.cuda.current_stream().cuda_stream
