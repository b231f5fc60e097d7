import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from stepgraph._compat import decomposition

aten = torch.ops.aten


class Recording(decomposition.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def test_a_decomposition_runs_on_a_fake_that_no_mode_saw_made():
    with FakeTensorMode() as fakes, decomposition.enable_python_dispatcher(), Recording() as mode:
        x = decomposition.blank_fake(fakes, (2, 3), torch.float32)
        assert not mode.seen
        y = decomposition.decomposition_table[aten.silu.default](x)
    assert isinstance(y, decomposition.FakeTensor)
    assert (y.shape, y.device.type) == ((2, 3), "cpu")
    assert aten.sigmoid.default in mode.seen


def test_a_mode_can_be_left_for_a_while():
    x = torch.ones(2)
    with Recording() as mode:
        with decomposition.outside_current_mode():
            x.cos()
        x.sin()
    assert mode.seen == [aten.sin.default]
