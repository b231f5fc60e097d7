"""On a CPU, the gradient of torch's batch norm depends on how its tensors lie in memory.

A size of 1 can hide a channels-last layout from it, so that it reads the input or the cotangent in
the wrong order. And where their layouts are not its usual ones, it computes in the input's dtype,
which in half precision biases each channel. Passes choose layouts, so neither may reach it.
Its decomposition also rounds the saved mean and deviation to the input's dtype there.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

TRAINING_NORMS = (
    torch.ops.aten._native_batch_norm_legit.no_stats,
    torch.ops.aten._native_batch_norm_legit_functional.default,
)


def _layout_matters(x: Tensor) -> bool:
    has_one = any(type(size) is int and size == 1 for size in x.shape)  # no guard on a symbol
    return x.element_size() == 2 or (x.dim() > 3 and has_one)


def normalize_in_standard_layout(norm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`norm` may be the backward itself, which a derivative inside the loss calls."""
    if not _layout_matters(args[0]):
        return norm(*args, **kwargs)
    results = norm(*map(_laid_out, args), **kwargs)
    return _laid_out(results) if isinstance(results, Tensor) else tuple(map(_laid_out, results))


def with_wide_statistics(decomposition: Any, x: Tensor, /, *args: Any) -> Any:
    y, *statistics = decomposition(x.float() if x.element_size() == 2 else x, *args)
    return y.to(x.dtype), *statistics


def _laid_out(x: Any) -> Any:
    """Its backward does the same to the cotangent."""
    return x.reshape(-1).view(x.shape) if isinstance(x, Tensor) and x.dim() > 1 else x
