"""Access to the CUDA extension, and what the implementations that launch its kernels share."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from stepgraph._compat.cuda import raw_stream
from stepgraph._ir.dispatch import KERNEL as KERNEL
from stepgraph._ir.dispatch import STAND_IN_FOR
from stepgraph._ir.errors import StepgraphError

TRITON_KERNEL = "Triton kernel"
HOPPER_KERNEL = "Hopper kernel"
NO_HOPPER = _SWITCHED_OFF, _OTHER_GPU = (
    "STEPGRAPH_HOPPER=0 turns the Hopper kernel off",
    "the kernel needs a Hopper GPU and a build for it",
)
# As `enum class Dtype` in csrc/common/common.cuh.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
TRITON_OPS: dict[str, Callable[..., Any]] = {}  # the function of each, by its name


def triton_op(name: str, **options: Any) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """`torch.library.custom_op`, for a function whose only launches are of Triton kernels.

    It is also called on the meta device, to learn which kernels to compile ahead.
    """
    define = torch.library.custom_op(name, mutates_args=(), **options)
    return lambda function: define(TRITON_OPS.setdefault(name, function))


class _ImaginedGpu:
    """An H100's answers to what implementations ask while they are traced. It launches nothing."""

    major, multi_processor_count = 9, 132
    shared_memory_per_block_optin = 227 << 10

    def has_hopper(self) -> bool:
        return True

    def most_partial_rows(self) -> int:
        return self.multi_processor_count

    def batch_norm_scratch_rows(self) -> int:
        return 6 * self.multi_processor_count + 3

    def attention_tiles_of_blocks(self, width: int, changed: bool) -> tuple[int, int, int]:
        return 1, 1, 1  # these size only the lists of tiles

    def partial_rows_of_columns(self, width: int) -> int:
        return self.most_partial_rows()


@contextmanager
def imagining_a_gpu() -> Iterator[None]:
    """Ops on the CPU choose the implementations of a GPU. That serves only to trace them."""
    token = STAND_IN_FOR.set("cuda")
    try:
        yield
    finally:
        STAND_IN_FOR.reset(token)


def gpu_properties() -> Any:
    return _ImaginedGpu() if STAND_IN_FOR.get() else torch.cuda.get_device_properties()


def extension() -> Any:
    return _ImaginedGpu() if STAND_IN_FOR.get() else _loaded_extension()


@functools.cache
def _loaded_extension() -> Any:
    """The pybind11 module, once it is known to run on the current GPU."""
    try:
        module = importlib.import_module("stepgraph._cuda")
    except ImportError as error:
        raise StepgraphError(
            f"This program has fused ops, but stepgraph's CUDA kernels did not load ({error}).",
            "reinstall stepgraph on Linux, where pip builds them, or pass device='cpu'",
        ) from error
    if problem := module.why_unusable():
        if "out of memory" in problem:  # loading them takes some
            raise torch.OutOfMemoryError(f"CUDA is {problem}.")
        gpu, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        raise StepgraphError(
            f"stepgraph's CUDA kernels, built for {module.ARCHITECTURES}, cannot run on this {gpu} "
            f"(compute capability {capability[0]}.{capability[1]}): {problem}.",
            f"{_remedy(problem, capability)}; or run program.baseline(), which needs none of them",
        )
    return module


def _remedy(problem: str, capability: tuple[int, int]) -> str:
    """`problem` is CUDA's own text for the error."""
    if capability < (7, 5):
        return "use a GPU of compute capability 7.5 or later"
    if "no kernel image" in problem or "invalid device function" in problem:
        return "reinstall stepgraph from its source with CUDAARCHS={}{} set".format(*capability)
    if "driver" in problem or "PTX" in problem:
        return "update the NVIDIA driver: CUDA 13, which pip builds with, needs 580 or later"
    return "check that torch itself can use this GPU"


def stream(device: torch.device) -> int:
    return raw_stream(device)


def address(tensor: Tensor | None) -> int:
    """0 stands for a tensor that is absent or empty."""
    return tensor.data_ptr() if tensor is not None and tensor.numel() else 0


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as the layer kernels need. A view may be neither."""
    aligned = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)


def matrix_of(tensor: Tensor) -> Any:
    """The tensor's shape as rows of its last dimension."""
    return extension().Matrix(tensor.shape[:-1].numel(), tensor.shape[-1])


def unsupported_width(*widths: Any) -> str:
    """Why the layer kernels cannot take rows of these widths; empty if they can."""
    if not all(isinstance(width, int) for width in widths):
        return "the width varies"
    odd = [width for width in widths if width % 8 or not width]
    return f"the width {odd[0]} is not a multiple of 8" if odd else ""


def hopper_allowed() -> bool:
    """With STEPGRAPH_HOPPER=0, a Hopper GPU runs what the others do."""
    given = os.environ.get("STEPGRAPH_HOPPER", "")
    if given not in ("", "0", "1"):
        cause = f"STEPGRAPH_HOPPER is {given!r}."
        raise StepgraphError(cause, "set it to 0 to turn the Hopper-only kernels off, or unset it")
    return given != "0"


def without_hopper() -> str:
    """Why the kernels that need Hopper's instructions cannot run on this GPU; empty if they can."""
    if not hopper_allowed():
        return _SWITCHED_OFF
    return "" if extension().has_hopper() else _OTHER_GPU


def addresses(**tensors: Tensor | None) -> dict[str, int]:
    return {name: address(tensor) for name, tensor in tensors.items()}


def room(like: Tensor, wanted: bool, shape: Any, dtype: torch.dtype) -> Tensor:
    """Room for a result. A torch op cannot return None, so one that is not wanted is empty."""
    return like.new_empty(shape if wanted else (0,), dtype=dtype)


def blocks_to_fill(device: torch.device, on_each: int) -> int:
    """For a Triton kernel whose blocks work through many rows: `on_each` multiprocessor. The CPU
    has one, for Triton's interpreter."""
    is_gpu = (STAND_IN_FOR.get() or device.type) != "cpu"
    return on_each * gpu_properties().multi_processor_count if is_gpu else on_each
