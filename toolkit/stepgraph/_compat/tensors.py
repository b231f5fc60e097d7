"""Small things that torch offers for tensors only under private names."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def write_count(tensor: Tensor) -> int:
    """It rises with each write in place, to the tensor or to a view of the same memory."""
    return tensor._version


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """On a GPU, in one launch."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))
