"""What from_onnx makes of initializers and options, and of files that are wrong."""

import os
import random
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.helper import make_node

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import run_program, write_model

W = np.arange(12, dtype=np.float32).reshape(4, 3) / 10


@pytest.fixture
def path(tmp_path):
    nodes = [
        make_node("Gather", ["table", "ids"], ["a"], name="/embed/Gather"),
        make_node("Identity", ["scale"], ["variance"]),
        make_node("Identity", ["scale"], ["shift"]),
        make_node("BatchNormalization", ["a", "scale", "shift", "mean", "variance"], ["b"]),
        make_node("MatMul", ["b", "head"], ["c"], name="/head/MatMul"),
        make_node("Mul", ["c", "temperature"], ["d"]),
        make_node("Add", ["d", "mask"], ["y"]),
    ]
    stored = {"table": W, "scale": W[1], "mean": W[2], "head": W.T, "temperature": np.float32(2)}
    stored["mask"] = np.array([0, 0, 0, -1e9], np.float32)
    (tmp_path / "model").mkdir()
    return write_model(
        tmp_path / "model/m.onnx", nodes, {"ids": np.zeros(5, np.int64)}, stored=stored
    )


def trained(program):
    step = program.apply(P.Loss("cross_entropy", "y"), P.Backward(), P.Sgd(1.0))
    exe = sg.Executor(step, device="cpu")
    before = exe.state_dict()
    exe.run({"ids": [0, 1, 2, 3, 1], "label": [1, 2, 0, 0, 2]})
    return {
        name for name, value in exe.state_dict().items() if not torch.equal(value, before[name])
    }


def test_weights_train_but_statistics_literals_and_masks_do_not(path):
    assert trained(sg.from_onnx(path, tie=False)) == {"table", "scale", "shift", "head"}


def test_folded_scales_and_rotary_frequencies_do_not_train(tmp_path):
    stored = {"val_7": [0.35], "val_8": [[1, 0.1, 0.01]], "bias": [0.35], "val_9": [[1, 0.9, 0.2]]}
    stored = {name: np.array(values, np.float32) for name, values in stored.items()}
    nodes = [make_node("Sum", ["x", *stored], ["y"])]
    path = write_model(tmp_path / "m.onnx", nodes, {"x": [3]}, stored=stored)
    assert set(sg.from_onnx(path).parameters) == {"bias", "val_9"}


def test_a_training_step_says_that_it_imports_as_one_run(path):
    step = sg.from_onnx(path, tie=False).apply(P.Loss("mse", "y"), P.Backward(), P.Adam(0.1))
    sg.to_onnx(step, path)
    with pytest.warns(UserWarning, match="a whole training step") as caught:
        sg.from_onnx(path)
    assert len(caught) == 1


def test_patterns_choose_what_trains(path):
    program = sg.from_onnx(path, trainable=["he*", "temperature"])
    assert trained(program) == {"head", "temperature"}
    assert "table" in program.parameters
    with pytest.raises(sg.StepgraphError, match="did you mean 'table'"):
        sg.from_onnx(path, trainable=["tabel"])


def test_transposed_copies_are_reported_and_can_be_tied(path):
    with pytest.warns(UserWarning, match="'table' and 'head' are exact transposes"):
        apart = sg.from_onnx(path)
    tied = sg.from_onnx(path, tie=True)
    assert trained(tied) == {"table", "scale", "shift"}
    feed = {"ids": [3, 2, 1, 0, 0]}
    torch.testing.assert_close(run_program(tied, feed), run_program(apart, feed))


def test_merged_weights_are_reported(tmp_path):
    nodes = [make_node("Mul", ["x", "ones"], ["a"]), make_node("Mul", ["a", "ones"], ["y"])]
    write_model(tmp_path / "m.onnx", nodes, {"x": [3]}, stored={"ones": np.ones(3, np.float32)})
    with pytest.warns(UserWarning, match="several nodes read 'ones'"):
        sg.from_onnx(tmp_path / "m.onnx")


def test_compare_needs_no_batches_and_node_names_are_modules(path):
    program = sg.from_onnx(path, tie=False)
    half = program.apply(P.Amp("fp16", only=["head"]))
    assert half.op_counts()["cast"] >= 2
    assert sg.compare(half, baseline=program, rtol=1e-2, device="cpu").ok


@pytest.mark.parametrize("example", [{}, [1], {"ids": [1, 2]}, {"ids": [0.5] * 5}, {"ids": "abc"}])
def test_a_wrong_example_is_refused(path, example):
    with pytest.raises(sg.StepgraphError, match=r"example(.|\n)*'ids': i64\[5\]"):
        sg.from_onnx(path, tie=False, example=example)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "cut short"),
        (lambda path: path.write_text("input,label\n1,2\n"), "not an ONNX model"),
        (lambda path: torch.save({"w": torch.ones(3)}, path), "not an ONNX model"),
        (lambda path: (path.unlink(), path.mkdir()), "not a file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a file"),
    ],
)
def test_a_file_that_is_no_model(path, spoil, message):
    spoil(path)
    with pytest.raises(sg.StepgraphError, match=message):
        sg.from_onnx(path)


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        (
            [make_node("NonZero", ["x"], ["a"]), make_node("Unique", ["a"], ["y"])],
            20,
            "NonZero, Unique",
        ),
        ([make_node("MatMull", ["x", "x"], ["y"])], 20, "did you mean 'MatMul'"),
        ([make_node("Gelu", ["x"], ["y"], domain="com.microsoft")], 20, r"com\.microsoft\.Gelu"),
        ([make_node("Relu", ["x"], ["y"])], 999, "opset 999"),
        ([make_node("Add", ["x", "x"], ["y"])], 6, r"opset 6 \(Add\)"),
        ([make_node("Relu", ["x"], ["y"], slope=1)], 20, "Relu 'y': it has no attribute 'slope'"),
        ([make_node("Relu", ["y"], ["y"])], 20, "reads 'y', which no earlier node gives"),
        ([make_node("Relu", ["x"], ["z"])], 20, "no node gives the output 'y'"),
        ([make_node("Cast", ["x"], ["y"], to=TensorProto.STRING)], 20, "Cast.*no dtype string"),
        ([make_node("Softmax", ["x"], ["y"], axis=3)], 20, "Softmax.*no axis 3"),
        ([make_node("Reshape", ["x", "x"], ["y"])], 20, "Reshape.*depends on data"),
    ],
)
def test_a_model_that_cannot_be_imported(tmp_path, nodes, opset, message):
    with pytest.raises(sg.StepgraphError, match=message):
        sg.from_onnx(write_model(tmp_path / "m.onnx", nodes, {"x": [2, 2]}, opset=opset))


def test_endless_recursion_and_loops_are_refused(tmp_path):
    opsets, call = [helper.make_opsetid("own", 1)], make_node("Again", ["x"], ["y"], domain="own")
    function = helper.make_function("own", "Again", ["x"], ["y"], [call], opsets)
    write_model(tmp_path / "m.onnx", [call], {"x": [2]}, functions=[function], opsets=opsets)
    with pytest.raises(sg.StepgraphError, match="32 levels of nesting"):
        sg.from_onnx(tmp_path / "m.onnx")
    entries = list(map(helper.make_empty_tensor_value_info, ["count", "going", "value"]))
    loop = make_node(
        "Loop", ["", "", "x"], ["y"], body=helper.make_graph([], "body", entries, entries[1:])
    )
    with pytest.raises(sg.StepgraphError, match=r"Loop.*more than 1024 steps"):
        sg.from_onnx(write_model(tmp_path / "m.onnx", [loop], {"x": [2]}))


@pytest.fixture
def external(path):
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(path), path.with_name("external.onnx"), **options)
    return path.with_name("external.onnx")


def test_external_data_beside_the_model(path, external):
    feed = {"ids": [3, 2, 1, 0, 0]}
    found, expected = (run_program(sg.from_onnx(p, tie=False), feed) for p in (external, path))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder(external, way):
    outside = external.with_name("weights.bin").rename(external.parent.parent / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        (location,) = (entry for entry in tensor.external_data if entry.key == "location")
        location.value = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[
            way
        ]
    external.write_bytes(model.SerializeToString())
    with pytest.raises(sg.StepgraphError, match="outside the model's folder"):
        sg.from_onnx(external)


def test_external_data_that_is_cut_or_missing(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:20])
    with pytest.raises(sg.StepgraphError, match="'table'"):
        sg.from_onnx(external)
    data.unlink()
    with pytest.raises(sg.StepgraphError, match="which is missing"):
        sg.from_onnx(external)


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_import_or_are_refused(path):
    whole, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        for _ in range(chance.randint(1, 2)):
            damaged[chance.randrange(len(damaged))] = chance.choice(
                [0, 1, 7, 255, chance.randrange(256)]
            )
        path.write_bytes(damaged)
        try:
            str(sg.from_onnx(path))
        except sg.StepgraphError:
            refused += 1
    assert 100 < refused < 400


def test_without_the_package_it_says_what_to_install(path, monkeypatch):
    program = sg.from_onnx(path, tie=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(sg.StepgraphError, match=r"pip install 'stepgraph\[onnxruntime\]'"):
        sg.Executor(program, device="cpu", backend="onnxruntime")
    monkeypatch.setitem(sys.modules, "onnx", None)
    for call in (lambda: sg.from_onnx(path), lambda: sg.to_onnx(program, path)):
        with pytest.raises(sg.StepgraphError, match=r"pip install 'stepgraph\[onnx\]'"):
            call()


def constant_node(name, values):
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(values))


def test_weights_in_constant_nodes_are_weights_and_literals_are_not(tmp_path):
    stored = {"first": W, "second": W[:3, :1], "bias": W[1, :1]}
    literals = {"scale": W[2, :1], "/norm/Constant_1_output_0": W[3], "half": np.float32(0.5)}
    nodes = [
        *(constant_node(name, np.asarray(x)) for name, x in (stored | literals).items()),
        make_node("MatMul", ["x", "first"], ["a"]),
        make_node("Sub", ["a", "/norm/Constant_1_output_0"], ["b"]),
        make_node("MatMul", ["b", "second"], ["c"]),
        make_node("Add", ["c", "bias"], ["d"]),
        make_node("Mul", ["d", "scale"], ["e"]),
        make_node("Mul", ["e", "half"], ["y"]),
    ]
    path = write_model(tmp_path / "m.onnx", nodes, {"x": [5, 4]})
    assert list(sg.from_onnx(path, trainable=["scale"]).parameters) == [*stored, "scale"]
    program = sg.from_onnx(path).apply(P.Loss("mse", "y"), P.Backward())
    assert list(program.parameters) == list(stored)
    feed = {"x": torch.randn(5, 4), "label": torch.randn(5, 1)}
    first, second, bias = (torch.tensor(x, requires_grad=True) for x in stored.values())
    y = ((feed["x"] @ first - torch.tensor(W[3])) @ second + bias) * W[2, 0] * 0.5
    (y - feed["label"]).square().mean().backward()
    found = run_program(program, feed, [f"{name}@GRAD" for name in stored])
    torch.testing.assert_close(list(found.values()), [first.grad, second.grad, bias.grad])


def test_a_file_of_ours_says_what_trains(tmp_path):
    def with_gradients(program):
        return {name for name, variable in program._body.variables.items() if variable.trainable}

    model = torch.nn.Linear(4, 3)
    model.bias.requires_grad_(False)
    model.temperature = torch.nn.Parameter(torch.tensor(2.0))
    model.register_buffer("mean", torch.rand(4))
    model.register_buffer("table", torch.rand(4), persistent=False)
    feed, path = {"x": torch.randn(2, 4)}, tmp_path / "m.onnx"
    program = sg.export(model, feed, fn=lambda m, x: m(x - m.mean + m.table) / m.temperature)
    for _ in range(2):
        sg.to_onnx(program, path)
        program = sg.from_onnx(path)
        assert with_gradients(program) == {"weight", "temperature"}
        assert set(program.parameters) == {"weight", "bias", "temperature"}
        state = sg.Executor(program, device="cpu").state_dict()
        torch.testing.assert_close(state, dict(model.state_dict()))
    assert with_gradients(sg.from_onnx(path, trainable=["mean"])) == {"mean"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_dynamo_exporter_says_what_was_a_buffer(tmp_path):
    pytest.importorskip("onnxscript")

    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward((x - self.mean) * self.table + self.attribute)

    model = Model(4, 3)
    model.register_buffer("mean", torch.rand(4))
    model.register_buffer("table", torch.rand(4), persistent=False)
    model.attribute = torch.rand(4)
    torch.onnx.export(model.eval(), (torch.ones(2, 4),), tmp_path / "m.onnx", verbose=False)
    program = sg.from_onnx(tmp_path / "m.onnx")
    assert program.parameters.keys() == {"weight", "bias"}
    torch.testing.assert_close(sg.Executor(program, device="cpu").state_dict(), model.state_dict())
