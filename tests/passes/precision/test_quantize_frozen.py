import copy
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.state.quantization import Quantization
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from tests.support import experts
from tests.support import transformers_zoo as zoo
from tests.support.fewer_bits import llama, note, own_loss, tokens, training, with_lora
from tests.support.lowering import calls

X = {"x": torch.linspace(-2, 2, 5 * 256).cos().view(5, 256)}


def net(seed=0):
    """Its first layer is trained, so the backward passes the frozen ones."""
    torch.manual_seed(seed)
    layers = [nn.Linear(256, 8), nn.Linear(8, 256), nn.Linear(256, 500), nn.Linear(500, 256)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())))
    model[4:].requires_grad_(False)
    return model


def loss(model, x):
    return model(x).square().mean()


def rounded(state, bits=4):
    def nearest(weight):
        layout = Quantization(bits, weight.shape[1], "f32")
        return layout.dequantize(layout.quantize(weight))

    return {n: nearest(x) if n in ("4.weight", "6.weight") else x for n, x in state.items()}


@pytest.fixture(scope="module")
def forward():
    return sg.export(net(), X, fn=loss, check=False)


@pytest.fixture(scope="module")
def program(forward):
    return forward.apply(P.QuantizeFrozen(), P.Backward(), P.Sgd(0.5), P.FuseOptimizer())


def executor(program, **options):
    return sg.Executor(program, **{"device": "cpu", "backend": "reference", **options})


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("bits", "backend"), [(4, "reference"), (8, "lowered")])
def test_it_trains_as_eager_does_on_the_rounded_weights(forward, bits, backend, device):
    passes = P.QuantizeFrozen(bits=bits), P.Backward(), P.Sgd(0.5)
    exe, model = executor(forward.apply(*passes), backend=backend, device=device), net()
    model.load_state_dict(rounded(model.state_dict(), bits))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (expected := loss(model, **X)).backward()
        optimizer.step()
        assert exe.run(X)["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(exe.state_dict(), model.state_dict(), check_device=False)
    assert exe.state_dict()["4.weight"].is_cpu


def test_only_the_codes_take_memory_and_one_weight_at_a_time_is_written_out(program, monkeypatch):
    exe, written, original = executor(program), [], Quantization.dequantize
    assert sum(x.nbytes for x in exe._storage.tensors.values()) < 200_000  # of a million

    def watched(*args):
        assert not any(earlier() for earlier in written)
        written.append(weakref.ref((matrix := original(*args)).untyped_storage()))
        return matrix

    monkeypatch.setattr(Quantization, "dequantize", watched)
    exe.run(X)
    assert len(written) == 4
    monkeypatch.undo()
    assert sg.lower(program, device="cpu").saved_bytes < 30_000


def test_the_scope_reads_and_assigns_floats(program):
    exe, other = executor(program), net(1).state_dict()
    exe.scope["4.weight"] = other["4.weight"]
    assert_same(exe.scope["4.weight"], rounded(other)["4.weight"])
    assert_same(executor(program, scope=exe.scope).state_dict(), exe.state_dict())
    assert program.parameters["4.weight"].shape == (500, 256) and "4.weight@nf4" not in exe.scope


def test_the_file_is_small_and_loses_nothing(forward, program, tmp_path):
    forward.save(wide := tmp_path / "wide.sgp"), program.save(small := tmp_path / "small.sgp")
    assert small.stat().st_size < wide.stat().st_size / 5
    sg.load(small).save(again := tmp_path / "again.sgp")
    assert again.read_bytes() == small.read_bytes()
    loaded, other = sg.load(small), net(1).state_dict()
    assert_same(executor(loaded).run(X), executor(program).run(X))
    assert_same(executor(loaded.with_state(other)).state_dict(), rounded(other))
    kept = loaded.with_state(lambda name, shape, dtype: None)
    assert_same(executor(kept).state_dict(), rounded(net().state_dict()))


def test_a_model_without_values_is_quantized_as_its_file_is_read(tmp_path):
    with torch.device("meta"):
        model = net()
    empty = sg.export(model, X, fn=loss).apply(P.QuantizeFrozen())
    empty.save(tmp_path / "empty.sgp")
    safetensors.torch.save_file(net().state_dict(), weights := tmp_path / "model.safetensors")
    program = sg.load(tmp_path / "empty.sgp").with_state(weights)
    assert_same(executor(program).state_dict(), rounded(net().state_dict()))


def test_checkpoints_are_small_and_go_between_widths(forward, program, tmp_path):
    exe, other = executor(program), net(1).state_dict()
    exe.run(X)
    exe.save(tmp_path / "all"), exe.save(tmp_path / "trained", frozen=False)
    assert sum(file.stat().st_size for file in (tmp_path / "all").iterdir()) < 200_000
    for folder, start in ("all", program.with_state(other)), ("trained", program), ("all", forward):
        (resumed := executor(start)).load(tmp_path / folder)
        assert_same(resumed.state_dict(), exe.state_dict())
    assert_same(read_checkpoint(tmp_path / "all")["4.weight"], exe.scope["4.weight"])
    with pytest.raises(sg.StepgraphError, match=r"other values of .*'4\.weight'"):
        executor(program.with_state(other)).load(tmp_path / "trained")
    executor(forward.with_state(other)).save(tmp_path / "wide")
    (narrow := executor(forward.apply(P.QuantizeFrozen(bits=8)))).load(tmp_path / "wide")
    assert_same(narrow.state_dict(), rounded(other, 8))


@pytest.mark.slow
def test_lora_keeps_its_fusions_and_merged_codes_are_not_copied():
    forward = sg.export(with_lora(llama().bfloat16()), tokens(), fn=own_loss, check=False)
    program = training(forward, P.QuantizeFrozen())
    assert note(program, "QuantizeFrozen") == (
        "7 weights take 65,536 bytes instead of 245,760; 1 left as a head"
    )
    counts = program.op_counts()
    assert (counts["dequantize_rows"], counts["adapted_linear"], counts["linear"]) == (4, 2, 0)
    assert counts["gated_mlp"] == counts["packed_attention"] == counts["rotary"] == 1
    with imagining_a_gpu():
        lowered = sg.lower(program, device="cpu")
    codes = [given["rows"] for given in calls(lowered, "dequantize_rows")]
    assert len(codes) == 7 and torch.ops.aten.cat.default not in {node.target for node in codes}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_goes_before_or_after_amp(forward, level):
    passes = [P.Amp("bf16", level=level), P.QuantizeFrozen()]
    first, second = (executor(forward.apply(*p, P.FuseLinears())) for p in (passes, passes[::-1]))
    assert_same(first.run(X), second.run(X))
    assert not {"4.weight", "4.weight@bf16"} & {*first._storage.tensors, *second._storage.tensors}


def test_a_weight_that_is_looked_up_or_skipped_is_left(forward):
    tied = sg.export(net(), X, fn=lambda m, x: loss(m, x) + m[4].weight[0].sum(), check=False)
    assert note(tied.apply(P.QuantizeFrozen()), "Q").endswith("1 left as a table too")
    skipping = executor(forward.apply(P.QuantizeFrozen(skip=["6"])))
    assert_same(skipping.scope["6.weight"], net()[6].weight.data)


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (lambda: [P.QuantizeFrozen(bits=3)], "bits=3"),
        (lambda: [P.QuantizeFrozen(skip=["4", "6"])], "no frozen linear layer.*named by skip"),
        (lambda: [P.QuantizeFrozen(), P.Float8()], "Float8 and QuantizeFrozen cannot be combined"),
        (lambda: [P.FuseAdapters(), P.QuantizeFrozen()], "move QuantizeFrozen before FuseAdapters"),
        (lambda: [P.TensorParallel(2), P.QuantizeFrozen()], "combined with TensorParallel"),
        (lambda: [P.QuantizeFrozen(), P.TensorParallel(2)], "combined with TensorParallel"),
    ],
)
def test_refusals(forward, passes, message):
    with pytest.raises(sg.StepgraphError, match=message):
        forward.apply(*passes())


def lora(model=None, **options):
    return with_lora(model or llama().bfloat16(), **options)


CASES = {
    "bf16": lambda: (lora(), tokens(), {}),
    "fp32-dropout": lambda: (lora(llama(), lora_dropout=0.1), tokens(), {}),
    "some-adapters": lambda: (lora(target_modules=["q_proj", "v_proj"]), tokens(), {}),
    "recomputed": lambda: (lora(), tokens(), {"recompute": ["*.layers.0"], "merge_steps": 2}),
    "gpt2": lambda: (lora(zoo.make_model("gpt2"), fan_in_fan_out=True), zoo.make_batch("gpt2"), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_its_baseline(case):
    model, batch, options = CASES[case]()
    forward = sg.export(model, batch, fn=own_loss, check=False)
    program = training(forward, P.QuantizeFrozen(), **options)
    sg.testing.assert_matches_baseline(program, [batch], device="cpu", backend="lowered")


def cross_attention():
    layer = nn.TransformerDecoderLayer(64, 2, 96, dropout=0, batch_first=True).requires_grad_(False)
    layer.norm1.requires_grad_()
    feed = {"x": torch.randn(2, 5, 64), "y": torch.randn(2, 7, 64)}
    return layer, feed, lambda model, x, y: (model(x, y) * x).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "count"),
    [(cross_attention, 6), (lambda: (lora(llama(), use_dora=True), tokens(), own_loss), 7)],
    ids=["in-parts", "dora"],
)
def test_weights_that_more_than_one_op_reads(build, count):
    model, feed, fn = build()
    forward = sg.export(model, feed, fn=fn, check=False)
    program = training(forward, P.QuantizeFrozen(), precision="fp32")
    assert note(program, "Q").startswith(f"{count} weights")
    exe = executor(program, backend="lowered")
    model.load_state_dict(exe.state_dict())
    fn(model, **feed).backward()
    expected = {f"{n}@GRAD": p.grad for n, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close(exe.run(feed, list(expected)), expected)


@pytest.mark.gpu
def test_compiled_against_eager_on_the_rounded_weights():
    model = lora(llama(2).bfloat16())
    exe = sg.Executor(training(sg.export(model, tokens(), fn=own_loss), P.QuantizeFrozen()))
    for _ in range(4):
        (eager := copy.deepcopy(model)).load_state_dict(exe.state_dict())
        expected = own_loss(eager, **tokens()).item()
        assert exe.run(tokens())["loss"].item() == pytest.approx(expected, rel=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_stacked_experts_with_adapters(name, tmp_path):
    model, batch = experts.adapted(name), experts.tokens_for()
    forward = sg.export(model, batch, fn=own_loss, check=False)
    forward.apply(P.QuantizeFrozen()).save(tmp_path / "program.sgp")
    program = experts.fused(sg.load(tmp_path / "program.sgp"))
    assert program.op_counts()["expert_mlp"] == 1 and program.op_counts()["dequantize_rows"] == 6
    (exe := executor(program)).save(tmp_path / "state")
    (wide := executor(forward)).load(tmp_path / "state")
    assert_same(wide.state_dict(), exe.state_dict())
    model.load_state_dict(exe.state_dict())
    experts.assert_follows_eager(program, model, [batch], own_loss, backend="lowered")


@pytest.mark.slow
def test_the_experts_of_a_loop():
    model, batch = experts.published("switch").eval().requires_grad_(False), experts.tokens_for()
    model.shared.requires_grad_(True)
    forward = sg.export(model, batch, fn=own_loss, check=False)
    program = experts.fused(forward.apply(P.QuantizeFrozen())).apply(P.FuseLinears())
    assert note(program, "Q").startswith("28 weights") and "2 left as a router" in note(
        program, "Q"
    )
    assert program.op_counts()["expert_mlp"] == 2
    model.load_state_dict(executor(program).state_dict())
    experts.assert_follows_eager(program, model, [batch], own_loss, backend="lowered")


def sharded(folder):
    passes = P.QuantizeFrozen(), *P.training(P.Sgd(0.5), precision="fp32", shard_parameters=True)
    exe = executor(sg.export(net(), X, fn=loss, check=False).apply(*passes))
    exe.run(X)
    exe.save(folder), exe.load(folder)
    return exe.state_dict(), sum(x.nbytes for x in exe._storage.tensors.values())


@pytest.mark.slow
def test_the_codes_are_sharded(program, on_ranks, tmp_path):
    (state, held), _ = on_ranks(2, sharded, tmp_path)
    (alone := executor(program)).run(X)
    torch.testing.assert_close(state, alone.state_dict())
    assert held < 100_000
    alone.load(tmp_path)
    assert_same(alone.state_dict(), state)
