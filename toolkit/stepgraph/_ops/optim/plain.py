"""The fused optimizers in plain torch, on the same flat shards and collectives as the kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from stepgraph._ir import dispatch
from stepgraph._ir.builtin import is_overflow, squared_norm
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import WORLD
from stepgraph._ir.state.encodings import Packed, unpacked

from .bucket import Span, scaled
from .gradients import clip_factor
from .rules import Direction, descend, squared_norms, trust_ratio
from .shards import Segment, Update
from .small_state import draws

CHUNK = 2**24  # elements; a multiple of any encoding's group


def apply(update: Update) -> tuple[Tensor, Tensor]:
    """Update this rank's shards. Returns the gradient norm, and whether the update was skipped.

    It holds the temporaries of one chunk at a time, so LAMB computes each direction twice. It
    computes in the buffers' declared dtype, even where a comparison stores them narrower.
    """
    mesh, dtype = update.context.mesh, update.dtype
    pairs = zip(update.segments(), update.gradient_spans(), strict=True)
    work = [chunk for pair in pairs for chunk in _chunks(*pair)]
    counted = (scaled(span, update.factor, dtype) for segment, span in work if segment.counted)
    squares = sum(map(squared_norm, counted), update.lr.new_zeros(()))
    norm = all_reduce(squares, mesh, WORLD).sqrt().to(dtype)
    skipped = is_overflow(norm)
    clip = None if update.max_norm is None else clip_factor(norm, update.max_norm)

    def advanced() -> Iterator[tuple[Segment, list[Tensor], Direction]]:
        for segment, span in work:
            old = [unpacked(stored).to(dtype) for stored in (segment.master, *segment.moments)]
            gradient = scaled(span, update.factor, dtype)
            operands = {
                "gradient": gradient if clip is None else gradient * clip,
                "parameter": old[0],
                "moments": old[1:],
                "step": update.step_of(segment),
            }
            given = update.arguments[segment.group] | operands
            yield segment, old, dispatch.apply(update.rule.direction, given)

    ratios = _trust_ratios(update, advanced()) if update.rule.adapts else {}
    for segment, old, direction in advanced():
        rate = update.lr * update.arguments[segment.group]["lr_scale"]
        new = descend(old[0], rate * ratios.get(segment.tensor, 1), direction)
        kept = skipped | (update.step_of(segment) < 0) if update.step.dim() else skipped
        _store(update, segment, [torch.where(kept, *pair) for pair in zip(old, new, strict=True)])
    return norm, skipped


def _chunks(segment: Segment, span: Span) -> Iterator[tuple[Segment, Span]]:
    for start in range(0, span.count, CHUNK):
        run = slice(start, min(start + CHUNK, span.count))
        part = dataclasses.replace(
            segment,
            start=segment.start + start,
            master=segment.master[run],
            moments=[moment[run] for moment in segment.moments],
            copy=None if segment.copy is None else segment.copy[run],
        )
        yield part, Span(span.base, span.start + start, run.stop - start)


def _store(update: Update, segment: Segment, values: list[Tensor]) -> None:
    step = update.step_of(segment)
    bits = None if update.width == "fp32" else draws(step, segment.start, len(values[0]))
    for target, value in zip((segment.master, *segment.moments), values, strict=True):
        target.copy_(value, bits) if isinstance(target, Packed) else target.copy_(value)
    if segment.copy is not None and not isinstance(segment.master, Packed):
        segment.copy.copy_(values[0])


def _trust_ratios(
    update: Update, advanced: Iterable[tuple[Segment, list[Tensor], Direction]]
) -> dict[int, Tensor]:
    """|p| / |u| over whole tensors, by parameter. Those that span ranks share one all-reduce."""
    squares, counted = dict[int, Tensor](), set[int]()
    for segment, (master, *_), (direction, _) in advanced:
        given = update.arguments[segment.group]
        if given["adapt"]:
            found = squared_norms(master, direction, given["norm_dtype"])
            squares[segment.tensor] = squares.get(segment.tensor, 0) + found
            counted |= {segment.tensor} if segment.counted else set()
    if spanning := sorted(update.spanning()):
        nothing = update.lr.new_zeros(2)
        partial = torch.stack([squares[t] if t in counted else nothing for t in spanning])
        whole = all_reduce(partial, update.context.mesh, WORLD)
        squares.update({t: whole[row] for row, t in enumerate(spanning) if t in squares})
    return {tensor: trust_ratio(pair) for tensor, pair in squares.items()}
