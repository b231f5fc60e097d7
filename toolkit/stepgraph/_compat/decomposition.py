"""What it takes to run torch's decompositions on fake tensors, under a dispatch mode of ours."""

from __future__ import annotations

from typing import Any

import torch
from torch._decomp import decomposition_table as decomposition_table
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _pop_mode_temporarily

outside_current_mode = _pop_mode_temporarily


def blank_fake(mode: Any, shape: Any, dtype: torch.dtype) -> FakeTensor:
    """A fake tensor on the CPU, made without any mode seeing an op."""
    with torch._C._DisableTorchDispatch():
        blank = torch.empty(shape, dtype=dtype, device="meta")
    return FakeTensor(mode, blank, torch.device("cpu"))
