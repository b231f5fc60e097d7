import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from stepgraph._compat.dispatch import LibraryCalls, TorchDispatchMode, outside_current_mode
from stepgraph._compat.fakes import FakeTensor, blank_fake, enable_python_dispatcher
from stepgraph._compat.tracing import decomposition_table
from stepgraph._ir.parallel.collectives import exchange

aten = torch.ops.aten


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def test_a_decomposition_runs_on_a_fake_that_no_mode_saw_made():
    with FakeTensorMode() as fakes, enable_python_dispatcher(), Recording() as mode:
        x = blank_fake(fakes, (2, 3), torch.float32)
        assert not mode.seen
        y = decomposition_table[aten.silu.default](x)
    assert isinstance(y, FakeTensor)
    assert (y.shape, y.device.type) == ((2, 3), "cpu")
    assert aten.sigmoid.default in mode.seen


def test_a_mode_can_be_left_for_a_while():
    x = torch.ones(2)
    with Recording() as mode:
        with outside_current_mode():
            x.cos()
        x.sin()
    assert mode.seen == [aten.sin.default]


def test_a_mode_sees_custom_ops_with_their_arguments_and_none_of_torchs():
    x = torch.ones(2, device="meta")
    with LibraryCalls() as recorded:
        exchange(x + 1, "sum", "group", 2)
    ((target, (args, kwargs)),) = recorded.calls.items()
    assert target is torch.ops.stepgraph.exchange.default
    assert (args[0].shape, *args[1:], kwargs) == ((2,), "sum", "group", 2, {})
