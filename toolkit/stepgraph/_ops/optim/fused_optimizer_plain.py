"""The fused optimizers in plain torch, on the same flat shards and collectives as the kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.builtin import is_overflow, squared_norm
from stepgraph._ir.collectives import all_reduce
from stepgraph._ir.mesh import WORLD

from .bucket import Span, scaled
from .shards import Segment, Update


def apply(update: Update) -> tuple[Tensor, Tensor]:
    """Update this rank's shards. Returns the gradient norm, and whether the update was skipped."""
    mesh, dtype, segments = update.context.mesh, update.masters[0].dtype, update.segments()
    gradients = [scaled(span, update.factor, dtype) for span in update.gradient_spans()]
    counted = (g for g, segment in zip(gradients, segments, strict=True) if segment.counted)
    squares = sum(map(squared_norm, counted), update.lr.new_zeros(()))
    norm = all_reduce(squares, mesh, WORLD).sqrt().to(dtype)
    skipped = is_overflow(norm)

    def store(span: Span, value: Tensor) -> None:
        span.tensor().copy_(torch.where(skipped, span.tensor(), value.to(span.base.dtype)))

    clip = None
    if update.max_norm is not None:
        clip = (norm.new_full((), update.max_norm) / (norm + 1e-6)).clamp(max=1)
    directions = []
    for segment, gradient in zip(segments, gradients, strict=True):
        direction, moments = _direction(
            update, segment, gradient if clip is None else gradient * clip
        )
        directions.append(direction)
        for span, moment in zip(segment.moments, moments, strict=True):
            store(span, moment)
    ratios = _trust_ratios(update, segments, directions) if update.rule.name == "lamb" else {}
    for segment, direction in zip(segments, directions, strict=True):
        rate = update.lr * segment.group.lr_scale * ratios.get(segment.tensor, 1)
        master = segment.master.tensor() - rate.to(dtype) * direction
        store(segment.master, master)
        if segment.copy:
            store(segment.copy, master)
    return norm, skipped


def _direction(update: Update, segment: Segment, g: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What the learning rate multiplies, and the new moments."""
    rule, (beta1, beta2) = update.rule, update.rule.betas
    decay = segment.group.weight_decay * segment.master.tensor()
    old = [span.tensor() for span in segment.moments]
    if rule.name in ("sgd", "adam"):
        g = g + decay
    if rule.name == "sgd":
        if not old:
            return g, []
        m = beta1 * old[0] + g
        return (g + beta1 * m if rule.nesterov else m), [m]
    m = beta1 * old[0] + (1 - beta1) * g
    v = beta2 * old[1] + (1 - beta2) * (g * g)
    t = (update.step + 1).to(torch.float64)
    m_hat = m * (1 / (1 - beta1**t)).to(g.dtype)
    v_hat = v * (1 / (1 - beta2**t)).to(g.dtype)
    direction = m_hat / (v_hat.sqrt() + rule.eps)
    return (direction if rule.name == "adam" else direction + decay), [m, v]


def _trust_ratios(
    update: Update, segments: list[Segment], directions: list[Tensor]
) -> dict[int, Tensor]:
    """|p| / |u| over whole tensors, by parameter. Those that span ranks share one all-reduce."""
    squares, counted = {}, set()
    for segment, direction in zip(segments, directions, strict=True):
        if segment.group.adapt:
            measured = segment.master.tensor().to(segment.group.norm_dtype or direction.dtype)
            squares[segment.tensor] = torch.stack([squared_norm(measured), squared_norm(direction)])
            counted |= {segment.tensor} if segment.counted else set()
    if spanning := sorted(update.spanning()):
        nothing = update.lr.new_zeros(2)
        partial = torch.stack([squares[t] if t in counted else nothing for t in spanning])
        whole = all_reduce(partial, update.context.mesh, WORLD)
        squares.update({t: whole[row] for row, t in enumerate(spanning) if t in squares})
    norms = {tensor: pair.sqrt() for tensor, pair in squares.items()}
    return {t: torch.where((pair > 0).all(), pair[0] / pair[1], 1) for t, pair in norms.items()}
