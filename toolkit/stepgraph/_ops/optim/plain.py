"""The fused optimizers in plain torch, on the same flat shards and collectives as the kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from stepgraph._ir import dispatch
from stepgraph._ir.builtin import is_overflow, squared_norm
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import WORLD
from stepgraph._ir.state.encodings import Packed, unpacked

from .bucket import scaled
from .gradients import clip_factor
from .rules import Direction, descend, squared_norms, trust_ratio
from .shards import Segment, Update
from .small_state import draws


def apply(update: Update) -> tuple[Tensor, Tensor]:
    """Update this rank's shards. Returns the gradient norm, and whether the update was skipped.

    It holds the temporaries of one tensor at a time, so LAMB computes each direction twice.
    """
    mesh, dtype = update.context.mesh, update.dtype
    work = list(zip(update.segments(), update.gradient_spans(), strict=True))
    counted = (scaled(span, update.factor, dtype) for segment, span in work if segment.counted)
    squares = sum(map(squared_norm, counted), update.lr.new_zeros(()))
    norm = all_reduce(squares, mesh, WORLD).sqrt().to(dtype)
    skipped = is_overflow(norm)
    clip = None if update.max_norm is None else clip_factor(norm, update.max_norm)

    def advanced() -> Iterator[tuple[Segment, list[Tensor], Direction]]:
        for segment, span in work:
            old = [unpacked(stored) for stored in (segment.master, *segment.moments)]
            gradient = scaled(span, update.factor, dtype)
            operands = {
                "gradient": gradient if clip is None else gradient * clip,
                "parameter": old[0],
                "moments": old[1:],
                "step": update.step,
            }
            given = update.arguments[segment.group] | operands
            yield segment, old, dispatch.apply(update.rule.direction, given)

    ratios = _trust_ratios(update, advanced()) if update.rule.adapts else {}
    for segment, old, direction in advanced():
        rate = update.lr * update.arguments[segment.group]["lr_scale"]
        new = descend(old[0], rate * ratios.get(segment.tensor, 1), direction)
        _store(
            update, segment, [torch.where(skipped, *pair) for pair in zip(old, new, strict=True)]
        )
    return norm, skipped


def _store(update: Update, segment: Segment, values: list[Tensor]) -> None:
    bits = None if update.width == "fp32" else draws(update.step, segment.start, len(values[0]))
    for target, value in zip((segment.master, *segment.moments), values, strict=True):
        target.copy_(value, bits) if isinstance(target, Packed) else target.copy_(value)
    if segment.copy is not None and not isinstance(segment.master, Packed):
        segment.copy.copy_(values[0])


def _trust_ratios(
    update: Update, advanced: Iterable[tuple[Segment, list[Tensor], Direction]]
) -> dict[int, Tensor]:
    """|p| / |u| over whole tensors, by parameter. Those that span ranks share one all-reduce."""
    squares, counted = {}, set()
    for segment, (master, *_), (direction, _) in advanced:
        given = update.arguments[segment.group]
        if given["adapt"]:
            squares[segment.tensor] = squared_norms(master, direction, given["norm_dtype"])
            counted |= {segment.tensor} if segment.counted else set()
    if spanning := sorted(update.spanning()):
        nothing = update.lr.new_zeros(2)
        partial = torch.stack([squares[t] if t in counted else nothing for t in spanning])
        whole = all_reduce(partial, update.context.mesh, WORLD)
        squares.update({t: whole[row] for row, t in enumerate(spanning) if t in squares})
    return {tensor: trust_ratio(pair) for tensor, pair in squares.items()}
