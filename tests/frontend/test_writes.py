"""In-place ops, views, no_grad regions and buffers compute what they do in eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.frontend.toys import Toy, check, refused, rows
from tests.support.eager import eager_step

KEPT = []


def kept(fn):
    KEPT.append(fn)
    return fn


@kept
def chain_of_writes(m, x):
    return m.a(x).mul_(2).add_(m.b(x), alpha=3).relu_()


@kept
def assigned_slices(m, x):
    y = torch.empty(len(x), 6)
    y[:, :4], y[:, 4], y[:, 5] = m.a(x), 7.0, m.b(x)[:, 0]
    y[0] += 1
    return y


@kept
def view_sees_later_write(m, x):
    y = m.a(x)
    first, turned = y[:, :2], y.T
    y *= 3
    turned[1].zero_()
    return first + turned[2:].T


@kept
def reshape_that_copies_does_not_write_back(m, x):
    y = m.a(x).view(-1, 2, 2)
    y.transpose(1, 2).reshape(-1, 4).add_(5)
    y.flatten(1).mul_(2)
    return y


@kept
def writes_through_rare_views(m, x):
    y = m.a(x)
    y.unfold(1, 2, 2)[:, 1].mul_(2)
    y.view(-1, 2, 2).diagonal(dim1=1, dim2=2).add_(1)
    with torch.no_grad():
        z = x.clone()
        z.chunk(2, 1)[1].neg_()
        z.unbind(1)[0].fill_(2)
    return y * z


@kept
def masks_and_indices(m, x):
    y = m.a(x)
    y[x > 0] = 0.5
    y[:, [0, 2]] = m.b(x)[:, :2]
    y[:, torch.tensor([False, True, False, False])] = -1.0
    return y.masked_fill_(x < -1, 3)[:, torch.tensor([True, False, True, True])]


@kept
def shape_changed_in_place(m, x):
    y = m.a(x)
    flat = y.view(-1)
    y.unsqueeze_(1).transpose_(1, 2).mul_(2)
    return y.squeeze_(2) + flat.view(-1, 4)


@kept
def other_dtypes(m, x):
    y, count = m.a(x), (x > 0).long()
    y += x.double()
    count |= 2
    count[:, 0] = x[:, 0] * 3
    y.float().mul_(count)
    return y


@kept
def feed_is_written(m, x):
    return m.a(x.mul_(2)) + x


@kept
def branch_under_no_grad(m, x):
    h = m.a(x)
    with torch.no_grad():
        target, top = m.b(h), h.max(1, keepdim=True).values
        same = h.float().contiguous()  # this is h itself
        with torch.enable_grad():
            inner = h * target
    return (h - target) * top + same + inner


@kept
def inference_mode(m, x):
    with torch.inference_mode():
        target = m.a(x)
    return m.a(x).square() + target


@kept
def detached(m, x):
    h = m.a(x)
    g = m.b(x).detach_()
    return h * h.detach() + h.data * g


@kept
def untracked_write_keeps_gradient(m, x):
    h = m.a(x)
    with torch.no_grad():
        h.clamp_(-0.1, 0.1)
        h[:, 0] = 2
    h.detach().mul_(3)
    return m.b(h).square()


@kept
def detached_tensor_gets_a_gradient(m, x):
    y = (x * 2).detach()
    y[:, :2] = m.a(x)[:, :2]
    return y


@kept
def weights_clipped_before_use(m, x):
    m.a.weight.data.mul_(0.9)
    with torch.no_grad():
        m.b.weight.clamp_(-0.2, 0.2)
    return m.b(m.a(x))


@kept
def frozen_for_a_while(m, x):
    m.a.requires_grad_(False)
    h = m.a(m.b(x))
    m.a.requires_grad_(True)
    return m.a(h)


@kept
def buffer_written_last(m, x):
    y = m.a(x) + m.total
    m.total.mul_(0.5).add_(y.detach().mean(0))
    m.total[0] += 1
    return y


@kept
def buffer_assigned(m, x):
    old = m.total
    m.total = 0.9 * m.total + x.mean(0)
    return m.a(x) * old + m.total


@kept
def buffer_written_by_data_and_out(m, x):
    m.total.data = m.total + 1
    m.total.data -= 2
    m.total.data *= 0.5
    torch.add(m.total, x.sum(0), out=m.total)
    return m.a(x) + m.total


@kept
def codebook_updated_after_use(m, x):
    h = m.a(x)
    nearest = (h * m.total).argmax(1, keepdim=True)
    y = (h - m.total) * nearest
    m.total.data.lerp_(h.detach().mean(0), 0.1)
    return y


@kept
def random_draws(m, x):
    h = F.dropout(m.a(x), 0.5) + torch.randn_like(x)
    h = F.dropout1d(h.view(-1, 2, 2), 0.5).flatten(1) * torch.empty(4).uniform_()
    return F.alpha_dropout(F.dropout(h, 0.3, inplace=True), 0.2, True) + x.clone().bernoulli_(0.5)


@kept
def distributions(m, x):
    normal = torch.distributions.Normal(m.a(x), m.b(x).exp())
    return normal.rsample() + normal.log_prob(x)


@kept
def complex_numbers(m, x):
    z = torch.view_as_complex(m.a(x).view(-1, 2, 2))
    return torch.view_as_real(torch.fft.fft(z) * 1j)


@kept
def writes_into_a_spectrum(m, x):
    spectrum = torch.fft.fft(m.a(x))
    kept = torch.zeros_like(spectrum)
    kept[:, :2] = spectrum[:, :2] * torch.complex(m.b.bias[:2], m.b.bias[2:])
    kept[:, -1] += spectrum[:, 2].conj()
    return torch.fft.ifft(kept).real


@kept
def parts_of_a_conjugate(m, x):
    z = torch.complex(m.a(x), m.b(x)).conj()
    return torch.view_as_real(z.resolve_conj())[..., 1] * z.T.imag.T.exp()


@kept
def filled_diagonals(m, x):
    pairs = (m.a(x) @ m.b(x).T).fill_diagonal_(-9.0).softmax(1) @ x
    tall = m.a.weight.reshape(8, 2).sin().fill_diagonal_(0, wrap=True).view(4, 4)
    return pairs @ tall @ m.b.weight.view(2, 2, 2, 2).sin().fill_diagonal_(1).view(4, 4)


@kept
def constants_read_into_python(m, x):
    h = m.a(x)
    for rate in torch.linspace(1, 2, 3).tolist():
        h = h * rate
    if torch.rand([]) < 0.0 or torch.arange(4).sum() != 6:
        h = -h
    return h


@pytest.mark.quick(4)
@pytest.mark.parametrize("fn", KEPT)
def test_matches_eager(fn):
    check(fn)


def test_a_conjugate_is_lowered():
    def fn(m, x):
        return torch.view_as_complex(m.a(x).view(-1, 2, 2)).conj().imag.exp().sum()

    model, batch = Toy(), rows(3)
    wanted, program = eager_step(model, batch, fn), sg.export(model, batch, fn=fn)
    exe = sg.Executor(program.apply(P.Backward()), device="cpu", backend="lowered")
    torch.testing.assert_close(exe.run(batch, list(wanted)), wanted)


VIEWS = [
    lambda y: y[:, 1:],
    lambda y: y[..., ::2],
    lambda y: y.transpose(-1, -2),
    lambda y: y.flatten(1).unsqueeze(1),
    lambda y: y.movedim(1, -1),
    lambda y: y.narrow(-1, 0, 1),
    lambda y: y.contiguous(),
    lambda y: y.detach(),
]
STEP = st.tuples(st.integers(0, 9), st.integers(0, len(VIEWS) + 2))


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(STEP, min_size=3, max_size=8))
def test_random_views_and_writes(steps):
    def fn(m, x):
        pool = [torch.stack([m.a(x), m.b(x), x, x], 1)]
        for pick, action in steps:
            y = pool[pick % len(pool)]
            if action < len(VIEWS):
                pool.append(VIEWS[action](y) if min(y.shape[1:]) > 1 else y)
            else:
                y.mul_(action - 6).add_(1)
        return torch.cat([y.flatten(1) for y in pool], 1)

    check(fn, sizes=(2, 4))


@pytest.mark.quick(5)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(2),
        lambda: nn.BatchNorm1d(2).eval(),
        lambda: nn.BatchNorm1d(2, affine=False, track_running_stats=False),
        lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
        lambda: nn.utils.spectral_norm(nn.Linear(2, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)),
        lambda: nn.RReLU(0.2, 0.2),
    ],
)
def test_layers_with_state_of_their_own(layer):
    model = Toy()
    model.layer = layer()
    check(lambda m, x: m.layer(m.a(x).view(-1, 2, 2)), model)


def test_embedding_with_max_norm_and_sparse_gradients():
    model = nn.Embedding(5, 3, max_norm=1.0, sparse=True)
    ids = {"input": torch.tensor([1, 3, 1])}
    program = sg.export(model, ids, fn=lambda m, input: m(input).square().sum())
    exe = sg.Executor(program.apply(P.Backward()), device="cpu")
    model(**ids).square().sum().backward()
    gradient = exe.run(ids, ["weight@GRAD"])["weight@GRAD"]
    torch.testing.assert_close(gradient, model.weight.grad.to_dense())
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


def test_plain_tensor_attributes_become_state():
    def fn(m, x):
        m.calls += 1
        m.last = m.last + x.mean(0)
        return m.a(x) * m.calls + m.last

    model = Toy()
    model.calls, model.last = torch.zeros(()), torch.ones(4)
    check(fn, model)
    assert model.calls == 0


@pytest.mark.parametrize("fn", [buffer_written_last, weights_clipped_before_use])
@pytest.mark.parametrize("merge_steps", [1, 2])
def test_writes_survive_all_passes(fn, merge_steps):
    def step(m, x):
        return fn(m, x).square().mean()

    model = Toy()
    passes = P.training(P.Sgd(0.1), precision="fp32", merge_steps=merge_steps)
    exe = sg.Executor(sg.export(model, rows(3), fn=step).apply(*passes), device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        for batch in [rows(3) for _ in range(merge_steps)]:
            exe.run(batch)
            (step(model, **batch) / merge_steps).backward()
        optimizer.step()
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


def test_no_grad_leaves_one_detach_where_the_value_leaves():
    def fn(m, x):
        with torch.no_grad():
            target = m.b(x).tanh()
        return (m.a(x) * target + target).sum()

    program = sg.export(Toy(), rows(3), fn=fn)
    assert program.op_counts()["detach"] == 1
    exe = sg.Executor(program.apply(P.Backward(), P.Sgd(1.0, weight_decay=1.0)), device="cpu")
    before = exe.scope["b.weight"]
    exe.run(rows(3))
    assert "b.weight@GRAD" not in eager_step(Toy(), rows(3), fn)
    assert torch.equal(exe.scope["b.weight"], before)


def test_refuses_a_write_behind_autograds_back():
    def fn(m, x):
        h = m.a(x).tanh()
        h.data.mul_(2)  # here
        return h

    def after_use(m, x):
        h = m.b(m.a(x))
        m.b.weight.data[0] = 0  # here
        return h

    refused(fn, r"through \.data into a tensor that tanh has saved")
    refused(after_use, "linear has saved")


def test_refuses_a_write_into_a_tensor_outside_the_model():
    seen = torch.zeros(4)

    def fn(m, x):
        seen.add_(x.sum(0))  # here
        return m.a(x)

    refused(fn, "not part of the model")
    assert not seen.any()


def test_refuses_writes_into_aliases_that_it_cannot_follow():
    def shared_by_data(m, x):
        m.total.data = mean = x.mean(0)
        return mean.add_(1)  # here

    def view_by_einsum(m, x):
        return torch.einsum("ij->ji", m.a(x)).mul_(2)  # here

    refused(shared_by_data, "the .data of another")
    refused(view_by_einsum, "einsum has returned a view")


def test_refuses_as_strided_of_a_slice():
    def fn(m, x):
        return m.a(x)[:, :2].as_strided((2, 2), (1, 2))  # here

    refused(fn, "as_strided")


def test_refuses_a_buffer_that_changes_shape():
    def fn(m, x):
        m.total = torch.cat([m.total, x[0]])  # here
        return m.a(x)

    refused(fn, r"\[8\] to total")


def test_refuses_a_replaced_parameter():
    def fn(m, x):
        m.a.bias = nn.Parameter(torch.zeros(4))  # here
        return m.a(x)

    refused(fn, "replaces its parameter a.bias")
