"""Export runs the model for real: it refuses a program that is not the model, and no other."""

import copy
import functools
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint
from transformers.utils import is_torchdynamo_compiling

import stepgraph as sg
from stepgraph._frontend.check import sizes
from stepgraph._frontend.check.attention import checked_attention
from stepgraph._frontend.check.same_choices import SameChoices
from stepgraph._frontend.check.sketches import Sketch
from tests.frontend.toys import Toy, check, marked_line, refused, rows
from tests.support.eager import assert_runs_like_eager
from tests.support.zoo import ZOO

SEQ = {"x": ["batch", "seq"]}


def is_real(x):
    """No answer of the tracer's reaches this."""
    return "Fake" not in x.__class__.__name__


class TwoFaced(nn.Module):
    def __init__(self, real, traced=lambda x: x):
        super().__init__()
        self.real, self.traced = real, traced

    def forward(self, x):
        return self.real(x) if is_real(x) else self.traced(x)


def around(inner, width=8):
    layers = nn.Linear(4, width), nn.Sequential(nn.Tanh(), inner), nn.Linear(width, 4)
    return nn.Sequential(*layers)


def export(model, count=6, **options):
    x = torch.randn(count, 4).to(next(model.parameters()))
    return sg.export(model, {"x": x}, fn=lambda m, x: m(x).square().mean(), **options)


def test_the_text_says_what_was_checked(tmp_path):
    program = sg.export(Toy(), rows(6))
    said = "outputs, gradients and buffers against the model in 2 calls on cpu (batch=6; batch=4)"
    assert said in str(program)
    program.save(tmp_path / "toy.sgp")
    assert said in str(sg.load(tmp_path / "toy.sgp"))
    assert "did not check" in str(export(around(TwoFaced(torch.neg)), check=False))


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float64, 1 + 1e-7), (torch.float32, 1.001), (torch.bfloat16, 1.2)]
)
def test_a_difference_names_the_first_module(device, dtype, factor):
    model = around(TwoFaced(lambda x: x * factor, torch.clone)).to(device, dtype)
    nn.init.zeros_(model[2].bias)
    with pytest.raises(sg.StepgraphError, match=r"first difference is in 1.1 \(TwoFaced\)"):
        export(model)


def test_a_difference_between_two_children_names_their_parent():
    class Parent(Toy):
        def forward(self, x):
            return self.b(self.a(x) * (2 if type(x) is torch.Tensor else 3))  # here

    with pytest.raises(sg.StepgraphError, match=r"1.1 \(Parent\), in what it passes to 1.1.b") as e:
        export(around(Parent(), 4))
    assert e.value.cause.endswith(marked_line(Parent.forward))


@pytest.mark.parametrize(
    ("real", "message"),
    [
        (lambda x: x.detach(), "the gradient of '0.bias' differs"),
        (lambda x: x if len(x) == 6 else -x, r"in call 2 \(batch=6; then batch=4\)"),
        (lambda x: F.dropout(x, 0.3), "the output 'loss' differs"),
        (lambda x: x / 0, "inf or NaN"),
    ],
    ids=["gradient", "other-size", "dropout", "nan"],
)
def test_kinds_of_difference(real, message):
    with pytest.raises(sg.StepgraphError, match=message):
        export(around(TwoFaced(real)))


@pytest.mark.parametrize("size", [4, 5000])
def test_a_write_that_only_the_real_model_makes_is_refused_and_undone(size):
    model = around(TwoFaced(lambda x: (model.seen.data.add_(1), x)[1]))
    model.register_buffer("seen", torch.zeros(size))
    with pytest.raises(sg.StepgraphError, match="the new value of 'seen'"):
        export(model)
    assert not model.seen.any()


@pytest.mark.parametrize("seed", range(4))
def test_a_long_ctc_loss_magnifies_rounding_and_raises_no_alarm(seed):
    def fn(model, x, text):
        scores = model(x).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, text, [400] * 2, [6] * 2, reduction="sum")

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 512), TwoFaced(lambda x: x * 3 / 3))
    batch = {"x": torch.randn(2, 400, 4), "text": torch.randint(1, 512, (2, 6))}
    assert "export checked" in str(sg.export(model, batch, fn=fn))


def test_a_size_that_is_read_inside_a_text():
    with pytest.raises(sg.StepgraphError, match="computes something else"):
        sg.export(Toy(), rows(3), fn=lambda m, x: m(x) * (2 if f"n{x.shape[0]}" == "n3" else 1))


def test_the_model_its_gradients_and_all_generators_stay(device):
    class Clipped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.1, 0.1)
            self.last = len(x)
            if is_real(x):
                random.random(), numpy.random.rand()
            return checkpoint(super().forward, x, use_reentrant=True)

    model = around(nn.Sequential(Clipped(8, 8), nn.BatchNorm1d(8), nn.Dropout())).to(device)
    model[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    x, state = torch.randn(6, 4, device=device), copy.deepcopy(model.state_dict())

    def generators():
        states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        return [s.tolist() for s in states], random.getstate(), numpy.random.get_state()[2]

    before = generators()
    sg.export(model, {"input": x})
    assert generators() == before and not hasattr(model[1][1][0], "last")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [p.grad is not None for p in model.parameters()] == [True] + [False] * 7
    assert model[0].weight.grad is gradient and gradient.eq(1).all()


def wobble(x):
    """A kernel that rounds in its own way each time."""
    return x + x.detach() * torch.finfo(x.dtype).eps * torch.tensor(
        numpy.random.default_rng().uniform(-1, 1, x.shape)
    ).to(x)


class Routed(nn.Module):
    """Its two best experts tie, so that rounding decides."""

    def __init__(self):
        super().__init__()
        self.kernel, self.experts = TwoFaced(wobble), nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x):
        scores = self.kernel(x[:, :1].expand(-1, 4) + 2)
        weights, chosen = scores.softmax(-1).topk(1)
        return (x[:, None] @ self.experts[chosen[:, 0]])[:, 0] * weights


class Draws(nn.Module):
    """From one seed, its program draws other numbers than it does."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(8, 8, 2, dropout=0.3)

    def forward(self, x):
        torch.rand(3), torch.rand(3, device=x.device)
        x = F.rrelu(F.dropout(x.t(), 0.2).t(), training=True) + torch.randn(8).to(x)
        x = F.dropout(x.clone(), 0.1, inplace=True) * torch.empty_like(x.t()).uniform_().t()
        x = checkpoint(F.dropout, self.cell(x)[0], use_reentrant=False)[None, None]
        mask = None if is_real(x) else torch.ones_like(x[..., :1] @ x[..., :1].mT).bool().tril()
        return F.scaled_dot_product_attention(x, x, x, mask, 0.2, mask is None)[0, 0]


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inner", [Routed, Draws, lambda: TwoFaced(wobble)])
def test_rounding_and_draws_raise_no_alarm(device, inner, dtype):
    assert "gradients" in str(export(around(inner()).to(device, dtype)))


@pytest.mark.slow
def test_draws_hide_no_fault():
    with pytest.raises(sg.StepgraphError, match=r"is in 1.1.1 \(TwoFaced\)"):
        export(around(nn.Sequential(Draws(), TwoFaced(lambda x: x * 1.01, torch.clone))))


@pytest.mark.quick(0)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "mixtral" else pytest.mark.slow) for name in ZOO],
)
def test_architectures_in_bf16_with_dropout(device, name):
    architecture = ZOO[name]
    model = architecture.model().to(device, torch.bfloat16)
    for module in model.modules():
        for rate in ("p", "dropout", "attention_dropout"):
            if isinstance(vars(module).get(rate), float):
                setattr(module, rate, 0.1)
    batch = {
        n: x.bfloat16() if x.is_floating_point() else x for n, x in architecture.batch(4).items()
    }
    program = sg.export(model, batch, fn=architecture.fn, dynamic=architecture.dynamic)
    assert f"gradients and buffers against the model in 2 calls on {device}" in str(program)


def test_an_example_that_the_model_cannot_take(device):
    model = nn.Embedding(4, 2).to(device)
    with pytest.raises(sg.StepgraphError, match=r"(?s)fails with IndexError.*check=False"):
        sg.export(model, {"input": torch.tensor([1, 4])})


def test_feeds_that_are_invalid_once_cut_are_left_out(device):
    def fn(m, x, partner):
        return (m.a(x) * m.b(x)[partner]).sum()

    program = sg.export(Toy().to(device), rows(6) | {"partner": torch.arange(6).flip(0)}, fn=fn)
    assert f"2 calls on {device} (batch=6; batch=7)" in str(program)


def test_a_large_example_is_cut(monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_BYTES", 1000)
    assert "(batch=8; batch=5)" in str(sg.export(Toy(), rows(64)))
    with monkeypatch.context() as smaller:
        smaller.setattr(sizes, "_MOST_BYTES", 100)
        smaller.setattr(sizes, "_MOST_FOR_TWO_ROWS", 100)
        assert "(batch=1; batch=1)" in str(sg.export(Toy(), rows(64)))


@pytest.mark.parametrize("shape", [(7,), (300, 400)])
def test_sketches_keep_distances(shape):
    x, error = torch.randn(shape), torch.zeros(shape)
    error.view(-1)[::3] = 0.01
    assert Sketch.of(x).distance(Sketch.of(x + error)) == pytest.approx(
        float(error.norm()), rel=0.5
    )
    assert Sketch.of(x).norm() == pytest.approx(float(x.norm()), rel=0.2)
    x.view(-1)[3] = -torch.inf
    assert Sketch.of(x).distance(Sketch.of(x + error)) < 2 * error.norm()
    assert Sketch.of(x).distance(Sketch.of(x.nan_to_num(0, 0, 0))) == torch.inf


class Table(Toy):
    """Keeps a table for the longest length so far."""

    def __init__(self, fill, longest=0, step=1):
        super().__init__()
        self.fill, self.longest, self.step = fill, longest, step

    def forward(self, x):
        if self.longest < x.shape[1]:
            self.longest = -(-x.shape[1] // self.step) * self.step
            self.table = self.fill(self.longest)
        return (self.a(x) * self.table[: x.shape[1], None]).sum()


@pytest.mark.quick(2)
@pytest.mark.parametrize("options", [{}, {"longest": 4}, {"step": 64}], ids=str)
def test_a_cache_that_grows_with_the_longest_length(options):
    example = {"x": torch.randn(2, 5, 4)}
    with pytest.raises(sg.StepgraphError, match=r"keeps sizes in model\.longest, model\.table"):
        sg.export(Table(lambda n: torch.arange(n) / n, **options), example, dynamic=SEQ)
    model = Table(lambda n: torch.arange(n).cos(), **options)
    batches = [{"x": torch.randn(2, length, 4)} for length in (5, 70, 6)]
    assert_runs_like_eager(sg.export(model, example, dynamic=SEQ), model, batches)


@pytest.mark.parametrize(
    "draw", [lambda: torch.randn(4), lambda: F.dropout(torch.ones(4)), lambda: torch.randperm(4)]
)
def test_random_numbers_that_the_first_call_keeps(draw):
    def fn(m, x):
        if not hasattr(m, "kept"):
            m.kept = draw() + 1
        return m(x * m.kept)

    model = Toy()
    with pytest.raises(sg.StepgraphError, match=r"(?s)draws, in model\.kept.*call the model once"):
        sg.export(model, rows(3), fn=fn)
    fn(model, **rows(3))
    check(fn, model)


@pytest.mark.parametrize("ask", [is_compiling, torch.compiler.is_exporting])
def test_the_users_code_takes_its_eager_branch(ask):
    check(lambda m, x: m.a(x) if ask() or torch.compiler.is_compiling() else m.b(x))


@pytest.mark.parametrize(
    ("ask", "read"),
    [(is_compiling, lambda x: x), (is_torchdynamo_compiling, lambda x: x.item())],
    ids=["tensor", "number"],
)
def test_an_eager_guard_that_the_example_does_not_trip(ask, read):
    def fn(m, x):
        if not ask() and (largest := read(x.abs().max())) > 100:
            x = x.clamp(-100, 100)
        elif not ask():
            f"{largest:.2f}"
        return m(x)

    exe = sg.Executor(check(fn), device="cpu")
    with pytest.raises(sg.StepgraphError, match="asks a question of its data"):
        exe.run({"x": torch.full((3, 4), 1e3)})


def test_the_closer_look_keeps_no_copy_of_what_it_sketches(monkeypatch):
    monkeypatch.setattr(
        SameChoices, "_snapped", lambda *_: pytest.fail("The model makes no choice.")
    )
    model = nn.Sequential(nn.Linear(4, 5000), TwoFaced(lambda x: 2 * x))
    with pytest.raises(sg.StepgraphError, match="first difference is in 1 "):
        sg.export(model, {"input": torch.randn(4, 4)})


def test_eager_code_is_left_out_only_for_a_kernel():
    def guarded(m, x):
        return m(x * 0 if not is_compiling() and x.numpy().max() > 100 else x)  # here

    refused(guarded, "reads a value into Python")
    check(lambda m, x: m(x) if is_compiling() or x.data_ptr() else None)


def in_a_library(source):
    return eval(compile(source, "/site-packages/library.py", "eval"), {"ask": is_compiling})


def test_a_library_keeps_the_op_that_it_would_spell_out_as_a_loop():
    spelled = "sum(x.roll(n, 1) for n in range(16)) / 4"
    program = check(in_a_library(f"lambda m, x: m({spelled} if ask() else x.sum(1, True) + 0 * x)"))
    assert "roll" not in program.op_counts()


@pytest.mark.parametrize("read", ["", ".item()"])
def test_a_librarys_guard_that_the_example_does_not_trip(read):
    fn = in_a_library(f"lambda m, x: m(x / 9 if not ask() and x.max(){read} > 100 else x)")
    exe = sg.Executor(check(fn), device="cpu")
    with pytest.raises(sg.StepgraphError, match="asks a question of its data"):
        exe.run({"x": torch.full((3, 4), 1e3)})


@pytest.mark.parametrize("ask", ["isinstance(x, FakeTensor)", "is_fake(x)"])
def test_a_librarys_guard_that_tests_for_fake_tensors(ask):
    fn = in_a_library(f"lambda m, x: m(x / 9 if not {ask} and x.max() > 100 else x)")
    fn.__globals__.update(FakeTensor=FakeTensor, is_fake=is_fake)
    exe = sg.Executor(check(fn), device="cpu")
    with pytest.raises(sg.StepgraphError, match="asks a question of its data"):
        exe.run({"x": torch.full((3, 4), 1e3)})


def test_a_librarys_guard_that_no_program_can_check():
    fn = in_a_library("lambda m, x: m(x / 9 if not ask() and x.numpy().max() > 100 else x)")
    with pytest.raises(sg.StepgraphError, match=r"(?s)library.py.*when it is compiled"):
        sg.export(Toy(), rows(3), fn=fn)
    sg.export(Toy(), rows(3), fn=fn, check=False)


def test_a_librarys_shortcut_that_the_example_takes():
    fn = in_a_library("lambda m, x: m(x if not ask() and (x < 100).all() else x * (x < 100))")
    program = sg.export(model := Toy(), rows(3), fn=fn)
    x = torch.tensor([[1.0, 2, 3, 1e3]])
    torch.testing.assert_close(
        sg.Executor(program, device="cpu").run({"x": x})["loss"], fn(model, x)
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_library_that_computes_something_else_when_compiled():
    check(in_a_library("lambda m, x: m.a(x) if ask() else m.b(x)"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "ask", [lambda x: x.is_cuda, lambda x: x.device.type == "cuda", lambda x: x.get_device() >= 0]
)
def test_the_model_hears_its_own_device(ask):
    def fn(m, x):
        return m(x.to(x.device).cuda() + torch.ones(4, device=x.device)) * (2 if ask(x) else 1)

    model, batch = Toy(), rows(3)
    wanted = 2 * model(batch["x"] + 1)
    program = sg.export(model.cuda(), batch, fn=fn)
    torch.testing.assert_close(sg.Executor(program, device="cpu").run(batch)["loss"], wanted)


@pytest.mark.gpu
def test_a_kernel_for_the_gpu_gives_way_to_an_equal_portable_branch():
    def with_kernel(factor):
        return lambda m, x: m(x * factor if x.is_cuda and x.data_ptr() else x * 2)

    assert "on cuda" in str(sg.export(Toy().cuda(), rows(3), fn=with_kernel(2)))
    with pytest.raises(sg.StepgraphError, match="the GPU's branch at"):
        sg.export(Toy().cuda(), rows(3), fn=with_kernel(3))


@pytest.mark.gpu
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_check_needs_the_memory_of_an_eager_step(recomputes):
    def fn(m, x):
        for block in m:
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
        return x.square().mean()

    def peak(run):
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()

    blocks = (
        nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(12)
    )
    model, x = nn.Sequential(*blocks).cuda(), torch.randn(4096, 512, device="cuda")
    eager = peak(lambda: fn(model, x).backward())
    model.zero_grad()
    assert peak(lambda: sg.export(model, {"x": x}, fn=fn)) < eager + 2 * 4096 * 2048 * 4


@pytest.mark.gpu
def test_convolutions_with_batch_norms_need_no_closer_look(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(SameChoices, "__enter__", lambda _: pytest.fail("the bits differ"))
    blocks = (nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(4))
    model, x = nn.Sequential(*blocks).cuda(), torch.randn(8, 32, 24, 24)
    assert "checked outputs, gradients" in str(sg.export(model, {"input": x}))
    assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.deterministic


@pytest.mark.parametrize("is_causal", [True, False])
def test_half_attention_has_the_same_bits_with_and_without_its_mask(device, is_causal):
    shapes = [(2, heads, 600, 64) for heads in (4, 2, 2, 4)]
    *tensors, cotangent = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    mask = torch.ones(2, 1, 600, 600, dtype=torch.bool, device=device)
    ours = functools.partial(checked_attention, F.scaled_dot_product_attention, draws=True)

    def results(attention, dtype, **options):
        given = [x.to(dtype).requires_grad_() for x in tensors]
        y = attention(*given, scale=0.1, enable_gqa=True, **options)
        return y, *torch.autograd.grad(y, given, cotangent.to(dtype))

    exact = results(F.scaled_dot_product_attention, torch.float32, is_causal=is_causal)
    without = results(ours, torch.bfloat16, is_causal=is_causal)
    masked = results(ours, torch.bfloat16, attn_mask=mask.tril() if is_causal else mask)
    for a, b, wanted in zip(without, masked, exact, strict=True):
        assert torch.equal(a, b) and (a - wanted).norm() < 0.02 * wanted.norm()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
def test_a_model_whose_own_step_does_not_fit_is_checked_all_the_same():
    model = nn.Sequential(nn.Linear(8, 4096), *(nn.Tanh() for _ in range(40))).cuda()
    x = torch.randn(1, 4096, 8)  # each layer saves 64 MiB
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        program = sg.export(model, {"x": x}, fn=lambda m, x: m(x).sum())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "checked outputs, gradients" in str(program)


@pytest.mark.quick(1)
@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(8)}, {"mask_check": False}], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_frozen_transformer_encoder_zeroes_its_padding(options):
    def fn(m, x, pad):
        return m[1](m[0](x, src_key_padding_mask=pad).mean(1)).square().mean()

    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, **options).eval().requires_grad_(False)
    model, on_right = (
        nn.Sequential(encoder, nn.Linear(8, 4)),
        torch.arange(5) >= torch.tensor([[5], [2]]),
    )
    pads = [on_right & False, on_right, on_right.roll(-1, 1)]
    batches = [{"x": torch.randn(2, 5, 8), "pad": pad} for pad in pads]
    assert_runs_like_eager(sg.export(model, batches[0], fn=fn), model, batches, fn)


def test_a_seed_for_the_default_generator():
    def fn(m, x):
        torch.default_generator.manual_seed(0)  # here
        return F.dropout(m.a(x))

    refused(fn, "sets the state of torch's random")
