"""What a program keeps of the model: names, regions, ties and hooks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.nodes import info, is_computation
from stepgraph._ir.op import op_name
from tests.frontend.toys import Toy, check, marked_line, rows
from tests.support.eager import assert_runs_like_eager


def infos(program, name):
    nodes = filter(is_computation, program._body.graph.nodes)
    return [info(node) for node in nodes if op_name(node.target) == name]


def test_outputs_are_named():
    def names(fn):
        return list(sg.export(Toy(), rows(3), fn=fn).outputs)

    assert names(None) == ["loss"]
    assert names(lambda m, x: m.a(x)) == ["output"]
    assert names(lambda m, x: {"y": m.a(x), "cache": object(), "x": x, "n": 3}) == ["y", "x"]


def test_nodes_know_their_module_line_and_name():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4))

        def forward(self, x):
            return self.layers(x)  # here

    def fn(m, x):
        return m["block"](x).relu()  # here

    program = sg.export(nn.ModuleDict({"block": Block()}), rows(3), fn=fn)
    (linear,), (relu,) = infos(program, "linear"), infos(program, "relu")
    assert (linear.module, linear.name) == ("block.layers.0", "layers_0")
    assert linear.source == marked_line(Block.forward)
    assert (relu.module, relu.source) == ("", marked_line(fn))


def test_exact_no_ops_leave_no_nodes():
    def fn(m, x):
        y = F.dropout(m.a(x[:, :]).to("cpu").contiguous(), 0.0) + torch.zeros(4).detach()
        return F.mse_loss(y, x)

    assert set(sg.export(Toy(), rows(3), fn=fn).op_counts()) == {
        "linear",
        "zeros",
        "add",
        "mse_loss",
    }


def test_regions_without_autocast_stay_in_full_precision():
    from transformers.utils.generic import maybe_autocast

    def fn(m, x):
        h = m.a(x)
        with torch.autocast("cpu", enabled=False):
            h = m.b(h)
        with maybe_autocast("cpu", enabled=False):
            h = m.b(h)
        return {"half": m.a(h), "full": m.a(h).float().cumprod(1).flip(1)}

    program = sg.export(Toy(), rows(3), fn=fn)
    marks = [about.full_precision for about in infos(program, "linear")]
    assert marks == [False, True, True, False, False]
    assert program.op_counts()["cast"] == 1


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_regions_are_numbered(reentrant):
    def fn(m, x):
        def twice(h):
            return checkpoint(m.b, m.b(h).tanh(), use_reentrant=reentrant)

        h = checkpoint(twice, m.a(x), use_reentrant=reentrant)
        return m.a(checkpoint(m.a, h, use_reentrant=reentrant))

    assert [about.checkpoint for about in infos(check(fn), "linear")] == [None, 0, 0, 1, None]


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpoint_of_a_feed_gives_no_gradients_as_in_eager():
    program = check(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=True)))
    assert "a.weight@GRAD" not in str(program.apply(P.Backward()))


def test_tied_weights_are_one_variable():
    model = Toy()
    model.b.weight, model.again = model.a.weight, model.a
    program = check(lambda m, x: m.b(m.again(m.a(x))), model)
    assert list(program.parameters) == ["a.weight", "a.bias", "b.bias"]


def test_a_parameter_in_a_closure_is_the_parameter():
    model, batch = Toy(), rows(3)
    weight = model.a.weight
    program = sg.export(model, batch, fn=lambda m, x: (m.a(x) @ weight).sum())
    assert_runs_like_eager(program, model, [batch], lambda m, x: (m.a(x) @ m.a.weight).sum())


def test_one_tensor_given_twice_is_two_feeds():
    def fn(m, x, y):
        return F.mse_loss(m.a(x), y)

    model, x = Toy(), torch.randn(3, 4)
    program = sg.export(model, {"x": x, "y": x}, fn=fn)
    assert_runs_like_eager(program, model, [{"x": x, "y": -x}], fn)


def test_forward_hooks_and_a_frozen_teacher_are_kept():
    model, teacher, seen = Toy(), nn.Linear(4, 4).requires_grad_(False), {}
    model.a.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    model.b.register_forward_hook(lambda module, args, y: seen.update(y=y))

    def fn(m, x):
        m(x)
        return seen["y"] * teacher(x)

    check(fn, model)


def test_a_library_op_that_is_plain_torch_inside_loses_its_name():
    with torch.library._scoped_library("toys", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        assert "twice" not in check(lambda m, x: torch.ops.toys.twice(m.a(x))).op_counts()


def test_a_parameter_is_still_found_by_its_identity_and_its_marks():
    model, batch = Toy(), rows(3)
    model.a.weight.penalty = 0.5
    importance, spared = {model.b.weight: 2.0, model.a.bias: 3.0}, {id(model.b.bias)}

    def fn(m, x):
        penalized = (p for p in m.parameters() if id(p) not in spared)
        return m(x) + sum(p.sum() * importance.get(p, getattr(p, "penalty", 9)) for p in penalized)

    exe = sg.Executor(sg.export(model, batch, fn=fn), device="cpu")
    torch.testing.assert_close(exe.run(batch)["loss"], fn(model, **batch))
    assert list(importance.values()) == [2.0, 3.0]


def test_questions_about_autograd_get_eagers_answers():
    def fn(m, x):
        h = m.a(x)
        tensors = (x, h, h.detach(), h.detach().requires_grad_(), m.a.weight, m.a.weight.t())
        answers = [answer for t in tensors for answer in (t.is_leaf, t.grad_fn is None)]
        return h * sum(answer * 2**-i for i, answer in enumerate(answers))

    check(fn)


def test_a_wrapper_that_hides_from_the_state_dict():
    model = Toy()
    model.a = checkpoint_wrapper(model.a)
    program = check(lambda m, x: m.b(m.a(x)), model)
    model.load_state_dict(sg.Executor(program, device="cpu").state_dict())


def test_an_lstms_last_states_keep_their_shape():
    def fn(m, x):
        _, (hidden, cell) = m.lstm(x.double().expand(2, -1, -1))
        return torch.cat([hidden[-1], cell[0]])

    model = Toy()
    model.lstm = nn.LSTM(4, 3, 2, bidirectional=True).double()
    assert str(check(fn, model).outputs["y"]) == "f64[2*batch,3]"
