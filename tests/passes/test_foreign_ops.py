"""Ops of other libraries stay in a program by name. Passes may assume nothing about them."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.fusions import Net, assert_equals_eager


def foreign(name, function, derivative):
    """It passes through NumPy, so export cannot see inside."""

    @torch.library.custom_op(f"elsewhere::{name}", mutates_args=())
    def op(x: Tensor) -> Tensor:
        return torch.from_numpy(function(x.detach()).numpy(force=True).copy()).to(x.device)

    op.register_fake(lambda x: x.new_empty(x.shape))
    op.register_autograd(
        lambda ctx, gradient: gradient * derivative(*ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


def in_memory_order(x):
    """As a kernel reads it that takes a pointer."""
    return x.as_strided([x.numel()], [1]).view(x.shape)


NAMESAKES = {
    name: foreign(name, torch.sin, torch.cos)
    for name in ("gelu", "sigmoid", "detach", "dropout", "mlp", "sine_like", "new_sine")
}
raw_square = foreign("raw_square", lambda x: in_memory_order(x) ** 2, lambda x: 2 * x)
raw_double = foreign("raw_double", lambda x: in_memory_order(x) * 2, None)
raw_double.register_autograd(lambda _, gradient: raw_double(gradient))
noisy = foreign("noisy", lambda x: x + torch.rand_like(x), torch.ones_like)
opaque_copy = foreign("opaque_copy", torch.clone, torch.ones_like)


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", NAMESAKES)
def test_an_op_is_not_taken_for_its_namesake(name):
    def function(m, x):
        h = m.first(x)
        return m.second(NAMESAKES[name](m.third(x))) + h * NAMESAKES[name](h)

    layers = {layer: nn.Linear(8, 8) for layer in ("first", "second", "third")}
    feed, passes = {"x": torch.randn(3, 8)}, (P.Simplify(), P.FuseLinears())
    counts = assert_equals_eager(Net(function, **layers), feed, *passes).op_counts()
    assert counts[name] == 2


def test_a_pattern_tells_an_op_from_its_namesake():
    @dataclass(frozen=True)
    class Count(sg.Pass):
        def rewrite(self, draft):
            found.extend(len(sg.Pattern(op).find(draft.step)) for op in ops)

    theirs, found, gelu = torch.ops.elsewhere, [], NAMESAKES["gelu"]
    ops = theirs.gelu.default, "elsewhere.gelu", "gelu", theirs.noisy.default
    ops += theirs.gelu, "elsewhere.noisy", "aten.gelu"
    model = Net(lambda m, x: noisy(gelu(gelu(F.gelu(x)))))
    sg.export(model, {"x": torch.randn(3, 8)}).apply(Count())
    assert found == [2, 2, 1, 1, 2, 1, 1]


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda m, x: raw_square(m.conv(x)), P.ChannelsLast()),
        (lambda m, x: raw_square(m.conv(x).mT.contiguous()), P.Simplify()),
        (lambda m, x: raw_square(m.conv(x).mT.contiguous().double()), P.Simplify()),
        (lambda m, x: raw_square(m.conv(x).mT.contiguous().mT), P.Simplify()),
        (lambda m, x: raw_square(m.conv(x).to(memory_format=torch.channels_last)), P.Simplify()),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_an_input_keeps_its_layout(function, change, layout):
    model = Net(function, conv=nn.Conv2d(5, 8, 3).to(memory_format=layout))
    feed = {"x": torch.randn(2, 5, 6, 7)}
    assert_equals_eager(model, feed, change, P.Simplify())


def test_two_calls_are_not_shared_since_they_may_draw():
    def function(m, x):
        h = m.fc(x)
        return noisy(h) * noisy(h)

    model = Net(function, fc=nn.Linear(8, 8))
    assert (
        assert_equals_eager(model, {"x": torch.randn(3, 8)}, P.Simplify()).op_counts()["noisy"] == 2
    )


def test_it_is_not_recomputed_since_it_may_draw():
    block = Net(lambda m, x: x, fc=nn.Linear(8, 8))
    block.forward = lambda x: noisy(block.fc(x)).sin().sin()
    model, feed = Net(lambda m, x: m.block(x), block=block), {"x": torch.randn(3, 8)}
    program = sg.export(model, feed).apply(P.Backward(), P.Recompute(["block"]))
    assert (program.op_counts()["noisy"], program.op_counts()["sin"]) == (1, 4)


def test_a_mask_that_it_makes_is_not_folded():
    def function(m, x):
        h = m.fc(x)
        return F.scaled_dot_product_attention(h, h, h, opaque_copy(torch.zeros(4, 4)))

    program = sg.export(Net(function, fc=nn.Linear(8, 8)), {"x": torch.randn(2, 2, 4, 8)})
    assert program.apply(P.Simplify()).op_counts()["opaque_copy"] == 1


def test_a_strided_input_does_not_rule_out_a_batch_of_one():
    model = Net(lambda m, x: NAMESAKES["gelu"](m.fc(x)[:, 0]), fc=nn.Linear(8, 8))
    assert_equals_eager(model, {"x": torch.randn(3, 8)}, other_feeds=[{"x": torch.randn(1, 8)}])


@pytest.mark.parametrize(("deny", "dtype"), [([], "bf16"), (["gelu"], "f32")])
def test_amp_knows_it_by_its_short_name(deny, dtype):
    model = Net(lambda m, x: NAMESAKES["gelu"](m.fc(x)), fc=nn.Linear(8, 8))
    program = sg.export(model, {"x": torch.randn(3, 8)}).apply(P.Amp("bf16", deny=deny))
    assert f"{dtype}[batch,8] = elsewhere.gelu(" in str(program)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_the_cotangent_of_a_contiguous_result_is_contiguous(backend):
    layers = {"first": nn.Conv2d(5, 8, 3), "second": nn.Conv2d(8, 8, 3)}
    model = Net(lambda m, x: m.second(raw_double(m.first(x))), **layers)
    feed, name = {"x": torch.randn(2, 5, 7, 8)}, "first.weight@GRAD"
    program = sg.export(model, feed).apply(P.ChannelsLast(), P.Backward())
    found = sg.Executor(program, device="cpu", backend=backend).run(feed, [name])[name]
    model(**feed)["loss"].backward()
    torch.testing.assert_close(found, model.first.weight.grad, rtol=1e-4, atol=1e-4)


def loss_on_a_tensor_rank():
    torch.manual_seed(0)
    layers = {"up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
    model = Net(lambda m, x: noisy(m.down(m.up(x).relu())), **layers)
    feed = {"x": torch.randn(4, 8)}
    exe = sg.Executor(sg.export(model, feed).apply(P.TensorParallel(2)), device="cpu")
    torch.manual_seed(torch.distributed.get_rank())
    return exe.run(feed)["loss"].item()


@pytest.mark.slow
def test_tensor_ranks_draw_alike_in_it(on_ranks):
    first, second = on_ranks(2, loss_on_a_tensor_rank)
    assert first == second
