"""Casts that mixed precision needs besides the plain one."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.op import op


def safe_limit(dtype: torch.dtype) -> float:
    """The largest magnitude for a mask value: half the range, so that scores can be added to it."""
    return torch.finfo(dtype).max / 2


@op(sharding="x: ... -> ...")
def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast, keeping finite values finite: a mask of -1e9 must not become -inf in fp16."""
    limit = safe_limit(dtype)
    return torch.where(x.isinf(), x, x.clamp(-limit, limit)).to(dtype)
