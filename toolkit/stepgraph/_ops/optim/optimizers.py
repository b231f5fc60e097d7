"""The unfused updates, one op for each parameter. They are the baseline of the fused ones.

Each takes `(gradient, parameter, moments, lr, step)` and returns the new parameter and moments.
`step` counts the updates applied before this one. The fused kernels round as these lines do.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ir.builtin import squared_norm
from stepgraph._ir.collectives import all_reduce
from stepgraph._ir.context import Context
from stepgraph._ir.op import op


def _adam_direction(
    g: Tensor, moments: Sequence[Tensor], step: Tensor, betas: Sequence[float], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    m = betas[0] * moments[0] + (1 - betas[0]) * g
    v = betas[1] * moments[1] + (1 - betas[1]) * (g * g)
    t = (step + 1).to(torch.float64)
    unbias_m, unbias_v = ((1 / (1 - beta**t)).to(g.dtype) for beta in betas)
    return (m * unbias_m) / ((v * unbias_v).sqrt() + eps), m, v


@op()
def lamb(
    context: Context,
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    lr: Tensor,
    step: Tensor,
    *,
    betas: Sequence[float],
    eps: float,
    weight_decay: float = 0.0,
    lr_scale: float = 1.0,
    adapt: bool = True,
    norm_dtype: torch.dtype | None = None,
    axis: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """You et al. 2019. `norm_dtype` rounds p for its norm; `axis` splits the tensor over ranks.

    u = m_hat / (sqrt(v_hat) + eps) + weight_decay * p
    p -= lr * r * u,  with r = |p| / |u|, or 1 if either norm is 0
    """
    direction, m, v = _adam_direction(gradient, moments, step, betas, eps)
    update = direction + weight_decay * parameter
    rate = lr * lr_scale
    if adapt:
        measured = parameter.to(norm_dtype or parameter.dtype)
        squares = torch.stack([squared_norm(measured), squared_norm(update)])
        p_norm, u_norm = all_reduce(squares, context.mesh, axis).sqrt().unbind()
        rate = rate * torch.where((p_norm > 0) & (u_norm > 0), p_norm / u_norm, 1)
    return parameter - rate.to(parameter.dtype) * update, m, v


@op()
def adam(
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    lr: Tensor,
    step: Tensor,
    *,
    betas: Sequence[float],
    eps: float,
    decoupled: bool,
    weight_decay: float = 0.0,
    lr_scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Kingma and Ba 2015, with the decay in the gradient, or `decoupled` from it as in AdamW."""
    decay = weight_decay * parameter
    direction, m, v = _adam_direction(
        gradient if decoupled else gradient + decay, moments, step, betas, eps
    )
    update = direction + decay if decoupled else direction
    return parameter - (lr * lr_scale).to(parameter.dtype) * update, m, v


@op()
def sgd(
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    lr: Tensor,
    step: Tensor,
    *,
    momentum: float,
    nesterov: bool,
    weight_decay: float = 0.0,
    lr_scale: float = 1.0,
) -> tuple[Tensor, ...]:
    """torch.optim.SGD without dampening. `moments` holds the momentum, or nothing."""
    update = gradient + weight_decay * parameter
    moments = [momentum * m + update for m in moments]
    if moments:
        update = update + momentum * moments[0] if nesterov else moments[0]
    return parameter - (lr * lr_scale).to(parameter.dtype) * update, *moments
