"""Each fails if torch moves a private part of its tracer, its schemas or its allocator."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepgraph._compat import cuda, fakes, overloads, profiler, tracing
from stepgraph._ir.symbolic import FakeWorld

aten = torch.ops.aten


def test_a_recording_has_each_blocks_ops_and_constants():
    world, seen = FakeWorld({"rows": 3}, ["rows"]), {}

    def function(recording):
        x = torch.empty(world.dims["rows"], 2)
        with recording.collecting() as nodes:
            y = (x * torch.tensor([1.0, 2.0])).softmax(0)
        assert recording.node_of(y) is nodes[-1]
        seen.update({node.target: node for node in nodes}, constant=recording.constant(nodes[0]))

    tracing.record(function, world.mode, [world.dims["rows"]], [aten._softmax])
    assert aten.exp.default in seen and aten.empty.memory_format not in seen
    assert seen["constant"].tolist() == [1, 2]
    rows = seen[aten.mul.Tensor].meta["val"].shape[0]
    assert fakes.expression_of(rows) == fakes.expression_of(world.dims["rows"])


def test_schemas_say_what_is_written_and_what_is_shown():
    ops = aten.add.Tensor, aten.add_.Tensor, aten.t.default, aten.unsafe_split.Tensor
    assert [overloads.written_arguments(op) for op in ops] == [(), ("self",), (), ()]
    assert [overloads.returns_alias(op) for op in ops] == [False, True, True, True]
    assert overloads.is_torch_op(ops[0]) and not overloads.is_torch_op(torch.add)


def test_questions_about_sizes_are_remembered_unless_they_are_not_to_be(caplog):
    mode = fakes.new_fake_mode()
    rows = fakes.new_symbol(mode, "rows", 6)
    with fakes.without_guards(mode):
        assert rows > 4
    assert not fakes.guards_of(mode) and rows % 3 == 0 and len(fakes.guards_of(mode)) == 1
    with fakes.quiet_failures(), fakes.fake_dispatch(mode), pytest.raises(RuntimeError):
        torch.empty(2, 3) @ torch.empty(2, 3)
    assert "Traceback" not in caplog.text


def test_a_functions_forward_is_told_from_no_grad():
    class Asking(torch.autograd.Function):
        forward = staticmethod(lambda ctx: torch.tensor(tracing.inside_function_forward()))

    with torch.no_grad():
        assert Asking.apply() and not tracing.inside_function_forward()


def test_the_settings_of_tracing_have_the_order_of_the_attention_kernels():
    kernels, found = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], []
    for order in kernels, kernels[::-1], kernels:
        with sdpa_kernel(list(order), set_priority=True):
            found.append(tracing.tracing_settings())
    assert found[0] == found[2] != found[1]


def test_a_size_is_known_to_be_large_only_without_a_question():
    mode = fakes.new_fake_mode()
    size = fakes.new_symbol(mode, "size", 8)
    assert fakes.statically_known_true(size + 4 >= 4) and not fakes.statically_known_true(size >= 4)
    assert not fakes.guards_of(mode)


def test_a_range_is_an_op_to_the_profiler():
    with torch.profiler.profile(acc_events=True) as found, profiler.profiled_op("mine"):
        pass
    assert [event.is_user_annotation for event in found.events() if event.name == "mine"] == [False]


def test_an_unowned_tensor_shares_its_memory():
    x = torch.arange(6.0)[2:]
    alias = cuda.unowned(x)
    assert alias.data_ptr() == x.data_ptr() and alias.untyped_storage() is not x.untyped_storage()


@pytest.mark.skipif(torch.version.cuda is None, reason="this build of torch has no CUDA")
def test_the_allocator_can_be_told_to_leave_a_pool():
    assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._cuda_releasePool)


def test_a_mode_can_stop_caching():
    mode = fakes.new_fake_mode()
    fakes.stop_caching(mode)
    with mode:
        torch.empty(fakes.new_symbol(mode, "size", 8)).sin()
    assert not mode.shape_env.fake_tensor_cache
