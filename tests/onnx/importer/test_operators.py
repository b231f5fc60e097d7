"""ONNX operators that only look like torch's, held to ONNX Runtime at the file's opset."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.helper import make_node

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import run, run_program, session, write_model, written

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def f32(*values):
    return np.array(values, np.float32)


def assert_like_the_runtime(path, *feeds, both_ways=True):
    """The program gives what ONNX Runtime does, and so does the file that it is written back to."""
    original, program = session(path), sg.from_onnx(path)
    again = written(program, path.with_name("again.onnx")) if both_ways else None
    for feed in feeds:
        expected = run(original, feed)
        for found in (run_program(program, feed), *([run(again, feed)] if again else [])):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    return program


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_its_opset(tmp_path, operator, axis, opset):
    feed = {"x": floats(2, 3, 4)}
    node = make_node(operator, ["x"], ["y"], **({} if axis is None else {"axis": axis}))
    assert_like_the_runtime(write_model(tmp_path / "m.onnx", [node], feed, opset=opset), feed)


IMAGE, NUMBERS = floats(2, 4, 7, 6), np.array([-7, -3, -1, 1, 2, 5])
WEIGHT, CHANNELS = floats(4, 2, 3, 2), np.abs(floats(4))


def case(operator, *inputs, opset=20, outputs=1, **attributes):
    """The first input is fed, and the others are stored."""
    spelled = "-".join([operator, str(opset), *(f"{k}={v}" for k, v in attributes.items())])
    return pytest.param(operator, inputs, opset, outputs, attributes, id=spelled.replace(" ", ""))


CASES = [
    case("Div", NUMBERS[:, None], NUMBERS),
    case("Mod", NUMBERS[:, None], NUMBERS),
    case("Mod", NUMBERS[:, None], NUMBERS, fmod=1),
    case("Pow", NUMBERS.astype(np.int32), np.float32(2)),
    case("Round", f32(0.5, 1.5, 2.5, -0.5, -2.5)),
    case("Cast", f32(-1.7, 1.7, 0.2, 0), to=TensorProto.INT32),
    case("Clip", IMAGE, opset=10, min=0.5),
    case("Clip", IMAGE, np.float32(1), np.float32(-1)),
    case("HardSigmoid", IMAGE * 4),
    case("Selu", IMAGE, alpha=2.0, gamma=3.0),
    case("PRelu", floats(2, 4, 4), CHANNELS),
    case("ReduceSum", NUMBERS.astype(np.int32)),
    case("ReduceSum", IMAGE, noop_with_empty_axes=1),
    case("ReduceMean", IMAGE, opset=11, axes=[-1, 1]),
    case("ReduceMean", NUMBERS.astype(np.int32)),
    case("ArgMax", IMAGE.round(), axis=2, select_last_index=1),
    case("TopK", IMAGE.round(), [3], outputs=2, largest=0),
    case("CumSum", IMAGE, np.int64(-2), exclusive=1, reverse=1),
    case("Reshape", IMAGE, [0, -1, 0]),
    case("Flatten", IMAGE, axis=0),
    case("Unsqueeze", IMAGE, opset=11, axes=[-1, 0, 2]),
    case("Expand", IMAGE[:, :1], [3, 1, 5, 1, 1]),
    case("Split", IMAGE, outputs=3, axis=2, num_outputs=3),
    case("Slice", IMAGE, [-1, 100], [-100, 1], [3, 2], [-2, -3]),
    case("Slice", IMAGE, [-100], [-200], [3], [-1]),
    case("Slice", IMAGE, opset=9, starts=[1, -3], ends=[1000, -1]),
    case("Pad", IMAGE, [0, 0, 1, -2, 0, 0, 3, 4], np.float32(5)),
    case("Pad", IMAGE, [0, 0, 1, 2, 0, 0, 3, 0], mode="reflect"),
    case("Pad", IMAGE, opset=10, pads=[0, 1, 0, 2, 0, 0, 3, 0], mode="edge"),
    case("Gather", IMAGE[0, 0], [[-1, 0], [3, -7]]),
    case("GatherElements", IMAGE[0, 0], [[-1, 0], [3, -6]], axis=1),
    case("ScatterND", IMAGE, [[0, -1], [1, 2]], floats(2, 7, 6), reduction="add"),
    case("OneHot", NUMBERS, np.int64(4), f32(2, 3), axis=0),
    case("DepthToSpace", floats(1, 8, 2, 3), blocksize=2),
    case("Gemm", floats(3, 2), floats(4, 3), floats(2, 1), transA=1, transB=1, alpha=2.0, beta=0.5),
    case("Conv", IMAGE, WEIGHT, group=2, pads=[0, 2, 1, 0], strides=[2, 1]),
    case("Conv", IMAGE, WEIGHT, group=2, auto_pad="SAME_UPPER", strides=[2, 1]),
    case("Conv", IMAGE, WEIGHT, group=2, auto_pad="SAME_LOWER", strides=[3, 4]),
    case("ConvTranspose", IMAGE, WEIGHT, CHANNELS[:2], pads=[0, 1, 2, 0], strides=[2, 2]),
    case("ConvTranspose", IMAGE, WEIGHT, auto_pad="SAME_UPPER", strides=[2, 1]),
    case("ConvTranspose", IMAGE, WEIGHT, output_shape=[14, 11], strides=[2, 2]),
    case("MaxPool", IMAGE - 9, kernel_shape=[3, 3], pads=[2, 0, 1, 2], outputs=2),
    case("MaxPool", IMAGE, opset=22, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4,
         ceil_mode=1),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4),
    case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[0, 1, 2, 0], count_include_pad=1),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1,
         count_include_pad=1),
    case("BatchNormalization", IMAGE, *[CHANNELS] * 4, opset=9, epsilon=0.1),
    case("BatchNormalization", IMAGE, *[CHANNELS] * 4, outputs=3, training_mode=1, momentum=0.8),
    case("LayerNormalization", IMAGE, floats(6), axis=2, outputs=3),
    case("LRN", IMAGE, size=3, alpha=0.5),
    case("Dropout", IMAGE, opset=10, ratio=0.9),
    case("Upsample", IMAGE, f32(1, 1, 2, 1.5), opset=9, mode="linear"),
    case("Resize", IMAGE, f32(1, 1, 0.6, 1.7), opset=10),
    case("Resize", IMAGE, None, f32(1, 1, 0.5, 3)),
    case("Resize", IMAGE, None, None, [2, 4, 3, 11], mode="cubic"),
    case("LSTM", IMAGE[0], floats(2, 12, 6), floats(2, 12, 3), floats(2, 24), outputs=3,
         hidden_size=3, direction="bidirectional"),
    case("GRU", IMAGE[0], floats(1, 9, 6), floats(1, 9, 3), floats(1, 18), outputs=2,
         hidden_size=3, linear_before_reset=1),
    case("GRU", IMAGE[0, :, :3], floats(1, 9, 6), floats(1, 9, 3), floats(1, 18),
         np.array([4, 1, 2], np.int32), outputs=2, hidden_size=3, direction="reverse"),
]  # fmt: skip


@pytest.mark.quick(22)
@pytest.mark.parametrize(("operator", "inputs", "opset", "outputs", "attributes"), CASES)
def test_awkward_forms(tmp_path, operator, inputs, opset, outputs, attributes):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    stored = {name: x for name, x in zip(names[1:], inputs[1:], strict=True) if name}
    node, feed = make_node(operator, names, results, **attributes), {"x0": inputs[0]}
    path = write_model(
        tmp_path / "m.onnx", [node], feed, outputs=results, stored=stored, opset=opset
    )
    assert_like_the_runtime(path, feed)


@pytest.mark.quick(5)
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 1), (1, 2, 0), (3, 2, 1), (3, 3, 1)])
def test_the_last_window_of_a_ceil_pool_follows_the_size(tmp_path, operator, kernel, stride, pad):
    how = {"kernel_shape": [kernel], "strides": [stride], "pads": [pad] * 2, "ceil_mode": 1}
    nodes = [make_node(operator, ["x"], ["y"], **how), make_node("Shape", ["y"], ["sizes"])]
    inputs = {"x": ["batch", 2, "length"]}
    path = write_model(tmp_path / "m.onnx", nodes, inputs, outputs=["y", "sizes"], opset=22)
    assert_like_the_runtime(path, *({"x": floats(2, 2, length)} for length in range(3, 10)))


def test_a_simple_scale_keeps_the_size_free_and_another_says_that_it_does_not(tmp_path):
    def resizing(scale):
        node, stored = make_node("Resize", ["x", "", "s"], ["y"]), {"s": f32(1, scale)}
        return write_model(tmp_path / "m.onnx", [node], {"x": [2, "width"]}, stored=stored)

    assert_like_the_runtime(resizing(1.5), *({"x": floats(2, width)} for width in (1, 5, 8)))
    with pytest.warns(UserWarning, match="takes only width == 16"):
        sg.from_onnx(resizing(1.7))


def test_gelu_is_one_op_again_when_simplified_or_written_back(tmp_path):
    feed = {"x": floats(3, 4)}
    path = write_model(tmp_path / "m.onnx", [make_node("Gelu", ["x"], ["y"])], feed)
    assert assert_like_the_runtime(path, feed).apply(P.Simplify()).op_counts() == {"gelu": 1}
    assert onnx.load(tmp_path / "again.onnx").graph.node[0].op_type == "Gelu"


def test_shape_arithmetic_leaves_no_nodes(tmp_path):
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "one"], ["length"]),
        make_node("Mul", ["length", "two"], ["doubled"]),
        make_node("Unsqueeze", ["doubled", "first"], ["middle"]),
        make_node("Slice", ["shape", "first", "second"], ["rows"]),
        make_node("Concat", ["rows", "middle", "last"], ["target"], axis=0),
        make_node("Reshape", ["x", "target"], ["y"]),
    ]
    stored = {"one": 1, "two": 2, "first": [0], "second": [1], "last": [-1]}
    path = write_model(tmp_path / "m.onnx", nodes, {"x": ["batch size", "max", 4]}, stored=stored)
    program = assert_like_the_runtime(path, {"x": floats(1, 1, 4)}, {"x": floats(5, 3, 4)})
    assert program.op_counts() == {"reshape": 1}
    assert str(program.outputs["y"]) == "f32[batch_size,2*max_,2]"


@pytest.mark.slow
def test_image_sizes_stay_dynamic(tmp_path):
    nodes = [
        make_node("Conv", ["x", "w"], ["a"], group=2, strides=[2, 2], auto_pad="SAME_UPPER"),
        make_node("MaxPool", ["a"], ["b"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        make_node("Resize", ["b", "", "scales"], ["y"], mode="linear"),
    ]
    stored = {"w": WEIGHT, "scales": f32(1, 1, 2, 2)}
    path = write_model(tmp_path / "m.onnx", nodes, {"x": ["n", 4, "h", "w"]}, stored=stored)
    program = assert_like_the_runtime(path, {"x": floats(1, 4, 9, 14)}, {"x": floats(3, 4, 20, 7)})
    assert list(program.parameters) == ["w"]


def test_a_recurrent_layer_takes_any_length_and_trains(tmp_path):
    nodes = [
        make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=3),
        make_node("ReduceSum", ["y"], ["loss"]),
    ]
    stored = {"w": floats(1, 12, 6), "r": floats(1, 12, 3)}
    inputs = {"x": ["time", "batch", 6]}
    path = write_model(tmp_path / "m.onnx", nodes, inputs, outputs=["y", "loss"], stored=stored)
    feeds = [{"x": floats(7, 1, 6)}, {"x": floats(1, 3, 6)}]
    program = assert_like_the_runtime(path, *feeds, both_ways=False)
    assert run_program(program.apply(P.Backward()), feeds[0], ["r@GRAD"])["r@GRAD"].any()


def test_a_branch_on_data_takes_no_gradient_from_its_other_side(tmp_path):
    def branch(operator):
        result = [helper.make_empty_tensor_value_info("z")]
        return helper.make_graph([make_node(operator, ["h"], ["z"])], operator, [], result)

    nodes = [
        make_node("Mul", ["x", "w"], ["h"]),
        make_node("ReduceMin", ["h"], ["least"], keepdims=0),
        make_node("Greater", ["least", "zero"], ["positive"]),
        make_node("If", ["positive"], ["v"], then_branch=branch("Sqrt"), else_branch=branch("Neg")),
        make_node("ReduceSum", ["v"], ["y"], keepdims=0),
    ]
    stored = {"w": np.ones(2, "f"), "zero": np.zeros((), "f")}
    path = write_model(tmp_path / "m.onnx", nodes, {"x": ["n", 2]}, stored=stored)
    feeds = [{"x": np.array([[4, last]], "f")} for last in (16, -1)]
    program = assert_like_the_runtime(path, *feeds).apply(P.Backward(loss="y"))
    found = [run_program(program, feed, ["w@GRAD"])["w@GRAD"].tolist() for feed in feeds]
    assert found == [[1, 2], [-4, 1]]


def test_a_branch_on_sizes_is_kept_as_a_condition_both_ways(tmp_path):
    def branch(operator):
        result = [helper.make_empty_tensor_value_info("z")]
        return helper.make_graph([make_node(operator, ["x"], ["z"])], operator, [], result)

    nodes = [
        make_node("Size", ["x"], ["size"]),
        make_node("Less", ["size", "limit"], ["short"]),
        make_node("If", ["short"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]
    path = write_model(tmp_path / "m.onnx", nodes, {"x": ["n"]}, stored={"limit": 5})
    program, long = assert_like_the_runtime(path, {"x": floats(4)}), {"x": floats(5)}
    for refusing in (program, sg.from_onnx(tmp_path / "again.onnx")):
        with pytest.raises(sg.StepgraphError, match="n < 5"):
            run_program(refusing, long)
    with pytest.raises(Exception, match="sizes must have n < 5"):
        run(session(tmp_path / "again.onnx"), long)
    assert torch.equal(
        run_program(sg.from_onnx(path, example=long), long)["y"], torch.tensor(long["x"]).abs()
    )


def test_dynamic_sizes_that_meet_must_be_equal(tmp_path):
    nodes = [make_node("Add", ["a", "b"], ["y"])]
    path = write_model(tmp_path / "m.onnx", nodes, {"a": [None], "b": [None]})
    program = assert_like_the_runtime(path, {"a": floats(3), "b": floats(3)})
    with pytest.raises(sg.StepgraphError, match="a_0 == b_0"):
        run_program(program, {"a": floats(1), "b": floats(3)})


def test_local_functions_are_inlined_with_their_attributes(tmp_path):
    leak = make_node("LeakyRelu", ["v"], ["w"])
    leak.attribute.add(name="alpha", ref_attr_name="slope", type=1)
    function = helper.make_function(
        "own", "Leak", ["v"], ["w"], [leak], [helper.make_opsetid("", 20)], ["slope"]
    )
    nodes = [
        make_node("Leak", ["x"], ["a"], domain="own", slope=0.5),
        make_node("Leak", ["a"], ["y"], domain="own"),
    ]
    own = {"functions": [function], "opsets": [helper.make_opsetid("own", 1)]}
    assert_like_the_runtime(
        write_model(tmp_path / "m.onnx", nodes, {"x": IMAGE}, **own), {"x": IMAGE}
    )


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        (make_node("Bernoulli", ["x"], ["y"]), 0.25, 0.433),
        (make_node("Dropout", ["x", "rate", "on"], ["y"]), 0.25, 0.125),
        (make_node("RandomUniformLike", ["x"], ["y"], low=1.0, high=2.0), 1.5, 0.289),
        (make_node("RandomNormal", [], ["y"], shape=[20000], mean=1.0, scale=0.5), 1.0, 0.5),
    ],
    ids=lambda given: getattr(given, "op_type", ""),
)
def test_random_operators_have_their_distributions(tmp_path, node, mean, deviation):
    feed, stored = {"x": np.full(20000, 0.25, np.float32)}, {"rate": np.float32(0.2), "on": True}
    program = sg.from_onnx(write_model(tmp_path / "m.onnx", [node], feed, stored=stored))
    again = written(program, tmp_path / "again.onnx")
    for draw in (lambda: run_program(program, feed)["y"], lambda: run(again, feed)["y"]):
        y = draw()
        assert (y.mean().item(), y.std().item()) == pytest.approx((mean, deviation), abs=0.02)
        assert not torch.equal(y, draw())
