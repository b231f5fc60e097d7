"""The allocator and the storages of torch, as CUDA graphs need them, and cuDNN's settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def raw_stream(device: torch.device) -> int:
    """`current_stream(device).cuda_stream`, which takes longer than a kernel's launch."""
    return torch._C._cuda_getCurrentRawStream(-1 if device.index is None else device.index)


def release_pool(pool: Any) -> None:
    """After a failed capture, torch 2.11 goes on allocating from its pool. Otherwise it raises."""
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    torch._C._cuda_releasePool(torch.cuda.current_device(), pool)


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, which the result does not keep from being freed."""
    memory = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def cudnn_settings(**settings: bool) -> Iterator[None]:
    """`torch.backends.cudnn.flags` would also reset those that are not given."""
    with ExitStack() as stack:
        for name, value in settings.items():
            change = getattr(torch._C, f"_set_cudnn_{name}")
            stack.callback(change, getattr(torch.backends.cudnn, name))
            change(value)
        yield
