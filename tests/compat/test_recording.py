"""Whole ops on fakes: the private parts of torch that the tracer stands on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stepgraph._compat import recording
from stepgraph._compat.dispatch import TorchDispatchMode, by_name, is_composite, takes
from stepgraph._compat.fakes import expression_of, fake_dispatch, guards_of, new_symbol

aten = torch.ops.aten


class Listening(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return args[0]


def test_a_mode_sees_whole_ops_until_we_step_out():
    x, as_before = torch.ones(2, 2, requires_grad=True), recording.way_back()
    with recording.whole_ops(), Listening() as mode:
        F.linear(x, x)
        with as_before():
            assert F.linear(x, x).grad_fn
        with recording.without_modes():
            x + 1
    assert mode.ops == [aten.linear.default]


def test_symbols_tell_when_they_are_fixed_or_found_equal():
    fixed = []
    mode = recording.strict_fake_mode(fixed.append)
    a, b, c = (new_symbol(mode, name, 5) for name in "abc")
    symbols = [expression_of(size) for size in (a, b, c)]
    assert list(map(str, symbols)) == ["s100000", "s100001", "s100002"]
    assert recording.example_of(a * 2) == 10 and a == b and int(c) == 5
    assert set(fixed) == {symbols[2]} and recording.unified(mode, symbols[0] - symbols[1]) == 0


def test_fakes():
    mode = recording.strict_fake_mode(print)
    x = recording.new_fake(mode, recording.new_meta(torch.float32, [2, 3], [1, 2]))
    recording.pass_for_parameter(x)
    assert recording.is_fake(x) and isinstance(x, nn.Parameter) and x.stride() == (1, 2)
    with fake_dispatch(mode):
        assert recording.memory_of(x.t()) == recording.memory_of(x) != recording.memory_of(x + 1)
        for needs_data in (x.nonzero, x.sum().item):
            with pytest.raises(recording.NEEDS_DATA):
                needs_data()
    with pytest.raises(RuntimeError):
        x.data_ptr()


def test_pooling_asks_for_no_remainder():
    mode = recording.strict_fake_mode(print)
    side = new_symbol(mode, "side", 9)
    with recording.fewer_questions(), fake_dispatch(mode):
        F.max_pool2d(torch.empty(2, 2, side, 8), 2)
    assert not any("Mod" in str(guard) for guard in guards_of(mode))


def test_schemas():
    assert by_name(aten.add.Tensor, (1, 2), {}) == {"self": 1, "other": 2, "alpha": 1}
    assert takes(aten.zeros.default, "device") and not takes(aten.to.device, "device")
    assert is_composite(aten.flatten.using_ints) and not is_composite(aten.view.default)
