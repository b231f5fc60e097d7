"""Layer and RMS norm, fused with the bias, dropout and residual add before and the cast after."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.dropout import unpack_mask


def carried_dtype(residual: Tensor, x: Tensor | None) -> torch.dtype:
    """That of `total`."""
    return residual.dtype if x is None else torch.promote_types(residual.dtype, x.dtype)


@op(sharding="residual: ... _, x: ... _, mask: ... _ -> ... _")
def add_norm(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    *,
    eps: float,
    rms: bool,
    dtypes: list[torch.dtype],
) -> tuple[Tensor, ...]:
    """`total = residual + dropout(x + bias)`, then its norm over the last dimension in each dtype.

    Returns `(total, *normalized)`. `mask` and `keep_scale` come from `dropout_mask`.
    """
    carried = carried_dtype(residual, x)
    compute = at_least_fp32(carried)
    total = residual
    if x is not None:
        branch = x.to(compute) if bias is None else x.to(compute) + bias
        if mask is not None and keep_scale is not None:
            branch = branch * (unpack_mask(mask) * keep_scale)
        total = (residual + branch).to(carried)
    y = total.to(compute)
    y = y if rms else y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    y = y if shift is None else y + shift
    return total, *(y.to(dtype) for dtype in dtypes)
