"""A custom autograd Function keeps its own backward, as data."""

import pickle

import numpy
import pytest
import torch
from torch.autograd import Function

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.custom_gradient import custom_gradient
from tests.frontend.toys import Toy, check, refused, rows, scored
from tests.support.eager import assert_runs_like_eager, eager_step


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, rate):
        ctx.rate = rate
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.rate * gradient / gradient.shape[0], None


class Sign(Function):
    """In the newer style, with a backward that is not linear."""

    @staticmethod
    def forward(x, limit=0.3):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.limit = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gradient = gradient.clamp(-ctx.limit, ctx.limit)
        gradient[x.abs() > 0.5] = 0
        return gradient, None


class Several(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        top, where = x.max(1)
        shown = x + 1
        ctx.save_for_backward(x, weight)
        ctx.mark_non_differentiable(shown)
        return x @ weight + bias, top, where, shown, "text"

    @staticmethod
    def backward(ctx, product, top, where, shown, text):
        x, weight = ctx.saved_tensors
        left, right = (product @ weight.T).chunk(2, 1)
        return torch.cat([right, left], 1) + top[:, None], 2 * x.T @ product, product


class Doubled(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


class Nested(Function):
    @staticmethod
    def forward(ctx, x, unused):
        ctx.noise = torch.rand_like(x)
        return Sign.apply(x) * ctx.noise

    @staticmethod
    def backward(ctx, gradient):
        return Reverse.apply(gradient, 1.0).mul_(ctx.noise), None


reverse, sign, doubled = Reverse.apply, Sign.apply, Doubled.apply


def several(m, x):
    product, top, where, shown, _ = Several.apply(m.a(x), m.b.weight, m.b.bias)
    return product * shown + (top * where)[:, None]


def in_place(m, x):
    h = m.a(x)
    Doubled.apply(h)
    doubled(h)
    return h


def under_no_grad(m, x):
    h = m.a(x)
    with torch.no_grad():
        cut = Reverse.apply(h, 2.0) + reverse(h, 2.0)
    return h * cut


CASES = {
    "reversed": lambda m, x: m.b(Reverse.apply(m.a(x), 2.0)),
    "bound-early": lambda m, x: m.b(reverse(m.a(x), 2.0)) + sign(m.a(x)),
    "nonlinear": lambda m, x: m.b(Sign.apply(m.a(x))),
    "on-a-weight": lambda m, x: x @ Sign.apply(m.a.weight, 0.1),
    "several-results": several,
    "unused-result": lambda m, x: Several.apply(m.a(x), m.b.weight, m.b.bias)[1],
    "in-place": in_place,
    "nested": lambda m, x: Nested.apply(m.a(x), m.b.bias),
    "no-grad": under_no_grad,
}


@pytest.mark.quick(5)
@pytest.mark.parametrize("case", CASES)
def test_gradients_match_eager(case):
    check(CASES[case])


def test_torch_is_left_unpatched():
    before = (dict(vars(Function)), dict(vars(Sign)), dict(vars(Reverse)))
    check(CASES["bound-early"], sizes=())
    assert before == (dict(vars(Function)), dict(vars(Sign)), dict(vars(Reverse)))


def test_survives_pickling_and_a_file(tmp_path):
    model, fn = Toy(), scored(several)
    program = sg.export(model, rows(3), fn=fn)
    assert b"test_functions.Several" not in pickle.dumps(program)
    program.save(tmp_path / "model.sgp")
    for copy in (pickle.loads(pickle.dumps(program)), sg.load(tmp_path / "model.sgp")):
        assert_runs_like_eager(copy, model, [rows(5)], fn)


def test_gradient_of_a_feed():
    model, batch, fn = Toy(), rows(3), scored(lambda m, x: m.a(Reverse.apply(x, 2.0)))
    program = sg.export(model, batch, fn=fn).apply(P.Backward(inputs=["x"]))
    found = sg.Executor(program, device="cpu").run(batch, ["x@GRAD"])["x@GRAD"]
    x = batch["x"].requires_grad_()
    torch.testing.assert_close(found, torch.autograd.grad(fn(model, x)["loss"], x)[0])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_through_all_passes(precision, device):
    model, batch = Toy(), rows(3)
    program = sg.export(model, batch, fn=scored(several))
    program = program.apply(*P.training(P.Sgd(0.1), precision=precision))
    expected = eager_step(model, batch, scored(several))
    found = sg.Executor(program, device=device).run(batch, list(expected))
    tolerance = {"fp32": 1e-4, "bf16": 0.1}[precision]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False)
    assert sg.compare(program, device=device, backend="reference")


@pytest.mark.parametrize("name", ["add_.Tensor", "from_file.default", "item.default", "nothing"])
def test_a_step_can_only_call_functional_ops(name):
    with pytest.raises(sg.StepgraphError, match="not a functional ATen op"):
        custom_gradient.infer("f", [], [], [], [[name, [], []]], [])


def function_with(backward):
    methods = {"forward": staticmethod(lambda ctx, x: x * 2), "backward": staticmethod(backward)}
    return type("Odd", (Function,), methods)


def test_refuses_a_backward_that_draws():
    def backward(ctx, gradient):
        return gradient + torch.randn_like(gradient)  # here

    refused(lambda m, x: function_with(backward).apply(m.a(x)), "Odd.*randn_like", at=backward)


def test_refuses_a_backward_that_writes_state():
    model = Toy()

    def backward(ctx, gradient):
        model.total.add_(gradient.sum(0))  # here
        return gradient

    refused(lambda m, x: function_with(backward).apply(m.a(x)), "into state", model, backward)


def test_refuses_a_write_into_a_saved_tensor():
    def fn(m, x):
        h = m.a(x)
        y = Sign.apply(h)
        return y + h.mul_(2)  # here

    refused(fn, "Sign has saved")


@pytest.mark.parametrize("opaque", [False, True])
def test_a_custom_op_loses_its_name_if_it_is_plain_torch(opaque):
    @torch.library.custom_op(f"toys::wave{opaque:d}", mutates_args=())
    def wave(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(numpy.sin(x.numpy(force=True))) if opaque else x.sin()

    wave.register_fake(torch.empty_like)
    wave.register_autograd(
        lambda ctx, gradient: gradient * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    counts = check(lambda m, x: wave(m.a(x))).op_counts()
    assert (counts["wave1"], counts["sin"]) == (opaque, not opaque)
