"""Small ONNX files, and stock ONNX Runtime as the judge of what they mean."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import stepgraph as sg

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
HAS_CUDA_PROVIDER = PROVIDERS["cuda"] in onnxruntime.get_available_providers()
_NEEDS_IT = pytest.mark.skipif(not HAS_CUDA_PROVIDER, reason="needs onnxruntime-gpu")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _NEEDS_IT])]


def session(path, device="cpu"):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    providers = [PROVIDERS["cpu"]]
    if device == "cuda":
        onnxruntime.preload_dlls()
        providers.insert(0, (PROVIDERS["cuda"], {"use_tf32": 0}))
    opened = onnxruntime.InferenceSession(
        str(path), options, providers=providers, enable_fallback=False
    )
    assert opened.get_providers()[0] == PROVIDERS[device]
    return opened


def run(opened, feed):
    """All the outputs of a session, as tensors by name."""
    arrays = {name: np.asarray(value) for name, value in feed.items()}
    names = [output.name for output in opened.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, opened.run(None, arrays)), strict=True))


def train(opened, batches):
    """Feed each run's new state to the next. Returns each run's outputs, and the last state."""
    state, runs = {}, []
    for batch in batches:
        found = run(opened, {**batch, **state})
        state = {n.removesuffix("@next"): found.pop(n) for n in list(found) if n.endswith("@next")}
        runs.append(found)
    return runs, state


def write_model(path, nodes, inputs, *, outputs=("y",), stored=None, opset=20, **fields):
    """`inputs` maps names to example arrays, or to the shapes of fp32 tensors."""

    def described(name, given):
        if isinstance(given, list):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, given)
        code = helper.np_dtype_to_tensor_dtype(np.asarray(given).dtype)
        return helper.make_tensor_value_info(name, code, np.shape(given))

    graph = helper.make_graph(
        nodes,
        "test",
        [described(name, given) for name, given in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (stored or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), *fields.pop("opsets", ())]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10, **fields), path)
    return path


def written(program, path, device="cpu", **options):
    """The program as a checked file of standard operators, open in ONNX Runtime."""
    sg.to_onnx(program, path, **options)
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    return session(path, device)


def run_program(program, feed, fetch=None):
    return sg.Executor(program, device="cpu", backend="reference").run(feed, fetch)
