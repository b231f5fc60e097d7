"""The fused optimizers in plain torch, on the same flat shards and collectives as the kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir import dispatch
from stepgraph._ir.builtin import is_overflow, squared_norm
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import WORLD

from .bucket import scaled
from .gradients import clip_factor
from .rules import Direction, descend, squared_norms, trust_ratio
from .shards import Segment, Update


def apply(update: Update) -> tuple[Tensor, Tensor]:
    """Update this rank's shards. Returns the gradient norm, and whether the update was skipped."""
    mesh, dtype, segments = update.context.mesh, update.masters[0].dtype, update.segments()
    gradients = [scaled(span, update.factor, dtype) for span in update.gradient_spans()]
    counted = (g for g, segment in zip(gradients, segments, strict=True) if segment.counted)
    squares = sum(map(squared_norm, counted), update.lr.new_zeros(()))
    norm = all_reduce(squares, mesh, WORLD).sqrt().to(dtype)
    skipped = is_overflow(norm)
    if update.max_norm is not None:
        clip = clip_factor(norm, update.max_norm)
        gradients = [gradient * clip for gradient in gradients]
    directions = [_direction(update, *pair) for pair in zip(segments, gradients, strict=True)]
    ratios = _trust_ratios(update, segments, directions) if update.rule.adapts else {}
    for segment, direction in zip(segments, directions, strict=True):
        rate = update.lr * update.arguments[segment.group]["lr_scale"]
        new = descend(segment.master.tensor(), rate * ratios.get(segment.tensor, 1), direction)
        spans = segment.master, *segment.moments, segment.copy
        for span, value in zip(spans, (*new, new[0]), strict=True):
            if span:
                span.tensor().copy_(torch.where(skipped, span.tensor(), value.to(span.base.dtype)))
    return norm, skipped


def _direction(update: Update, segment: Segment, gradient: Tensor) -> Direction:
    operands = {
        "gradient": gradient,
        "parameter": segment.master.tensor(),
        "moments": [span.tensor() for span in segment.moments],
        "step": update.step,
    }
    return dispatch.apply(update.rule.direction, update.arguments[segment.group] | operands)


def _trust_ratios(
    update: Update, segments: list[Segment], directions: list[Direction]
) -> dict[int, Tensor]:
    """|p| / |u| over whole tensors, by parameter. Those that span ranks share one all-reduce."""
    squares, counted = {}, set()
    for segment, (direction, _) in zip(segments, directions, strict=True):
        given, master = update.arguments[segment.group], segment.master.tensor()
        if given["adapt"]:
            squares[segment.tensor] = squared_norms(master, direction, given["norm_dtype"])
            counted |= {segment.tensor} if segment.counted else set()
    if spanning := sorted(update.spanning()):
        nothing = update.lr.new_zeros(2)
        partial = torch.stack([squares[t] if t in counted else nothing for t in spanning])
        whole = all_reduce(partial, update.context.mesh, WORLD)
        squares.update({t: whole[row] for row, t in enumerate(spanning) if t in squares})
    return {tensor: trust_ratio(pair) for tensor, pair in squares.items()}
