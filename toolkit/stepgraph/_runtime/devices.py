"""Picks the device, and says why a GPU cannot be had."""

from __future__ import annotations

import os
import warnings

import torch

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import is_float, tensor_type
from stepgraph._ops.float8 import float8_linear


def choose_device(device: torch.device | str | None) -> torch.device:
    if device is None and not torch.cuda.is_available() and torch.cuda.device_count():
        warnings.warn(f"Running on the CPU. {_no_cuda()}", RuntimeWarning, stacklevel=3)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(default if device in (None, "") else device)
    except (RuntimeError, TypeError):
        chosen = torch.device("meta")
    if chosen.type not in ("cpu", "cuda"):
        fix = "pass 'cpu' or 'cuda'"
        if str(device) == "meta":
            fix += "; to train a model without values, use sg.export, with_state and sg.Executor"
        raise StepgraphError(f"stepgraph does not run on {device!r}.", fix)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise _no_cuda()
    count = torch.cuda.device_count()
    if (chosen.index or 0) >= count:
        cause = f"device={device!r} was asked for, but torch sees {count} GPUs."
        raise StepgraphError(cause, "pass 'cuda', or check CUDA_VISIBLE_DEVICES")
    if chosen.index is not None:
        return chosen
    local_rank = os.environ.get("LOCAL_RANK")
    return torch.device(
        "cuda", int(local_rank) % count if local_rank else torch.cuda.current_device()
    )


def check_float8(body: Body, device: torch.device) -> None:
    if device.type != "cuda" or (capability := torch.cuda.get_device_capability(device)) >= (8, 9):
        return
    if body.graph.find_nodes(op="call_function", target=float8_linear):
        raise StepgraphError(
            "The program has Float8's matmuls, for which a GPU of compute capability {}.{} has no "
            "instructions.".format(*capability),
            "use precision='bf16', or a GPU of compute capability 8.9 or later, such as an H100",
        )


def usable_backend(name: str, body: Body, device: torch.device) -> str:
    """Before Ampere, torch's own kernels and ours emulate bf16, but Inductor refuses it."""
    compiles = device.type == "cuda" and name in ("auto", "compiled")
    if not compiles or (capability := torch.cuda.get_device_capability(device)) >= (8, 0):
        return name
    if not any(is_float(n) and tensor_type(n).dtype == torch.bfloat16 for n in body.graph.nodes):
        return name
    cause = (
        "The program computes in bf16, for which a GPU of compute capability {}.{} has no "
        "instructions, so it cannot be compiled."
    ).format(*capability)
    fix = "use precision='fp16', with a model in fp32 or fp16"
    if name == "compiled":
        raise StepgraphError(cause, f"{fix}; or backend='reference', which emulates bf16")
    warnings.warn(f"{cause} It runs op by op, slowly. For speed, {fix}.", RuntimeWarning, 3)
    return "reference"


def _no_cuda() -> StepgraphError:
    if torch.version.cuda is None:
        cause = f"torch sees no GPU: this build, {torch.__version__}, has no CUDA."
        return StepgraphError(cause, "install a CUDA build of torch, or pass device='cpu'")
    if not torch.cuda.device_count():  # it asks NVML, which answers with any driver
        fix = "check the driver and CUDA_VISIBLE_DEVICES, or pass device='cpu'"
        return StepgraphError("torch sees no GPU.", fix)
    return StepgraphError(
        f"torch sees a GPU, but cannot start CUDA {torch.version.cuda} on it. Most often the "
        "NVIDIA driver is too old.",
        "update the driver (CUDA 13 needs 580 or later; nvidia-smi shows yours), "
        "or pass device='cpu'",
    )
