"""The ops that gradient passes insert, one for each gradient. FuseOptimizer knows them all."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.builtin import is_overflow
from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import DATA


@op()
def scale(gradient: Tensor, factor: Tensor) -> Tensor:
    return gradient * factor.to(gradient.dtype)


@op()
def zero_if_weightless(cotangent: Tensor, weight: Tensor) -> Tensor:
    """A mean over no tokens divides by zero. Its run adds nothing, rather than NaN, to a merge."""
    return torch.where((weight == 0) & ~cotangent.isfinite(), 0, cotangent)


@op()
def accumulate(gradient: Tensor, total: Tensor) -> Tensor:
    return total + gradient


@op()
def all_reduce(context: Context, gradient: Tensor, axis: str, mean: bool) -> Tensor:
    """The sum along `axis`. A mean divides by the number of data ranks, whatever the axis."""
    ranks = context.mesh.size(DATA)
    share = gradient * (1 / ranks) if mean and ranks > 1 else gradient
    return collectives.all_reduce(share, context.mesh, axis)


@op()
def clip_factor(norm: Tensor, max_norm: float | None) -> Tensor:
    """min(1, max_norm / (norm + 1e-6)); NaN after an overflow, so that clipping cannot hide one."""
    factor = torch.ones_like(norm)
    if max_norm is not None:
        factor = (norm.new_full((), max_norm) / (norm + 1e-6)).clamp(max=1)
    return torch.where(is_overflow(norm), torch.nan, factor)


@op()
def next_loss_scale(
    loss_scale: Tensor, good_updates: Tensor, skipped: Tensor, growth_interval: int
) -> tuple[Tensor, Tensor]:
    """Halve after a skip, down to 1; double after `growth_interval` good updates in a row."""
    streak = torch.where(skipped, 0, good_updates + 1)
    grows = streak >= growth_interval
    grown = torch.where(grows & (loss_scale * 2).isfinite(), loss_scale * 2, loss_scale)
    shrunk = torch.maximum(loss_scale / 2, loss_scale.clamp(max=1))
    return torch.where(skipped, shrunk, grown), torch.where(grows, 0, streak)
