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
    y = _normalized(total.to(compute), eps, rms)
    y = y if weight is None else y * weight
    y = y if shift is None else y + shift
    return total, *(y.to(dtype) for dtype in dtypes)


def _check_modulated(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
) -> None:
    shape = tuple(residual.shape)
    of_sample = (*shape[:1], *[1] * (len(shape) - 2), *shape[-1:])
    fits = len(shape) > 1 and (x.shape == shape if x is not None else bias is gate is None)
    fits = fits and (bias is None or bias.shape == shape[-1:])
    vectors = (vector for vector in (gate, weight, shift) if vector is not None)
    if not (fits and all(v.shape == (of_sample if v.dim() > 1 else shape[-1:]) for v in vectors)):
        raise ValueError("its operands do not fit together")


@op(
    check=_check_modulated,
    sharding="residual: ... _, x: ... _, gate: ... _, weight: ... _, shift: ... _ -> ... _",
)
def modulated_norm(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    *,
    branch_eps: float | None,
    eps: float | None,
    rms: bool,
    carried: torch.dtype,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """`total = residual + gate * (x + bias)` in `carried`, and `norm(total) * weight + shift`.

    With `branch_eps`, `x + bias` gets an RMS norm before the gate, as in Gemma. Without `eps` the
    total gets none. `gate`, `weight` and `shift` run along the last dimension, and each may have
    its own values for each sample, as in a diffusion transformer: `[batch, 1, ..., width]`.
    """
    compute = at_least_fp32(carried)
    total = residual.to(carried)
    if x is not None:
        branch = x.to(compute) if bias is None else x.to(compute) + bias
        if branch_eps is not None:
            branch = _normalized(branch, branch_eps, True)
        total = (residual + (branch if gate is None else branch * gate)).to(carried)
    y = total.to(compute) if eps is None else _normalized(total.to(compute), eps, rms)
    y = y if weight is None else y * weight
    return total, (y if shift is None else y + shift).to(dtype)


def _normalized(x: Tensor, eps: float, rms: bool) -> Tensor:
    x = x if rms else x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
