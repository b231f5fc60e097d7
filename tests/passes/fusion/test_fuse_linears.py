import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import without_hopper
from tests.support.fusions import Net, assert_equals_eager


def fused(function, device="cpu", **layers):
    model = Net(function, **layers)
    return assert_equals_eager(model, {"x": torch.randn(3, 5, 8)}, P.FuseLinears(), device=device)


def test_layers_with_one_input_become_one_matmul(device):
    layers = {"q": nn.Linear(8, 16), "k": nn.Linear(8, 8, bias=False), "v": nn.Linear(8, 8)}
    program = fused(lambda m, x: torch.cat([m.q(x), m.k(x).sin(), m.v(x)], -1), device, **layers)
    assert (program.op_counts()["linear"], program.op_counts()["split_linear"]) == (0, 1)


def test_a_merge_whose_input_is_another_merge():
    def function(m, x):
        h = m.a(x)
        return m.c(h) * m.d(h) + m.b(x)

    layers = {name: nn.Linear(8, 8) for name in "abcd"}
    assert fused(function, **layers).op_counts()["split_linear"] == 2


def test_a_frozen_layer_is_not_merged_with_a_trained_one():
    layers = {"base": nn.Linear(8, 8).requires_grad_(False), "adapter": nn.Linear(8, 8)}
    assert "nothing to do" in fused(lambda m, x: m.base(x) + m.adapter(x), **layers).history[-1]


def normed(x):
    """Its second result, the mean, is a float, and yet has no gradient."""
    return torch.native_layer_norm(x, [8], None, None, 1e-5)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: {"loss": F.mse_loss(m.student(x), m.teacher(x).detach())},
        lambda m, x: {"loss": F.cross_entropy(m.student(x), m.teacher(x).argmax(1))},
        lambda m, x: {"loss": (m.student(x) * torch.ones_like(m.teacher(x))).sum()},
        lambda m, x: {"loss": (m.student(x) * normed(m.teacher(x))[1]).sum()},
        lambda m, x: {"loss": m.student(x).sum(), "metric": m.teacher(x).sum()},
        lambda m, x: {"logits": m.student(x), "other": m.teacher(x)},
    ],
    ids=["detached", "labels", "only its shape", "a statistic", "a metric", "before the loss"],
)
def test_a_layer_that_the_loss_does_not_train_is_not_merged_and_so_does_not_decay(step):
    model = nn.ModuleDict({"student": nn.Linear(8, 8), "teacher": nn.Linear(8, 8)})
    feed = {"x": torch.randn(3, 8), "label": torch.arange(3)}
    forward = sg.export(model, {"x": feed["x"]}, fn=step).apply(P.FuseLinears())
    if "loss" not in forward.outputs:
        forward = forward.apply(P.Loss("cross_entropy", "logits", target="label"))
    exe = sg.Executor(forward.apply(P.Backward(), P.AdamW(0.1, weight_decay=0.5)), device="cpu")
    exe.run({name: feed[name] for name in forward.feeds})
    assert torch.equal(exe.scope["teacher.weight"], model.teacher.weight)
    assert not torch.equal(exe.scope["student.weight"], model.student.weight)


def test_an_op_that_has_no_derivative_is_no_obstacle_to_inference():
    def function(m, x):
        return F.batch_norm(m.a(x), m.b(x)[0], torch.ones(8)).sum() + (m.c(x) * m.d(x)).sum()

    model, x = nn.ModuleDict({name: nn.Linear(8, 8) for name in "abcd"}), torch.randn(3, 8)
    program = sg.export(model, {"x": x}, fn=function).apply(P.FuseLinears())
    assert program.op_counts()["split_linear"] == 2
    (found,) = sg.Executor(program, device="cpu").run({"x": x}).values()
    with torch.no_grad():
        torch.testing.assert_close(found, function(model, x))


def test_a_layer_that_the_model_splits_itself_with_a_part_unused(device):
    def function(m, x):
        q, _, v = torch.addmm(m.bias, x.view(-1, 8), m.weight).view(-1, 5, 24).split(8, 2)
        return q * v

    state = {"weight": nn.Parameter(torch.randn(8, 24)), "bias": nn.Parameter(torch.randn(24))}
    assert fused(function, device, **state).op_counts()["split_linear"] == 1


@pytest.mark.parametrize("activation", [F.relu, F.silu, F.gelu, nn.GELU("tanh")])
def test_the_bias_moves_into_the_activation(activation, device):
    program = fused(lambda m, x: activation(m.fc(x)), device, fc=nn.Linear(8, 16))
    assert program.op_counts()["bias_activation"] == 1


def test_a_result_that_is_also_read_before_the_activation_keeps_its_bias():
    program = fused(lambda m, x: (h := m.fc(x)) + F.gelu(h), fc=nn.Linear(8, 8))
    assert "nothing to do" in program.history[-1]


def chain(*widths, activation=nn.GELU, bias=True):
    layers = [(nn.Linear(a, b, bias), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[module for pair in layers for module in pair][:-1])


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.GELU, lambda: nn.GELU("tanh")])
@pytest.mark.parametrize("bias", [True, False])
def test_two_layers_around_an_activation_become_one_op(activation, bias):
    layers = chain(8, 16, 4, activation=activation, bias=bias)
    counts = fused(lambda m, x: m.layers(x), layers=layers).op_counts()
    assert (counts["mlp"], counts["linear"]) == (1, 0)


def test_an_mlp_with_transposed_weights_and_reshapes():
    def function(m, x):
        hidden = F.silu(torch.addmm(m.bias, x.view(-1, 8), m.up).view(-1, 5, 24))
        return hidden @ m.down

    shapes = {"up": (8, 24), "bias": (24,), "down": (24, 8)}
    state = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    assert fused(function, **state).op_counts()["mlp"] == 1


def test_every_activation_of_a_chain_is_fused():
    counts = fused(lambda m, x: m.layers(x), layers=chain(8, 16, 8, 24, 8)).op_counts()
    assert (counts["mlp"], counts["bias_activation"], counts["gelu"]) == (2, 1, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.b(h := F.gelu(m.a(x))) + h,
        lambda m, x: (h := F.gelu(m.a(x[0].repeat(2, 1)[:8]))) @ h,
        lambda m, x: torch.addmm(F.gelu(m.a(x[0, 0])), x[0], m.b.weight),
    ],
    ids=["read-twice", "as-weight", "as-bias"],
)
def test_an_activation_that_is_more_than_the_next_input_is_no_mlp(function):
    assert not fused(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8)).op_counts()["mlp"]


def gated_layers(hidden=16):
    sizes = {"a": (8, hidden), "b": (8, hidden), "both": (8, 2 * hidden), "down": (hidden, 8)}
    return {name: nn.Linear(*size, bias=name != "b") for name, size in sizes.items()}


def swiglu(m, x):
    return m.down(F.silu(m.a(x)) * m.b(x))


def geglu(m, x):
    other, gate = m.both(x).chunk(2, -1)
    return m.down(other * F.gelu(gate))


@pytest.mark.parametrize("function", [swiglu, geglu, lambda m, x: m.down(m.a(x) * m.b(x).relu())])
def test_a_gate_between_two_layers_becomes_one_op_with_them(function, device):
    counts = fused(function, device, **gated_layers()).op_counts()
    assert (counts["gated_mlp"], counts["linear"], counts["split_linear"]) == (1, 0, 0)


def quick_gelu(x, steepness=1.702):
    return x * torch.sigmoid(steepness * x)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("op", "hidden"),
    [
        ("mlp", lambda m, x: F.dropout(quick_gelu(m.a(x)), 0.3)),
        ("gated_mlp", lambda m, x: F.dropout(F.relu(m.a(x)).square() * m.b(x))),
        ("mlp", lambda m, x: F.relu(m.a(x)) ** 2),
        ("mlp", lambda m, x: (h := m.a(x).relu()) * h),
        ("gated_mlp", lambda m, x: quick_gelu((h := m.both(x).chunk(2, -1))[1]) * h[0]),
    ],
)
def test_an_activation_of_several_ops_and_a_dropout_join_the_mlp(op, hidden):
    model = Net(lambda m, x: m.down(hidden(m, x)), **gated_layers())
    counts = assert_equals_eager(model, {"x": torch.randn(3, 5, 8)}, P.FuseLinears()).op_counts()
    assert (counts[op], counts["linear"], counts["dropout"]) == (1, 0, 0)


@pytest.mark.slow
def test_such_mlps_agree_with_their_baseline_in_bf16(device):
    def function(m, x):
        return m.layers(x) + m.down(F.dropout(F.relu(m.a(x)).square() * m.b(x)))

    layers = chain(8, 2048, 8, activation=lambda: nn.Sequential(nn.GELU(), nn.Dropout(0.1)))
    model = Net(function, layers=layers, **gated_layers(1024))
    forward = sg.export(model, {"x": torch.randn(3, 701 if device == "cuda" else 5, 8)})
    program = forward.apply(*P.training(P.Sgd(0.1), precision="bf16"))
    assert program.op_counts()["mlp"] == program.op_counts()["gated_mlp"] == 1
    sg.testing.assert_matches_baseline(program, device=device)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.down(quick_gelu(m.a(x), 1.7)),
        lambda m, x: m.down((h := m.a(x).relu()).square()) + h[..., :8],
        lambda m, x: m.down(h := F.dropout(m.a(x).relu())) + h[..., :8],
        lambda m, x: m.down(F.dropout1d(m.a(x).relu())),
        lambda m, x: m.down(F.layer_norm(m.a(x).relu().square(), [16])),
    ],
    ids=["steepness", "inner value", "dropped value", "whole rows", "norm"],
)
def test_what_only_resembles_those_stays(function):
    counts = fused(function, **gated_layers()).op_counts()
    assert not counts["mlp"] and not counts["named_activation"]


def test_a_router_that_reads_the_same_input_leaves_the_gate_its_op():
    counts = fused(lambda m, x: swiglu(m, x) + m.both(x)[..., :8], **gated_layers()).op_counts()
    assert (counts["gated_mlp"], counts["linear"]) == (1, 1)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.down(F.silu(h := m.a(x)) * m.b(x)) + h[..., :8],
        lambda m, x: m.down(F.silu(m.a(x)) * (h := m.b(x))) + h[..., :8],
        lambda m, x: m.down((h := F.silu(m.a(x))) * m.b(x)) + h[..., :8],
        lambda m, x: m.down(h := F.silu(m.a(x)) * m.b(x)) + h[..., :8],
        lambda m, x: m.down(F.silu(h := m.a(x)) * h) + m.b(x)[..., :8],
        lambda m, x: m.down(F.silu(m.a(x)) * m.b(x.sin())),
        lambda m, x: m.down(F.silu(m.a(x)) + m.b(x)),
    ],
    ids=["gate", "other", "activation", "product", "itself", "two-inputs", "sum"],
)
def test_what_is_read_twice_or_is_no_gate_stays(function):
    assert not fused(function, **gated_layers()).op_counts()["gated_mlp"]


@pytest.mark.parametrize(("wide", "fuses"), [(torch.float32, 1), (torch.float64, 0)])
def test_an_mlp_may_widen_what_lies_between_its_layers_to_fp32(wide, fuses):
    def function(m, x):
        return m.down((F.silu(m.a(x).to(wide)) * m.b(x).to(wide)).to(x.dtype))

    model = Net(function, **gated_layers()).bfloat16()
    forward = sg.export(model, {"x": torch.randn(3, 5, 8).bfloat16()}).apply(P.FuseLinears())
    assert forward.op_counts()["gated_mlp"] == fuses
    sg.testing.assert_matches_baseline(forward.apply(P.Backward()))


@pytest.mark.parametrize("module", ["layers.0", "layers.1", "layers.2"])
def test_later_passes_still_find_each_module_of_an_mlp(module, tmp_path):
    fused(lambda m, x: m.layers(x), layers=chain(8, 16, 8)).save(tmp_path / "mlp.sgp")
    program = sg.load(tmp_path / "mlp.sgp")
    assert program.apply(P.Backward(), P.Recompute(module)).op_counts()["mlp"] == 2
    assert program.apply(P.Amp("bf16")).op_counts()["cast"]
    assert not program.apply(P.Amp("bf16", skip=module)).op_counts()["cast"]


@pytest.mark.parametrize("backend", ["reference", "onnxruntime"])
def test_version_1_still_computes_what_its_model_does(backend):
    """The file is this model after FuseLinears and Backward."""
    if backend == "onnxruntime":
        pytest.importorskip("onnxruntime")
    program = sg.load(Path(__file__).parents[2] / "data" / "version1-mlp.sgp")
    assert program.op_counts()["mlp"] == 1
    model = Net(lambda m, x: m.layers(x), layers=chain(8, 16, 8))
    exe, x = sg.Executor(program, device="cpu", backend=backend), torch.randn(3, 5, 8)
    model.load_state_dict(exe.state_dict())
    expected = model(x=x)
    expected["loss"].backward()
    expected |= {f"{name}@GRAD": p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(exe.run({"x": x}, list(expected)), expected)


@pytest.mark.gpu
def test_a_compiled_step_with_our_matmuls_at_several_sizes(monkeypatch):
    monkeypatch.setattr("stepgraph._ops.mlp.hopper.FEWEST_ACTIVATIONS", 20 * 264)
    monkeypatch.setattr("stepgraph._ops.cross_entropy.hopper.FEWEST_CLASSES", 0)
    monkeypatch.setattr("stepgraph._ops.cross_entropy.hopper.FEWEST_LOGITS", 20 * 5003)

    def loss(m, x, label):
        return F.cross_entropy(m["head"](m["layers"](x).tanh()), label)

    def batch(rows):
        label = torch.randint(5003, (rows,)).where(torch.arange(rows) % 3 == 0, -100)
        return {"x": torch.randn(rows, 64), "label": label}

    model = nn.ModuleDict({"layers": chain(64, 264, 72), "head": nn.Linear(72, 5003)})
    forward = sg.export(model, batch(70), fn=loss, dynamic={"x": ["n", None], "label": ["n"]})
    program = forward.apply(*P.training(P.Sgd(0.1), precision="bf16", recompute="layers"))
    report = sg.compare(program, [batch(rows) for rows in (70, 300, 129, 300)])
    assert report, report
    exe = sg.Executor(program)
    for rows in (70, 300, 10, 129):  # 10 is below both limits
        assert exe.run(batch(rows))["loss"].isfinite()
    assert [len(codes) for codes in exe._backend.lowered.values()] == [2]
    if not without_hopper():
        assert "mlp: Hopper kernel" in str(report)
        assert "linear_cross_entropy: Hopper kernel" in str(report)
