"""What runs in place of the ops whose kernels in torch are wrong or missing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .batch_norm import normalize_in_standard_layout
from .pooling import AVERAGE_POOLS, pool_padded_apart

aten = torch.ops.aten


def _lstm_with_given_shapes(lstm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On fakes, torch 2.11 gives the last states a dimension too many."""
    states, *last = lstm(*args, **kwargs)
    return states, *(new.reshape(old.shape) for new, old in zip(last, args[1], strict=True))


def _widened(op: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """For an op that has no kernel for half precision."""
    return op(x.float() if x.itemsize == 2 else x, *args, **kwargs).to(x.dtype)


_BATCH_NORMS = (
    aten.batch_norm.default,
    aten.instance_norm.default,
    aten.native_batch_norm_backward.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
)

# By the op, and the type of its first argument's device. Each is called with the op first.
MENDS: dict[Any, dict[str, Callable[..., Any]]] = {
    aten.lstm.input: dict.fromkeys(("cpu", "cuda", "meta"), _lstm_with_given_shapes),
    aten.avg_pool3d.default: {"cpu": _widened},
    **{norm: {"cpu": normalize_in_standard_layout} for norm in _BATCH_NORMS},
    **{pool: {"cuda": pool_padded_apart} for pool in AVERAGE_POOLS},
}
