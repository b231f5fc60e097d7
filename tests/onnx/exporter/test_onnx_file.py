"""What to_onnx writes besides the right numbers, and what it refuses."""

import contextlib

import onnx
import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._onnx import to_onnx
from tests.onnx.files import run, run_program, written
from tests.support.models import Mlp, mlp_batch
from tests.support.zoo import ZOO


@pytest.fixture(scope="module")
def forward():
    return sg.export(Mlp(width=400), mlp_batch())


def test_a_forward_file_keeps_names_and_is_the_same_each_time(forward, tmp_path):
    opened = written(forward, tmp_path / "a.onnx")
    sg.to_onnx(forward, tmp_path / "b.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert [(x.name, x.shape) for x in opened.get_inputs()] == [
        ("x", ["batch", 4]),
        ("label", ["batch"]),
    ]
    assert not opened.get_overridable_initializers()
    again, batch = sg.from_onnx(tmp_path / "a.onnx"), mlp_batch(1)
    assert (again.parameters, again.feeds) == (forward.parameters, forward.feeds)
    torch.testing.assert_close(run_program(again, batch), run_program(forward, batch))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("dtype", "code"), [("fp16", 10), ("bf16", 16)])
def test_weights_are_stored_as_they_are_read(forward, tmp_path, level, dtype, code):
    half, batch = forward.apply(P.Amp(dtype, level=level)), mlp_batch()
    sg.to_onnx(half, tmp_path / "half.onnx")
    onnx.checker.check_model(tmp_path / "half.onnx", full_check=True)
    stored = {t.name: t.data_type for t in onnx.load(tmp_path / "half.onnx").graph.initializer}
    assert stored == {name: 1 if "norm" in name else code for name in forward.parameters}
    again = run_program(sg.from_onnx(tmp_path / "half.onnx"), batch)
    torch.testing.assert_close(again, run_program(half, batch), rtol=1e-3, atol=0)


def test_the_learning_rate_is_an_input_and_gradients_can_be_fetched(forward, tmp_path):
    step, batch = forward.apply(P.Backward(), P.Sgd(0.0)), mlp_batch()
    opened = written(step, tmp_path / "step.onnx", fetch=["last.bias@GRAD"])
    before = run(opened, batch)["last.bias@next"]
    found = run(opened, batch | {"@lr": 0.5})
    torch.testing.assert_close(found["last.bias@next"], before - 0.5 * found["last.bias@GRAD"])
    with pytest.raises(sg.StepgraphError, match="did you mean 'loss'"):
        sg.to_onnx(step, tmp_path / "step.onnx", fetch=["los"])


def test_weights_beyond_protobuf_go_to_a_data_file(forward, tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx, "_MOST_INLINE", 1000)
    opened, batch = written(forward, tmp_path / "big.onnx"), mlp_batch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big.onnx", "big.onnx.data"]
    expected = run_program(forward, batch)
    torch.testing.assert_close(run(opened, batch), expected)
    torch.testing.assert_close(run_program(sg.from_onnx(tmp_path / "big.onnx"), batch), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, x: torch.lgamma(x), r"lgamma \(.*test_onnx_file.py:\d+\) cannot be written"),
        (lambda model, x: torch.fft.rfft(x).abs(), "fft_rfft .*cannot be written"),
        (lambda model, x: x.view(torch.int32), "view .*cannot be written"),
        (lambda model, x: {"x": x + 1}, "'x' names both an output and a feed"),
    ],
)
def test_what_cannot_be_expressed_is_named_and_no_file_is_harmed(tmp_path, function, message):
    program, path = (
        sg.export(nn.Identity(), {"x": torch.rand(2, 4)}, fn=function),
        tmp_path / "m.onnx",
    )
    path.write_text("older")
    with pytest.raises(sg.StepgraphError, match=message):
        sg.to_onnx(program, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


def test_fractions_of_sizes_are_not_truncated(tmp_path):
    def masked(model, x):
        return x * (torch.arange(x.shape[0]) < x.shape[0] * 0.5)

    program, x = sg.export(nn.Identity(), {"x": torch.ones(4)}, fn=masked), torch.ones(5)
    assert torch.equal(
        run(written(program, tmp_path / "m.onnx"), {"x": x})["output"], masked(None, x)
    )


RECURRENT = {
    "lstm": lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(4, 3, 2, bias=False),
    "gru-with-biases": lambda: nn.GRU(4, 3),
    "rnn": lambda: nn.RNN(4, 3, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_is_written_for_any_length(tmp_path, name):
    def states(model, x):
        y, last = model(x)
        return {"y": y, "last": torch.stack(last) if name == "lstm" else last}

    model, dynamic = RECURRENT[name](), {"x": ["a", "b"]}
    program = sg.export(model, {"x": torch.randn(2, 5, 4)}, fn=states, dynamic=dynamic)
    opened = written(program, tmp_path / "m.onnx")
    for x in (torch.randn(3, 7, 4), torch.randn(2, 2, 4)):
        torch.testing.assert_close(run(opened, {"x": x}), states(model, x))


def test_the_last_state_of_an_unrolled_lstm_gives_its_gradients(tmp_path):
    def step(model, x):
        return model(x)[1][0][-1].sum(1).square().sum()

    model, x = nn.LSTM(4, 3, batch_first=True), torch.randn(2, 5, 4)
    program = sg.export(model, {"x": x}, fn=step).apply(P.Backward())
    found = run(written(program, tmp_path / "m.onnx"), {"x": x})
    step(model, x).backward()
    torch.testing.assert_close(found["weight_hh_l0@GRAD"], model.weight_hh_l0.grad)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_with_projections_is_unrolled(tmp_path):
    model, x = nn.LSTM(4, 3, proj_size=2, batch_first=True), torch.randn(2, 5, 4)
    program = sg.export(model, {"x": x}, fn=lambda m, x: m(x)[0])
    found = run(written(program, tmp_path / "m.onnx"), {"x": x})["output"]
    torch.testing.assert_close(found, model(x)[0])


@pytest.mark.parametrize(
    "product",
    [lambda e, w: e.transpose(0, 1) @ w, lambda e, w: w @ e.permute(1, 2, 0)],
    ids=["left", "right"],
)
def test_a_half_product_of_a_transposed_batch_opens_in_the_runtime(tmp_path, product):
    """Written plainly, it kills the process. nn.MultiheadAttention(batch_first=True) has one."""
    feed = {"ids": torch.randint(4, (2, 5))}
    forward = sg.export(nn.Embedding(4, 4), feed, fn=lambda m, ids: product(m(ids), m.weight))
    program = forward.apply(P.Amp("fp16", level="O2"))
    found = run(written(program, tmp_path / "m.onnx"), feed)
    torch.testing.assert_close(found, run_program(program, feed), rtol=2e-3, atol=2e-3)


def test_wrong_arguments(forward, tmp_path):
    with pytest.raises(sg.StepgraphError, match="not a Mlp"):
        sg.to_onnx(Mlp(), tmp_path / "m.onnx")
    with pytest.raises(sg.StepgraphError, match="no folder"):
        sg.to_onnx(forward, tmp_path / "missing/m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_every_architecture_gives_its_gradients(tmp_path, name):
    architecture = ZOO[name]
    program = architecture.export(architecture.model()).apply(P.Backward())
    unrolled = name == "lstm"
    with pytest.warns(UserWarning, match="seq == 6") if unrolled else contextlib.nullcontext():
        opened = written(program, tmp_path / "m.onnx")
    batch = architecture.batch(3, 6 if unrolled else 8)
    found = run(opened, batch)
    expected = run_program(program, batch, [name for name in found if not name.endswith("@next")])
    torch.testing.assert_close(
        {name: found[name] for name in expected}, expected, rtol=1e-3, atol=1e-4
    )
