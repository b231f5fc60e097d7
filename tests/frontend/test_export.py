"""What export takes, what it gives, and what it leaves alone."""

import copy
import functools
import random
import threading
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.nodes import info, is_computation
from stepgraph._ir.op import op_name
from tests.frontend.toys import Toy, check, marked_line, refused, rows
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


def test_export_takes_a_snapshot_and_changes_nothing(device):
    model = Toy()
    model.norm, model.cell = nn.BatchNorm1d(4), nn.GRU(4, 4)
    model.to(device)

    def fn(m, x):
        m.total = m.total + 1
        m.note = x.sum()
        noise = torch.randn(4, device=device) * torch.tensor([2.0], device=device)
        return m.cell(m.norm(F.dropout(m.a(x.to(device))) + noise)[None])[0].sum()

    def surroundings():
        on_gpu = device == "cuda"
        gpu = (torch.cuda.memory_allocated(), torch.cuda.get_rng_state().tolist()) if on_gpu else ()
        tensors = [
            id(x) for x in (*model.parameters(), *model.buffers(), *model.cell._flat_weights)
        ]
        return gpu, torch.get_rng_state().tolist(), tensors, set(vars(model)), dict(vars(nn.Module))

    batch = {"x": torch.randn(3, 4, device=device)}
    state = copy.deepcopy(model.state_dict())
    before = surroundings()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        program = sg.export(model, batch, fn=fn)
    assert surroundings() == before
    assert "len" not in globals()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    nn.init.zeros_(model.a.weight)
    exe = sg.Executor(program, device=device, backend="reference")
    torch.testing.assert_close(exe.state_dict(), state, check_device=False)
    assert exe.run(batch)["loss"].isfinite()


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_reach_the_program(mode):
    model, batch = Toy(), rows(3)
    with mode():
        program = sg.export(model, batch)
    assert str(program) == str(sg.export(model, batch))


def test_a_device_that_the_model_names_is_left_out():
    def fn(m, x):
        return m.a(x) * torch.tensor([2.0], device="cuda") + torch.ones(4, device="cuda:1")

    model, batch = Toy(), rows(3)
    found = sg.Executor(sg.export(model, batch, fn=fn), device="cpu").run(batch)["output"]
    torch.testing.assert_close(found, model.a(batch["x"]) * 2 + 1)


def test_a_compiled_module_is_traced_as_it_is_written():
    model = Toy()
    model.a.compile()
    assert sg.export(model, rows(3)).op_counts()["linear"] == 2


def test_other_threads_run_as_usual_meanwhile():
    other, batch, results = Toy(), rows(3), []

    def elsewhere():
        with torch.autocast("cpu"):
            results.append(other.a(batch["x"]).dtype)

    class Waiting(Toy):
        def wait(self):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()

        def forward(self, x):
            self.wait()
            return self.a(x)

    sg.export(Waiting(), batch)
    assert set(results) == {torch.bfloat16}


def shared_memory():
    model = Toy()
    model.b.weight.data = model.a.weight.data
    return model


def hooked_parameter():
    model = Toy()
    model.a.bias.register_hook(torch.neg)
    return model


X = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (lambda: print, {"x": X}, {}, "must be a torch.nn.Module"),
        (lambda: nn.DataParallel(Toy()), {"x": X}, {}, "export its .module"),
        (lambda: nn.LazyLinear(2), {"input": X}, {}, "no shape yet"),
        (lambda: Toy().to("meta"), {"x": X}, {}, "meta device"),
        (shared_memory, {"x": X}, {}, "share memory"),
        (hooked_parameter, {"x": X}, {}, "'a.bias' has a hook"),
        (Toy, (X,), {}, "must map feed names"),
        (Toy, {"x": 3}, {}, "'x' is a int"),
        (Toy, {"x@1": X}, {}, "cannot be named"),
        (Toy, {"x": X.to_sparse()}, {}, "sparse"),
        (Toy, {"y": X}, {}, "unexpected keyword argument 'y'"),
        (Toy, {"x": torch.ones(3, 5)}, {}, "fails while it is traced"),
        (Toy, {"total": X}, {"fn": lambda m, total: m(total)}, "like a feed"),
        (Toy, {"x": X}, {"fn": "step"}, "fn must be a function"),
        (Toy, {"x": X}, {"fn": lambda m, x: (m(x), x)}, "returns a tuple"),
        (Toy, {"x": X}, {"fn": lambda m, x: {"a@b": x}}, "cannot be named"),
        (Toy, {"x": X}, {"dynamic": ["batch"]}, "not a mapping"),
        (Toy, {"x": X}, {"dynamic": {"xx": ["batch"]}}, "did you mean 'x'"),
        (Toy, {"x": X}, {"dynamic": {"x": "ab"}}, "dynamic gives"),
        (Toy, {"x": X}, {"dynamic": {"x": ["a", "b", "c"]}}, "dynamic gives"),
        (Toy, {"x": X}, {"dynamic": {"x": ["max"]}}, "cannot be named"),
        (Toy, {"x": X}, {"dynamic": {"x": ["n", "n"]}}, "but 3 elsewhere"),
    ],
)
def test_bad_arguments(model, inputs, options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        sg.export(model(), inputs, **options)


def test_arrays_are_examples_too():
    program = sg.export(Toy(), {"x": numpy.ones((3, 4), "float32")})
    assert str(program.feeds["x"]) == "f32[batch,4]"


REFUSED = {}
OUTSIDE = nn.Parameter(torch.ones(4))
calls = 0


def refusing(message):
    return lambda fn: REFUSED.setdefault(fn.__name__, (fn, message))


@refusing("reads a value into Python: it comes from 'x'")
def branch_on_data(m, x):
    return m.a(x) if x.sum() > 0 else m.b(x)  # here


@refusing("reads a value into Python: it comes from 'total'")
def buffer_as_number(m, x):
    return m.a(x) * m.total.tolist()[0]  # here


@refusing("reads a value into Python")
def swallowed_refusal(m, x):
    try:
        return m.a(x) * x.numpy().max()  # here
    except Exception:
        return m.a(x)


@refusing("random draw")
def layer_drop(m, x):
    return x if torch.rand(()) < 0.1 else m.a(x)  # here


@refusing("size depends on data")
def selection(m, x):
    return m.a(x)[x > 0]  # here


@refusing("Python's or NumPy's random")
def python_random(m, x):
    h = m.a(x)
    rate = random.random()  # here
    return h * rate


@refusing("Python's or NumPy's random")
def numpy_random(m, x):
    return m.a(x) * numpy.random.beta(1, 1)  # here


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
    if h.requires_grad:
        h.register_hook(torch.neg)  # here
    return h


@refusing("backward hook on a")
def module_hook(m, x):
    with m.a.register_full_backward_hook(lambda *_: None):
        return m.a(x)  # here


@refusing("computes gradients itself")
def gradient_penalty(m, x):
    return torch.autograd.grad(m(x), m.a.bias, create_graph=True)[0]  # here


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


@refusing("SyncBatchNorm")
def synchronised(m, x):
    return m.synced(x)  # here


@refusing("nothing would train it")
def parameter_outside(m, x):
    return m.a(x) * OUTSIDE  # here


@pytest.mark.parametrize("case", REFUSED)
def test_refusal_names_the_line_and_changes_nothing(case):
    model = Toy()
    model.synced = nn.SyncBatchNorm(4)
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


def test_caches_are_harmless_and_left_empty():
    @functools.cache
    def ramp(count):
        return torch.arange(count)

    def fn(m, x):
        if getattr(m, "table", None) is None:
            m.table = m.total.cos()
        m.latest = m.a(x).detach()
        return m.a(x) * m.table + ramp(4)

    check(fn)


def test_a_library_op_that_is_plain_torch_inside_loses_its_name():
    with torch.library._scoped_library("toys", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        assert "twice" not in check(lambda m, x: torch.ops.toys.twice(m.a(x))).op_counts()
