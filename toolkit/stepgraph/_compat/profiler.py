"""Ranges for torch's profiler."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch


def profiled_op(name: str) -> AbstractContextManager[Any]:
    """Unlike a user's range, this one is an op to the profiler, which credits kernels to ops."""
    return torch._C._profiler._RecordFunctionFast(name)
