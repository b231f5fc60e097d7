"""Embedding and cross-entropy over a vocabulary of which each tensor rank holds one run.

Rank r has the entries from r * block on, where block is the size of its part. Padding past the
vocabulary's `length` never reaches a result, and its gradient is zero.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import Indices, op
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import TENSOR, Mesh
from stepgraph._ir.types import at_least_fp32

from .tensor_parallel import leave_region, own_part

_NO_REDUCTION, _MEAN = 0, 1  # as ATen numbers them


def _located(ids: Tensor, length: int, block: int, mesh: Mesh) -> tuple[Tensor, Tensor]:
    """Each id's place in its owner's part, and whether this rank is that owner.

    An id outside the vocabulary gets a place outside the part, and so fails on every rank.
    """
    place = torch.where((ids >= 0) & (ids < length), ids % block, block)
    return place, ids // block == mesh.rank(TENSOR)


@op(indices=Indices("indices", "length"))
def sharded_embedding(
    context: Context, weight: Tensor, indices: Tensor, padding_idx: int, length: int
) -> Tensor:
    """This rank's term of the lookup: its own rows, and zeros for the other ranks'."""
    mesh, block = context.mesh, weight.shape[0]
    place, owned = _located(indices, length, block, mesh)
    owns_padding = padding_idx >= 0 and padding_idx // block == mesh.rank(TENSOR)
    rows = F.embedding(place, weight, padding_idx % block if owns_padding else None)
    return rows.where(owned.unsqueeze(-1), 0)


class _RowStatistics(torch.autograd.Function):
    """Of each whole row of logits: its logsumexp, and its target's logit.

    The forward exchanges three numbers a row, once. The backward, softmax and one-hot, is local.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, place: Tensor, owned: Tensor, mesh: Mesh) -> Any:
        x = logits.to(at_least_fp32(logits.dtype))
        top = x.amax(-1).clamp(min=torch.finfo(x.dtype).min)  # a part may be all -inf
        mass = (x - top.unsqueeze(-1)).exp().sum(-1)
        picked = x.gather(-1, place.unsqueeze(-1)).squeeze(-1).where(owned, 0)
        gathered = collectives.all_gather(torch.stack([top, mass, picked]), mesh, TENSOR)
        tops, masses, picks = gathered.unbind(1)
        top = tops.amax(0)
        log_total = top + (masses * (tops - top).exp()).sum(0).log()
        ctx.save_for_backward(logits, place.where(owned, -1), log_total)
        return log_total, picks.sum(0)

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_picked: Tensor) -> Any:
        logits, place, log_total = ctx.saved_tensors
        softmax = (logits - log_total.unsqueeze(-1)).exp()
        hot = torch.arange(logits.shape[-1], device=logits.device) == place.unsqueeze(-1)
        gradient = softmax * of_total.unsqueeze(-1) + hot * of_picked.unsqueeze(-1)
        return gradient.to(logits.dtype), None, None, None


@op(indices=Indices("target", "length", ignored="ignore_index"), precision="full")
def sharded_cross_entropy(
    context: Context,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
    length: int,
) -> Tensor:
    """`cross_entropy` with class indices, from a part of the classes. All ranks get the result."""
    mesh = context.mesh
    x = logits.movedim(min(1, logits.dim() - 1), -1)
    block, wide = x.shape[-1], at_least_fp32(x.dtype)
    counted = target != ignore_index
    target = target.long().where(counted, 0)
    weight = x.new_ones(length, dtype=wide) if weight is None else weight.to(wide)
    row_weight = weight.index_select(0, target.flatten()).view_as(target)
    real = torch.arange(block, device=x.device) < length - block * mesh.rank(TENSOR)
    masked = x if block * (mesh.rank(TENSOR) + 1) <= length else x.where(real, -math.inf)
    log_total, picked = _RowStatistics.apply(masked, *_located(target, length, block, mesh), mesh)
    losses: Tensor = row_weight * (log_total - picked)
    if label_smoothing:
        weighted = leave_region(context, (x * own_part(weight, mesh, 0, block)).sum(-1))
        uniform = (weight.sum() * log_total - weighted) / length
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    losses = losses.where(counted, 0)
    if reduction != _NO_REDUCTION:
        losses = losses.sum() / (row_weight.where(counted, 0).sum() if reduction == _MEAN else 1)
    return losses.to(logits.dtype)
