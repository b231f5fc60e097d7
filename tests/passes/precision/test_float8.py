import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._runtime.devices import check_float8
from tests.support import transformers_zoo as zoo
from tests.support.fewer_bits import llama, note, own_loss, tokens, training, with_lora
from tests.support.lowering import calls, notes

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(scope="module")
def decoder():
    return sg.export(llama(), tokens(), fn=own_loss, check=False)


@pytest.fixture(scope="module")
def program(decoder):
    return training(decoder, precision="fp8")


@pytest.fixture(scope="module")
def one_layer():
    torch.manual_seed(0)
    layer, feed = nn.Linear(128, 256), {"x": torch.randn(9, 128), "dy": torch.randn(9, 256)}
    layer.gain = nn.Parameter(torch.ones(9, 128))  # its gradient shows the input's
    layer.one = nn.Parameter(torch.ones(256))  # without it, dy is the target of a head

    def loss(m, x, dy):
        return (m(x * m.gain) * (dy * m.one)).sum()

    forward = sg.export(layer, feed, fn=loss, check=False)
    return layer, feed, forward.apply(P.Float8(), P.Backward())


def in_float8(x, dtype):
    """Under the largest power of two that keeps it in range."""
    scale = 2 ** torch.log2(torch.finfo(dtype).max / x.detach().double().abs().max()).floor()
    return (x.detach().double() * scale).to(dtype).double() / scale


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e15])
def test_each_of_the_three_matmuls_has_rounded_operands(one_layer, size, device):
    layer, feed, program = one_layer
    x, dy = feed["x"] * size, feed["dy"] / size
    exe = sg.Executor(program, device=device, backend="reference")
    found = exe.run({"x": x, "dy": dy}, ["loss", "gain@GRAD", "weight@GRAD", "bias@GRAD"])
    x8, weight8, dy8 = in_float8(x, E4M3), in_float8(layer.weight, E4M3), in_float8(dy, E5M2)
    expected = {
        "loss": ((x8 @ weight8.t() + layer.bias.detach()) * dy).sum(),
        "gain@GRAD": dy8 @ weight8 * x,
        "weight@GRAD": dy8.t() @ x8,
        "bias@GRAD": dy.double().sum(0),
    }
    for name, exact in expected.items():
        error = (found[name].cpu() - exact).norm() / exact.norm()
        assert error < (2e-5 if device == "cpu" else 2e-3), name


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["x", "dy"])
def test_what_is_not_finite_does_not_saturate(one_layer, bad, where, device):
    _, feed, program = one_layer
    feed = feed | {
        where: feed[where].index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(bad))
    }
    found = sg.Executor(program, device=device, backend="reference").run(feed, ["weight@GRAD"])
    assert not found["weight@GRAD"].isfinite().any()


@pytest.mark.slow
def test_a_decoder_keeps_its_fusions_and_its_head(program):
    assert note(program, "Float8") == "7 layers take float8 operands; 1 left as a head"
    counts = program.op_counts()
    assert (counts["float8_linear"], counts["linear"], counts["add_norm"]) == (4, 0, 3)
    for fused in "packed_attention", "rotary", "gated_activation", "linear_cross_entropy":
        assert counts[fused] == 1


def test_the_backward_keeps_inputs_in_float8_and_no_weights(program):
    with imagining_a_gpu():
        lowered = sg.lower(program, device="cpu")
    assert notes(lowered)["CastInProducers"].startswith("4 values") and not calls(lowered, "gate")
    assert len(calls(lowered, "float8_matmul")) == 12 and len(calls(lowered, "float8_cast")) == 8
    saved = str(lowered).partition("saved")[2].partition("segment")[0]
    assert saved.count("float8_e4m3fn[") == saved.count(",32]") == 4  # 18 tokens, filled up


def test_the_gradients_are_near_those_of_bf16(decoder, program):
    names = [f"{name}@GRAD" for name in program.parameters]
    ours, theirs = (
        sg.Executor(each, device="cpu", backend="reference").run(tokens(), names)
        for each in (program, decoder.apply(P.Amp("bf16"), P.Backward()))
    )
    for name in names:
        assert 0.01 < (ours[name] - theirs[name]).norm() / theirs[name].norm() < 0.2, name


def test_skip_and_narrow_layers(decoder):
    skipping = decoder.apply(P.Float8(skip=["*.down_proj"]), P.FuseLinears())
    assert note(skipping, "Float8").startswith("6 layers take float8 operands; 1 left as named by")
    assert skipping.op_counts()["gated_activation"] == 1
    narrow = decoder.apply(P.Float8(min_width=256))
    assert "7 left as narrower than 256" in note(narrow, "Float8")


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        F.binary_cross_entropy_with_logits,
        F.cross_entropy,
        F.poisson_nll_loss,
        lambda a, b: ((a - b) ** 2 * b).sum() / b.sum(),
    ],
)
def test_a_head_that_is_held_to_float_targets_is_left(loss):
    model, feed = nn.Linear(128, 128), {"x": torch.randn(2, 128), "y": torch.rand(2, 128)}
    forward = sg.export(model, feed, fn=lambda m, x, y: loss(m(x), y), check=False)
    assert note(forward.apply(P.Float8()), "Float8").endswith("1 left as a head")


def test_a_last_layer_that_joins_other_activations_is_no_head():
    model = nn.ModuleList(nn.Linear(128, 128) for _ in range(2))
    feed = {"x": torch.randn(2, 128), "y": torch.rand(2, 128)}

    def loss(m, x, y):
        hidden = x + m[0](x)
        return (hidden + m[1](hidden.relu()) - y).square().mean()

    forward = sg.export(model, feed, fn=loss, check=False)
    assert note(forward.apply(P.Float8()), "Float8") == "2 layers take float8 operands"


@pytest.mark.slow
def test_routers_and_experts_are_left():
    experts = [nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2)]
    model = nn.ModuleList([nn.Linear(16, 16), sg.nn.MoE(16, experts), nn.Linear(16, 16)])

    def loss(m, x):
        return m[2](m[1](m[0](x) + x)[0]).log_softmax(-1).mean()

    forward = sg.export(model, {"x": torch.randn(32, 16)}, fn=loss, check=False)
    assert note(forward.apply(P.Float8(min_width=16)), "Float8") == (
        "1 layers take float8 operands; 1 left as a router; 4 left as an expert; 1 left as a head"
    )


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (lambda: [P.FuseLinears(), P.Float8()], "move Float8 before FuseLinears"),
        (lambda: [P.Float8(), P.TensorParallel(2)], "move TensorParallel before Float8"),
        (lambda: [P.Float8(), P.Float8()], "which Float8 already does"),
        (lambda: [P.Float8(), P.QuantizeFrozen()], "Float8 and QuantizeFrozen cannot be combined"),
        (lambda: [P.Float8(skip=["nothing"])], "'nothing' in skip matches no module"),
        (lambda: [P.Float8(min_width=0)], "min_width=0"),
    ],
)
def test_refusals(decoder, passes, message):
    with pytest.raises(sg.StepgraphError, match=message):
        decoder.apply(*passes())


def test_a_gpu_without_float8_is_refused(decoder, program, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    check_float8(decoder._body, torch.device("cuda"))
    with pytest.raises(sg.StepgraphError, match=r"Float8.* 8\.0 has no(?s:.*)precision='bf16'"):
        check_float8(program._body, torch.device("cuda"))


def test_onnx_is_refused(one_layer, tmp_path):
    with pytest.raises(sg.StepgraphError, match="without Float8"):
        sg.to_onnx(one_layer[2], tmp_path / "step.onnx")


def test_a_train_step_takes_it():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 16))
    batch = {"x": torch.randn(16, 128), "y": torch.arange(16)}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    step = sg.TrainStep(
        model, optimizer, lambda m, x, y: F.cross_entropy(m(x), y), precision="fp8", check=False
    )
    losses = [step(batch)["loss"] for _ in range(5)]
    assert step.program.op_counts()["float8_linear"] == 1 and losses[-1] < losses[0] / 2


def padded_tokens():
    batch = tokens(4, 64)
    present = torch.arange(64) < torch.tensor([[64], [9], [20], [3]])
    labels = batch["labels"].where(present, -100)
    return batch | {"labels": labels, "attention_mask": present.long()}


CASES = {
    "plain": lambda: (llama(), tokens(), {}),
    "biases": lambda: (llama(attention_bias=True, mlp_bias=True), tokens(), {}),
    "lora": lambda: (with_lora(llama().bfloat16()), tokens(), {}),
    "lora-dropout": lambda: (with_lora(llama().bfloat16(), lora_dropout=0.1), tokens(), {}),
    "padded": lambda: (llama(), padded_tokens(), {}),
    "recomputed": lambda: (llama(), tokens(), {"recompute": ["model.layers.0"], "merge_steps": 2}),
    "gpt2": lambda: (zoo.make_model("gpt2"), zoo.make_batch("gpt2"), {}),
    "bert": lambda: (zoo.make_model("bert"), zoo.make_batch("bert"), {}),
}


@pytest.mark.parametrize(
    ("case", "device"),
    [
        *(pytest.param(case, "cpu", marks=pytest.mark.slow) for case in CASES),
        *(pytest.param(case, "cuda", marks=pytest.mark.gpu) for case in ("recomputed", "gpt2")),
    ],
)
def test_it_agrees_with_its_baseline(case, device):
    model, batch, options = CASES[case]()
    forward = sg.export(model, batch, fn=own_loss, check=False)
    program = training(forward, P.Float8(min_width=32), **options)
    assert program.op_counts()["float8_linear"] >= 4
    assert ("pack_tokens" in program.op_counts()) >= (case == "padded")
    sg.testing.assert_matches_baseline(program, [batch], device=device, backend="lowered")


@pytest.mark.gpu
def test_compiled_at_varying_lengths():
    dynamic = {"input_ids": ["batch", "length"], "labels": ["batch", "length"]}
    forward = sg.export(llama(2), tokens(), fn=own_loss, dynamic=dynamic)
    program = training(forward, precision="fp8")
    ours, theirs = sg.Executor(program), sg.Executor(program, device="cpu")
    for shape in [(2, 9), (3, 50), (4, 33)] * 3:
        found, expected = (exe.run(tokens(*shape))["loss"].item() for exe in (ours, theirs))
        assert found == pytest.approx(expected, rel=1e-2)


@pytest.mark.slow
def test_tensor_parallelism_converts_the_same_layers(decoder):
    program = training(decoder, P.TensorParallel(2), precision="fp8")
    assert note(program, "Float8") == note(program.baseline(), "Float8")
    assert sg.compare(program, device="cpu", ranks=2).ok
