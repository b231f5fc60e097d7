"""What refusals tell the user to do, and what needs no remedy, gives eager's numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepgraph as sg
from tests.frontend.toys import Toy, check, rows


def number_in_arithmetic(m, x):
    largest, count = m.a(x).abs().max().item(), (x > 0).sum().item()
    total = count
    total += 1
    total /= 2
    total //= 1
    total **= 2
    total *= m.b(x)
    return total / (largest + 1) * count


def hook_on_a_new_tensor(m, x):
    h = m.a(x)
    h.register_hook(lambda gradient: -gradient * (x > 0))
    return m.b(h) + h


def cumulative_batch_norm(m, x):
    return m.norm(torch.cat([m.a(x), m.b(x), x]))


def overlapping_windows(m, x):
    h = torch.cat([m.a(x), m.b(x)], 1).T
    return h.as_strided((3, 4, len(x)), (2, 1, 8))


def unfold_for_strides_of_a_slice(m, x):
    return m.a(x)[:, 1:].unfold(1, 2, 1)


def pooling_along_a_dynamic_size(m, x):
    return F.max_pool1d(m.a(x).T, 2, ceil_mode=True)


def mask_for_a_slice_by_data(m, x):
    return m.a(x) * (torch.arange(4) < x.argmax() % 4)


def ring_buffer(m, x):
    with torch.no_grad():
        m.total[x.argmax() % 4] = x.mean()
    return m.a(x) * m.total.clone()


def queue_of_rows(m, x):
    start = (x.argmax() % 3).item()
    queue = m.b.weight.T.repeat(1, 2)
    queue[:, start : start + len(x)] = m.a(x).T
    return queue


def writes_at_positions_that_are_data(m, x):
    h, i = m.a(x)[:, None].repeat(1, 3, 1), x.argmax() % 3
    h[0, i] = 2.0
    h[..., -i - 1] = m.b(x)[None, :, :3]
    h[:, i, : i + 1 : 2] = m.b(x)[:, :1]
    h[None, :, 1, i] = h.clone()[:, 0, i] + 1
    return h


def tensors_of_numbers(m, x):
    mixed = torch.tensor([[x.max().item(), 1, x.argmax(), len(x)]])
    filled = torch.full((4,), x.argmin().item()) + x.new_full((4,), x.min().item())
    return m.a(x) * (x.new_tensor(m.b(x).sum(0).tolist()) + mixed + filled)


def ops_in_place_of_math_and_options(m, x):
    scale, shift = x.abs().max().item(), x.argmax().item()
    return (m.a(x) + scale**0.5 * m.b(x))[:, (torch.arange(4) - shift) % 4]


def given_sizes(m, x):
    twice = torch.full((len(x),), 2)
    return (m.a(x) * F.one_hot(x.argmax(1), 4)).repeat_interleave(twice, 0, output_size=2 * len(x))


def where_on_state_that_changes(m, x):
    m.total += 1
    return torch.where(m.total[0] > 2, m.a(x), m.b(x))


def loop_of_a_fixed_length(m, x):
    h = m.a(x)
    for _ in range(4):
        h = torch.where(h.norm() > 1, h / 2, h)
    return h


def draw_with_torch(m, x):
    return m.a(x) * torch.distributions.Beta(2.0, 2.0).sample()


def counter_and_carried_tensor_in_a_buffer(m, x):
    m.total.copy_(m.total + 1 + m.a(x).detach().mean(0))
    return m.b(x) * m.total.clone()


def draw_in_a_functions_forward(m, x):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.noise = torch.rand_like(h)
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.noise

    return Noisy.apply(m.a(x))


def derivative_for_a_backward(m, x):
    return torch.autograd.grad(m(x), m.a.bias, create_graph=True)[0] * m.b(x)


def checkpoint_for_saving_hooks(m, x):
    return checkpoint(m.a, x, use_reentrant=False)


def write_before_the_use(m, x):
    m.a.weight.data.clamp_(-0.2, 0.2)
    return m.a(m.b(x))


def copy_for_a_replaced_parameter(m, x):
    with torch.no_grad():
        m.a.bias.copy_(x.mean(0))
    return m.a(x)


CASES = [x for x in list(globals().values()) if getattr(x, "__module__", None) == __name__]


@pytest.mark.quick(4)
@pytest.mark.parametrize("fn", CASES)
def test_it_runs_like_eager(fn):
    model = Toy()
    model.norm = nn.BatchNorm1d(4, momentum=None)
    check(fn, model)


def test_a_write_that_does_not_fit_is_an_error():
    def fn(m, x):
        h, start = m.a(x), x[0, 0].long()
        h[:, start : start + 2] = m.b(x)[:, :2]
        return h.sum()

    exe = sg.Executor(sg.export(Toy(), {"x": torch.ones(3, 4)}, fn=fn), device="cpu")
    with pytest.raises(sg.StepgraphError, match="differ in length"):
        exe.run({"x": torch.full((3, 4), 3.0)})


def test_numbers_among_the_results_are_dropped():
    def fn(m, x):
        loss = m(x)
        return {"loss": loss, "percent": 100 * loss.item(), "text": f"{loss.item():.2f}"}

    assert list(sg.export(Toy(), rows(3), fn=fn).outputs) == ["loss"]


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("make", "cause", "mend"),
    [
        (lambda: nn.LazyLinear(2), "call the model once", lambda m: (m(torch.ones(1, 4)), m)[1]),
        (lambda: nn.DataParallel(nn.Linear(4, 2)), "its .module", lambda m: m.module.cpu()),
    ],
)
def test_a_model_that_must_be_converted(make, cause, mend):
    with pytest.raises(sg.StepgraphError, match=cause):
        sg.export(model := make(), rows(3), fn=lambda m, x: m(x))
    check(lambda m, x: m(x), mend(model))


def test_a_module_dict_holds_what_was_outside():
    check(lambda m, x: m["a"](m["b"](x)), nn.ModuleDict({"a": Toy().a, "b": Toy().b}))
