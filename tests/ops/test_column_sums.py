import pytest
import torch

from stepgraph._ops.column_sums import _finish


@pytest.mark.gpu
def test_more_column_sums_than_one_launch_takes():
    widths, codes = list(range(1, 251)), [index % 3 for index in range(250)]
    partials = [torch.randint(-2, 3, (width * 7 % 140, width)).float().cuda() for width in widths]
    for sums, rows in zip(_finish(partials, widths, codes), partials, strict=True):
        assert torch.equal(sums.float(), rows.sum(0))
