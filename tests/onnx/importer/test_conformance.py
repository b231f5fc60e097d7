"""The node cases of the installed onnx package: each passes, or is refused by operator name."""

import functools
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from packaging.version import Version

import stepgraph as sg
from stepgraph._onnx.types import from_proto
from tests.onnx.files import run_program, session

# Their expected outputs are one draw of NumPy's generator; test_operators.py checks distributions.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!.*zero_ratio))")

# Before 1.24, onnx computed their expected outputs from a length that it had not rounded down.
MISCOMPUTED = re.compile(r"test_resize_downsample_scales_\w+_align_corners")


def as_proto(value, name):
    if isinstance(value, onnx.TensorProto):
        return onnx.TensorProto.FromString(
            value.SerializeToString() + onnx.TensorProto(name=name).SerializeToString()
        )
    return numpy_helper.from_array(np.asarray(value), name)


def imported(case, path, inputs):
    """Shapes and axes come as inputs here. Store the fewest that make the case static."""
    names = [entry.name for entry in case.model.graph.input]
    pairs = [
        (n, x)
        for n, x in zip(names, inputs, strict=False)
        if isinstance(x, np.ndarray | np.generic | onnx.TensorProto)
    ]
    protos = [as_proto(x, name) for name, x in pairs]
    small = [p for p in protos if len(p.dims) <= 1 and np.prod(p.dims) <= 12]
    for stored in ([], [p for p in small if p is not protos[0]], small):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        model.graph.initializer.extend(stored)
        onnx.save(model, path)
        try:
            program = sg.from_onnx(path, tie=False)
        except sg.StepgraphError as error:
            if "depends on data" not in error.cause or stored is small:
                raise
        else:
            return program, {p.name: from_proto(p) for p in protos if p.name in program.feeds}


def in_float64(case, name):
    """An output of an fp16 case, by ONNX's own evaluator. Of an expanded one, by the operator."""
    whole = node_cases()[case.name.partition("_expanded")[0]]
    inputs = (x.astype("f8") if x.dtype == "f2" else x for x in case.data_sets[0][0])
    feed = {entry.name: x for entry, x in zip(whole.model.graph.input, inputs, strict=True)}
    return torch.from_numpy(ReferenceEvaluator(whole.model).run([name], feed)[0])


def judged(case, found, outputs):
    kind = "random" if RANDOM.match(case.name) else "passed"
    for entry, value in zip(case.model.graph.output, outputs, strict=True):
        expected, actual = from_proto(as_proto(value, "")), found[entry.name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        # As onnx's own runner does, allow bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if actual.dtype == torch.bfloat16 else case.rtol
        tolerance = {"rtol": rtol, "atol": case.atol} if actual.is_floating_point() else {}
        is_half = actual.dtype == torch.float16 and kind != "random"
        if is_half and not torch.allclose(actual, expected, equal_nan=True, **tolerance):
            # NumPy rounds each step within an operator to fp16, and 1e-3 is one such rounding.
            # The same tolerance then holds against float64, and we must be the nearer to it.
            exact = in_float64(case, entry.name)
            ours, theirs = ((x - exact).norm() / exact.norm() for x in (actual, expected))
            print(f"FIGURE {case.name}: {ours:.1e} from float64; the expected value {theirs:.1e}")
            assert ours < theirs
            kind, actual, expected = "nearer to float64", actual.double(), exact
        if kind != "random":
            torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    return kind


def verdict(case, path):
    ((inputs, outputs),) = case.data_sets
    try:
        program, feed = imported(case, path, inputs)
    except sg.StepgraphError as error:
        named = any(node.op_type in error.cause for node in case.model.graph.node)
        on_purpose = isinstance(error.__cause__, NotImplementedError | None)  # and no rule's crash
        return "refused" if named and on_purpose else "wrong", error.cause
    if MISCOMPUTED.match(case.name) and Version(onnx.__version__) < Version("1.24"):
        outputs = session(path).run(None, {name: x.numpy() for name, x in feed.items()})
    try:
        return judged(case, run_program(program, feed), outputs), ""
    except (AssertionError, RuntimeError, sg.StepgraphError) as error:
        return "wrong", str(error)


@functools.cache
def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    if cases[0].model is None:  # older releases ship them as files, but can still build them
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases(None)
    return {case.name: case for case in cases}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expanded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_node_cases_pass_or_are_refused_by_name(tmp_path, expanded):
    """An expanded case repeats another, with the operator replaced by its definition."""
    cases = [case for name, case in node_cases().items() if expanded or "_expanded" not in name]
    verdicts = {case.name: verdict(case, tmp_path / "case.onnx") for case in cases}
    counts = Counter(kind for kind, _ in verdicts.values())
    print(f"FIGURE onnx {onnx.__version__} node cases: {dict(counts)}")
    assert {name: why for name, (kind, why) in verdicts.items() if kind == "wrong"} == {}
    assert counts["passed"] >= 1000
