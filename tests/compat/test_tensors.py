import torch

from stepgraph._compat.tensors import copy_all, write_count


def test_a_copy_into_a_view_counts_as_a_write():
    flat, other = torch.zeros(4), torch.zeros(2, dtype=torch.int64)
    before = write_count(flat)
    copy_all([], []), flat.sum()
    assert write_count(flat) == before
    copy_all([flat[1:3], other], [torch.ones(2), torch.tensor([2, 3])])
    assert write_count(flat) > before
    assert (flat.tolist(), other.tolist()) == ([0, 1, 1, 0], [2, 3])
