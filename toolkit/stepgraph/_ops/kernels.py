"""Access to the CUDA extension, and the choice between a kernel and an op's plain definition."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError

KERNEL = "CUDA kernel"
# As `enum class Dtype` in csrc/common.cuh.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


@functools.cache
def extension() -> Any:
    """The pybind11 module, once it is known to run on the current GPU."""
    try:
        module = importlib.import_module("stepgraph._cuda")
    except ImportError as error:
        raise StepgraphError(
            f"This program has fused ops, but stepgraph's CUDA kernels did not load ({error}).",
            "reinstall stepgraph on Linux, where pip builds them, or pass device='cpu'",
        ) from error
    if problem := module.why_unusable():
        raise StepgraphError(
            f"stepgraph's CUDA kernels cannot run on {torch.cuda.get_device_name()}: {problem}.",
            "they need compute capability 7.5 and a driver for the CUDA that built them (580 or "
            "later for CUDA 13): update the driver, or run program.baseline()",
        )
    return module


def use_kernel(context: Context, op: str, *dtypes: torch.dtype, obstacle: str = "") -> bool:
    """Whether `op` runs as a kernel. The choice and its reason are kept for reports."""
    if context.device.type != "cuda":
        obstacle = f"on the {context.device.type.upper()}"
    elif unsupported := [dtype for dtype in dtypes if dtype not in DTYPE_CODES]:
        obstacle = f"no kernel for {unsupported[0]}"
    if obstacle or op not in context.kernels:
        context.kernels[op] = f"plain torch ({obstacle})" if obstacle else KERNEL
    return not obstacle


def stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
