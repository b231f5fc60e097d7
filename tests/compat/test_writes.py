"""Any write into a watched tensor changes its stamp, and watching changes nothing else."""

import numpy
import pytest
import torch

from stepgraph._compat import writes


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data[3:4].zero_()])
def test_a_write_shows_and_copies_nothing(device, write):
    x = torch.ones(2**19, device=device)  # too large for its bytes to be compared
    address = x.data_ptr()
    stamp = writes.watch(x)
    assert (x @ x).item() == 2**19 and writes.stamp(x) == stamp
    write(x)
    assert writes.watch(x) != stamp and x.data_ptr() == address


def test_memory_that_numpy_can_write():
    ours, theirs = torch.ones(3), numpy.ones(99)
    for x, array in ((ours, ours.numpy()), (torch.from_numpy(theirs), theirs)):
        stamp = writes.watch(x)
        assert writes.stamp(x) == stamp
        array[1] = 0
        assert writes.stamp(x) != stamp
