import numpy
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.onnx.files import run, session

RANDOM = numpy.random.default_rng(0)
X, TRUTH = RANDOM.normal(size=(64, 32)), RANDOM.normal(size=(32, 32)) / 6


def write_linear(path, op="MatMul", weight=None):
    weight = weight or numpy_helper.from_array(TRUTH.T.astype("f4"), "onnx::MatMul_1")
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch size", 32]) for n in "xy")
    graph = helper.make_graph(
        [helper.make_node(op, ["x", weight.name], ["y"])], "g", [x], [y], [weight]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    path.write_bytes(model.SerializeToString())


def test_an_onnx_file_is_fine_tuned_and_written_back(shell):
    write_linear(shell.folder / "model.onnx")
    numpy.savez("rows.npz", x=X, label=X @ TRUTH)
    passes = "Loss('mse', 'y'), training(Sgd(6.0, momentum=0.8), precision='fp32')"
    shell("export model.onnx -o imported.sgp")
    shell(f'opt imported.sgp --passes "{passes}" -o tune.sgp')
    shell("compare tune.sgp --device cpu")
    options = "--batch-size 64 --device cpu --checkpoint run"
    shell(f"train tune.sgp --data rows.npz --epochs 60 {options}")
    shell("opt model.onnx --state run -o tuned.onnx")
    found = run(session("tuned.onnx"), {"x": X.astype("f4")})["y"]
    numpy.testing.assert_allclose(found, X @ TRUTH, atol=0.02)


def test_an_example_sizes_an_import(shell):
    write_linear(shell.folder / "model.onnx")
    numpy.savez("batch.npz", x=X[:24])
    numpy.savez("rows.npz", x=X, label=X)
    shell("export model.onnx --example batch.npz -o imported.sgp")
    shell("opt imported.sgp --passes \"Loss('mse', 'y'), Backward(), Sgd(1)\" -o tune.sgp")
    assert "batches of 24" in shell("train tune.sgp --data rows.npz --device cpu").stdout
    shell.refuses("export model.onnx --example data.npz -o imported.sgp", "example")


def test_an_onnx_file_is_converted_to_fp16_and_checked(shell):
    write_linear(shell.folder / "model.onnx")
    shell("opt model.onnx --passes \"Amp('fp16', level='O2')\" -o half.onnx")
    assert TensorProto.FLOAT16 in {x.data_type for x in onnx.load("half.onnx").graph.initializer}
    shell("compare half.onnx --baseline model.onnx --device cpu")


@pytest.mark.parametrize("command", ["export", "opt"])
def test_bad_onnx_files(shell, command):
    write_linear(shell.folder / "model.onnx")
    write_linear(shell.folder / "unknown.onnx", op="MatMull")
    whole = (shell.folder / "model.onnx").read_bytes()
    for name, content in {"empty": b"", "cut": whole[:999], "text": b"no model at all"}.items():
        (shell.folder / f"{name}.onnx").write_bytes(content)
    (shell.folder / "weights.bin").write_bytes(bytes(4096))
    (shell.folder / "inner").mkdir()
    outside = TensorProto(name="w", data_type=1, dims=[32, 32], data_location=TensorProto.EXTERNAL)
    outside.external_data.add(key="location", value="../weights.bin")
    write_linear(shell.folder / "inner/outside.onnx", weight=outside)

    for name in ("missing", "empty", "cut", "text", "inner/outside"):
        shell.refuses(f"{command} {name}.onnx -o model.onnx", f"{name.rpartition('/')[2]}.onnx")
    shell.refuses(f"{command} unknown.onnx -o model.sgp", "MatMull")
