"""What ONNX import and export share: the optional packages, and ONNX's dtypes and tensors."""

from __future__ import annotations

import importlib
from typing import Any

import numpy
import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError

# As `TensorProto.DataType` numbers them.
# The key of a file's metadata under which to_onnx says what each of its weights is, as JSON.
ROLES = "stepgraph.roles"
TRAINED, FROZEN, BUFFER, CONSTANT = "trained", "frozen", "buffer", "constant"

ONNX_CODES = {
    torch.float32: 1, torch.uint8: 2, torch.int8: 3, torch.int16: 5, torch.int32: 6,
    torch.int64: 7, torch.bool: 9, torch.float16: 10, torch.float64: 11, torch.bfloat16: 16,
}  # fmt: skip
_DTYPES = {code: dtype for dtype, code in ONNX_CODES.items()}


def require(package: str) -> Any:
    """Import `onnx` or `onnxruntime`, which are optional extras."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        on_gpu = ", or 'stepgraph[onnxruntime-gpu]' for CUDA" if package == "onnxruntime" else ""
        raise StepgraphError(
            f"This needs the package {package}, which did not load ({error}).",
            f"pip install 'stepgraph[{package}]'{on_gpu}",
        ) from None


def torch_dtype(code: int) -> torch.dtype:
    if code not in _DTYPES:
        names = require("onnx").TensorProto.DataType
        name = names.Name(code).lower() if code in names.values() else f"number {code}"
        raise NotImplementedError(f"programs have no dtype {name}")
    return _DTYPES[code]


def from_proto(proto: Any) -> Tensor:
    dtype = torch_dtype(proto.data_type)
    if proto.external_data or min(proto.dims, default=0) < 0:
        raise ValueError(f"the tensor {proto.name!r} has no data of its shape")
    array = numpy.array(require("onnx").numpy_helper.to_array(proto))
    if dtype == torch.bfloat16:
        return torch.from_numpy(array.view(numpy.int16)).view(dtype)
    return torch.from_numpy(array)


def raw_bytes(tensor: Tensor) -> bytes:
    return (
        (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy().tobytes()
    )
