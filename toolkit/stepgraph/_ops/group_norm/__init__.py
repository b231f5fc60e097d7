"""Group norm of images, fused with the offsets before it and the activation after it."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.linear import ACTIVATIONS


def _check(
    x: Tensor,
    offset: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    groups: int,
    activation: str | None,
) -> None:
    fits = x.dim() == 4 and groups > 0 and x.shape[1] % groups == 0
    vectors = (vector for vector in (offset, weight, shift) if vector is not None)
    if not (
        fits and all(v.shape == (x.shape[:2] if v.dim() > 1 else x.shape[1:2]) for v in vectors)
    ):
        raise ValueError("its operands do not fit together")
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"it has no activation {activation!r}")


@op(check=_check)
def fused_group_norm(
    x: Tensor,
    offset: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    *,
    groups: int,
    eps: float,
    activation: str | None,
    dtype: torch.dtype,
) -> Tensor:
    """activation(group_norm(x + offset) * weight + shift), in `dtype`.

    Each vector is `[channels]`, or `[batch, channels]` as a diffusion model's time embedding is.
    """
    y = x.to(at_least_fp32(x.dtype))
    y = y if offset is None else y + offset[..., None, None]
    y = F.group_norm(y.contiguous(), groups, eps=eps)
    y = y if weight is None else y * weight[..., None, None]
    y = y if shift is None else y + shift[..., None, None]
    return (ACTIVATIONS[activation](y) if activation else y).to(dtype)
