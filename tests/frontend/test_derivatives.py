"""A loss may hold the model's own derivatives."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepgraph as sg
from stepgraph import passes as P
from tests.frontend.toys import Toy, check, scored
from tests.support.eager import assert_runs_like_eager, eager_step


def slope(y, x, **options):
    return torch.autograd.grad(y.sum(), x, **{"create_graph": True, **options})[0]


def penalty(m, x):
    mixed = (x * (share := torch.rand(len(x), 1)) + x.flip(0) * (1 - share)).requires_grad_()
    return (slope(m.b(F.dropout(F.leaky_relu(m.a(mixed)), 0.2)).tanh(), mixed).norm(dim=1) - 1) ** 2


def second_order(m, x):
    x.requires_grad = True
    return slope(slope(m.b(F.gelu(m.a(x))), x)[:, 0], x)


def cut_paths(m, x):
    leaf = x.detach().requires_grad_()
    with torch.no_grad():
        scale = leaf.cos()
    return slope(m.a(leaf).sin() * leaf.exp().detach() * scale * x, leaf)


def adversarial(m, x):
    shift = torch.zeros_like(x, requires_grad=True)
    return m.a(x + 0.1 * slope(m(x + shift), shift, create_graph=False))


def by_weights(m, x):
    found = torch.autograd.grad(
        m.a(x).sigmoid().sum(), [m.a.weight, m.b.bias], None, True, True, allow_unused=True
    )
    return found[0].square() * (found[1] is None)


def jacobian_product(m, x):
    return torch.autograd.functional.vjp(lambda x: m.a(x).softmax(1), x, x.sin(), True)[1]


def by_transforms(m, x):
    return torch.func.vmap(torch.func.grad(m))(x)


def hessian(m, x):
    return torch.func.hessian(m)(x[0])


def all_rows_at_once(m, x):
    return torch.autograd.functional.jacobian(
        lambda x: m.a(x).sin().sum(0), x, True, vectorize=True
    )


def forward_mode(m, x):
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(m.a(forward_ad.make_dual(x, x.cos())).tanh())
    return y * tangent


def into_grad(m, x):
    m(leaf := x.clone().requires_grad_()).backward(inputs=[leaf])
    return m.a(x + leaf.grad)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * ctx.saved_tensors[1] * gradient


def custom_backward(m, x):
    return slope(Scaled.apply(m.a(x.requires_grad_())).sin(), x)


def attention_with_dropout(m, x):
    heads = m.a(x.requires_grad_())[None]
    return slope(F.scaled_dot_product_attention(heads, heads, heads.sin(), dropout_p=0.3), x)


CASES = [by_transforms, penalty, second_order, cut_paths, adversarial, by_weights, jacobian_product]
CASES += [
    hessian,
    all_rows_at_once,
    forward_mode,
    into_grad,
    custom_backward,
    attention_with_dropout,
]


@pytest.mark.quick(2)
@pytest.mark.parametrize("fn", CASES)
def test_derivatives_in_the_loss(fn):
    check(fn, sizes=(3,) if fn is all_rows_at_once else (3, 5))


def forces(m, x):
    """An energy of the chosen rows, which is NaN on the others."""
    rows = x.requires_grad_().log()[x.amin(1) > 0]
    return slope(m.b(m.a(rows).tanh()).exp(), x).nan_to_num()


def by_chosen_rows(m, x):
    rows = x[x.amin(1) > 0].requires_grad_()
    return slope(m.a(rows).sin(), rows).square().sum(1).sqrt().sum()


def by_weights_of_chosen_rows(m, x):
    hidden = Scaled.apply(m.a(x[x.amin(1) > 0])) + m.b.bias
    joined = torch.cat([hidden, m.a(x)]).cumsum(0).sin()
    return slope(joined, m.a.weight) + torch.autograd.grad(hidden, m.b.bias, hidden, None, True)[0]


@pytest.mark.quick(1)
@pytest.mark.parametrize("fn", [forces, by_chosen_rows, by_weights_of_chosen_rows])
def test_derivatives_through_a_selection(fn):
    def batch(*signs):
        return {"x": (torch.rand(len(signs), 4) + 0.1) * torch.tensor(signs)[:, None]}

    model, fn = Toy(), scored(fn)
    batches = [batch(-1, 1, -1), batch(1, 1), batch(-1, -1), batch(1, -1, -1, 1, 1, -1)]
    assert_runs_like_eager(sg.export(model, batch(-1, 1, 1, -1), fn=fn), model, batches, fn)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        norms = nn.BatchNorm2d(4), nn.SiLU(), nn.GroupNorm(2, 4)
        self.convs = nn.Sequential(nn.Conv2d(3, 4, 3), *norms, nn.MaxPool2d(2), nn.Flatten(2))
        self.mix = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)

    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            score = self.mix(self.convs(x.requires_grad_()))[..., 0]
        return score.mean() + slope(score, x).square().mean()


@pytest.mark.slow
def test_a_penalty_goes_through_all_passes(device):
    model, batch = Critic(), {"x": torch.randn(4, 3, 6, 6)}
    wanted = eager_step(model, batch)
    forward = sg.export(model.to(device), batch)
    for precision, tolerance in (("fp32", 1e-2), ("bf16", 0.3)):
        program = forward.apply(*P.training(P.Sgd(0.0), precision=precision))
        exe = sg.Executor(program, device=device, backend="lowered")
        found = exe.run(batch, list(wanted))
        ours, theirs = (torch.cat([x.flatten().cpu() for x in s.values()]) for s in (found, wanted))
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.quick(1)
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, nn.BatchNorm2d, lambda n: nn.GroupNorm(2, n)])
def test_a_penalty_on_one_image_with_channels_last(norm):
    def fn(m, x):
        return slope(m(x.requires_grad_()).sin(), x).square().sum()

    model = nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), nn.PReLU(), nn.Conv2d(4, 4, 1))
    forward = sg.export(model, {"x": torch.randn(2, 3, 6, 6)}, fn=fn).apply(P.ChannelsLast())
    batches = [{"x": torch.randn(1, 3, 6, 6)}]
    assert_runs_like_eager(forward, model, batches, fn, rtol=1e-3, atol=1e-3)


def test_amp_keeps_the_dtype_that_a_backward_op_is_told():
    """A CPU ignores it, and a GPU refuses another."""
    forward = sg.export(Critic(), {"x": torch.randn(4, 3, 6, 6)}, check=False)
    text = str(forward.apply(P.Amp("bf16")))
    dtypes = dict(re.findall(r"(\S+): (\w+)\[", text))
    calls = re.findall(r"= _softmax_backward_data\((\S+), \S+, \S+, (\w+)\)", text)
    assert calls and all(dtypes[gradient] == told for gradient, told in calls)


@pytest.mark.parametrize("backend", ["reference", "lowered"])
def test_a_batched_jacobian_through_a_norm_survives_simplify(backend):
    """The CPU's kernel for the norm's backward takes its statistics to be contiguous."""

    def fn(m, x):
        return torch.func.vmap(torch.func.jacrev(m))(x).square().mean()

    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8))
    batch = {"x": torch.randn(6, 8)}
    program = sg.export(model, batch, fn=fn).apply(P.Simplify())
    found = sg.Executor(program, device="cpu", backend=backend).run(batch)["loss"]
    torch.testing.assert_close(found, fn(model, **batch))


def written_out(h):
    return (h - h.mean(-1, keepdim=True)) / (h.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()


@pytest.mark.parametrize(
    "norm",
    [
        lambda h: F.layer_norm(h, [4]),
        lambda h: F.batch_norm(h, None, None, training=True),
        lambda h: F.instance_norm(h[:, None])[:, 0],
    ],
    ids=["layer", "batch", "instance"],
)
def test_a_second_derivative_through_torchs_norm_is_refused_with_a_remedy(norm):
    def curvature(m, x):
        x.requires_grad = True
        return slope(slope(m.b(norm(m.a(x)).tanh()), x)[:, 0], x)

    def tangent(m, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(norm(m.a(forward_ad.make_dual(x, x.cos())))).tangent

    with pytest.raises(sg.StepgraphError, match="write that norm with mean and var"):
        check(curvature)
    with pytest.raises(sg.StepgraphError, match="write that norm with mean and var"):
        check(tangent)
    check(lambda m, x: m.a(x) * tangent(m, x).detach(), sizes=(3,))
    norm, model, fn = written_out, Toy().double(), scored(curvature)
    batch = {"x": torch.randn(3, 4).double()}
    assert_runs_like_eager(sg.export(model, batch, fn=fn), model, [batch], fn)


def test_a_transform_of_a_layer_on_sequences_leaves_the_batch_dynamic():
    check(lambda m, x: torch.func.grad(lambda h: m.a(h).sin().sum())(x[:, None] * x[..., None]))
