"""What a program cannot keep is refused, with the model's line."""

import random

import numpy
import pytest
import torch
from torch import nn

from tests.frontend.toys import Toy, refused, rows

REFUSED = {}
OUTSIDE = nn.Parameter(torch.ones(4))
calls = 0


def refusing(message):
    return lambda fn: REFUSED.setdefault(fn.__name__, (fn, message))


@refusing("reads a value into Python: it comes from 'x'")
def number_from_data(m, x):
    return m.a(x) * float(x.sum())  # here


@refusing("reads a value into Python: it comes from 'total'")
def buffer_as_number(m, x):
    return m.a(x) * m.total.numpy()[0]  # here


@refusing("reads a value into Python")
def swallowed_refusal(m, x):
    try:
        return m.a(x) * x.numpy().max()  # here
    except Exception:
        return m.a(x)


@refusing("size depends on data")
def selection(m, x):
    return m.a(x).repeat_interleave(x.argmax(1), 0)  # here


@refusing("Python's or NumPy's random")
def python_random(m, x):
    h = m.a(x)
    rate = random.expovariate(1)  # here
    return h * rate


@refusing("Python's or NumPy's random")
def numpy_random(m, x):
    return m.a(x) * numpy.random.randint(5)  # here


@refusing("generator of its own")
def own_generator(m, x):
    return m.a(x) + torch.randn(4, generator=torch.Generator())  # here


@refusing("sets the state of torch's random")
def reseeds(m, x):
    torch.manual_seed(0)  # here
    return m.a(x)


@refusing("changes model.a.calls on every call")
def attribute_counter(m, x):
    m.a.calls = getattr(m.a, "calls", 0) + 1  # here
    return m.a(x)


@refusing("changes calls on every call")
def global_counter(m, x):
    global calls
    calls += 1  # here
    return m.a(x) * (calls > 100)


@refusing("changes model.history on every call")
def growing_list(m, x):
    m.history = [*getattr(m, "history", []), x]  # here
    return m.a(x)


@refusing("second call, after the first changed model.hidden")
def carried_tensor(m, x):
    m.hidden = m.a(x).mean(0) + getattr(m, "hidden", 0)  # here
    return m.hidden


@refusing("second call, after the first changed model.ready")
def set_up_on_first_call(m, x):
    if not hasattr(m, "ready"):
        m.total.copy_(x.mean(0))
        m.ready = True
    return x - m.total  # here


@refusing("hook on a gradient")
def gradient_hook(m, x):
    h = m.a(x)
    y = h.tanh()
    h.register_hook(torch.neg)  # here
    return y


@refusing("only looks at a gradient")
def observing_hook(m, x):
    h = m.a(x)
    h.register_hook(print)  # here
    return h


@refusing("changes model.total_loss on every call")
def number_that_adds_up(m, x):
    m.total_loss = getattr(m, "total_loss", 0) + m(x).item()  # here
    return m.a(x)


@refusing("reads a value into Python: it comes from 'x'")
def number_as_a_size(m, x):
    return m.a(x).repeat(x.argmax().item(), 1)  # here


@refusing("a program has no loops")
def loop_on_data(m, x):
    return torch.while_loop(lambda h: h.norm() > 1, lambda h: (h / 2,), (m.a(x),))[0]  # here


@refusing("backward hook on a")
def module_hook(m, x):
    with m.a.register_full_backward_hook(lambda *_: None):
        return m.a(x)  # here


@refusing("calls backward itself")
def own_backward(m, x):
    m(x).backward()  # here
    return m.a.bias.grad


@refusing("tensors that autograd saves")
def lossy_saving(m, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):  # here
        return m.a(x)


@refusing("reaches for a tensor's memory")
def kernel_of_its_own(m, x):
    return m.a(x) * (x.data_ptr() % 16 == 0)  # here


@refusing("turns autocast on")
def own_autocast(m, x):
    with torch.autocast("cpu"):  # here
        return m.a(x)


@refusing("nothing would train it")
def parameter_outside(m, x):
    return m.a(x) * OUTSIDE  # here


@refusing("reaches into autograd's graph")
def hook_on_a_node(m, x):
    h = m.a(x)
    if h.grad_fn is not None:
        h.grad_fn.register_prehook(lambda gradients: (-gradients[0],))  # here
    return h


@pytest.mark.parametrize("case", REFUSED)
def test_refusal_names_the_line_and_changes_nothing(case):
    model = Toy()
    before = set(vars(model)), set(vars(model.a)), random.getstate(), calls
    refused(*REFUSED[case], model)
    assert before == (set(vars(model)), set(vars(model.a)), random.getstate(), calls)
    assert model(**rows(2)).isfinite()


def test_refuses_a_hook_that_collects():
    model, collected = Toy(), []

    def hook(module, args, output):
        collected.append(output)  # here

    model.a.register_forward_hook(hook)
    refused(lambda m, x: m.a(x), "changes collected", model, at=hook)
    assert collected == []
