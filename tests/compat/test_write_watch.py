import torch

from stepgraph._compat.writes import WriteWatch


def test_it_sees_writes_through_data_and_moves_no_memory(device):
    tensors = [torch.zeros(8, device=device) for _ in range(3)]
    address, watch = tensors[1].data_ptr(), WriteWatch(tensors)
    watch.start()
    assert not watch.written()
    tensors[1].data[2:].add_(1)
    assert (watch.written(), tensors[1].data_ptr()) == ([1], address)
    WriteWatch([]).start()
    assert list(watch.written()) == [0, 1, 2]
