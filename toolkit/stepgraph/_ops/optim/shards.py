"""One fused update, cut into the pieces that this rank owns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.placement import Shard
from stepgraph._ir.state.encodings import Packed

from .bucket import Bucket, Span
from .rules import Rule, arguments_by_group
from .small_state import state_encodings


@dataclass(frozen=True)
class Segment:
    """The part of one parameter that this rank updates."""

    tensor: int  # the parameter's index among all the op's parameters
    group: int
    start: int  # its place in the parameter
    master: Tensor | Packed
    moments: Sequence[Tensor | Packed]
    copy: Tensor | None
    counted: bool  # this rank adds it to sums over all ranks; others may hold it too


@dataclass(frozen=True)
class Update:
    """The arguments of a fused optimizer op. The lists run over its flat buffers.

    The op also takes `after`: values that must be computed before the state is overwritten.
    """

    context: Context
    rule: Rule
    gradients: Sequence[Bucket]
    masters: Sequence[Tensor]
    moments: Sequence[Sequence[Tensor]]
    copies: Sequence[Tensor | None]
    lr: Tensor
    step: Tensor  # the count of earlier updates; or each parameter's, with -1 to leave it alone
    pending: Tensor | None
    max_norm: float | None
    buffers: Sequence[str]
    shard: Sequence[str | None]  # the axis along which each buffer's update is shared out
    groups: Sequence[Sequence[Any]]  # each a Group
    group_of: Sequence[int]  # for each parameter
    # A row of Settings for each group, in place of the numbers in `groups` and `options`.
    settings: Tensor | None
    options: Mapping[str, Any]  # the other keywords of the rule's op

    @cached_property
    def arguments(self) -> list[dict[str, Any]]:
        return arguments_by_group(self.options, self.groups, self.settings)

    @cached_property
    def factor(self) -> Tensor | None:
        """What the gradients are multiplied by: all buckets have come the same way."""
        factor = self.gradients[0].times(self.pending)
        return None if factor is None else factor.to(self.dtype)  # another bucket's may be wider

    @property
    def dtype(self) -> torch.dtype:
        """That of the state's values, however they are encoded."""
        return self.context.buffers[self.buffers[0]].dtype

    @property
    def width(self) -> str:
        return self.options.get("state", "fp32") if self.dtype == torch.float32 else "fp32"

    def step_of(self, segment: Segment) -> Tensor:
        return self.step[segment.tensor] if self.step.dim() else self.step

    def gradient_spans(self) -> list[Span]:
        """The gradient of each segment."""
        pairs = zip(self.gradients, self.shard, strict=True)
        return [span for bucket, axis in pairs for span in bucket.spans(self.context, axis)]

    def segments(self) -> list[Segment]:
        context, found, first = self.context, [], 0
        for index, (buffer, axis) in enumerate(zip(self.buffers, self.shard, strict=True)):
            members, (master, *moments), copy = context.members(buffer), *self._shards(index)
            counted = context.mesh.is_first_holder((axis, members[0].split_axis))
            for piece in context.pieces(buffer, axis):
                tensor, run = first + piece.member, slice(piece.offset, piece.offset + piece.count)
                segment = Segment(
                    tensor,
                    self.group_of[tensor],
                    piece.start,
                    master[run],
                    [moment[run] for moment in moments],
                    None if copy is None else copy[run],
                    counted,
                )
                found.append(segment)
            first += len(members)
        return found

    def _shards(self, index: int) -> tuple[list[Tensor | Packed], Tensor | None]:
        """This rank's shard of one buffer's masters and moments, and that of their copy."""
        context, buffer, axis = self.context, self.buffers[index], self.shard[index]
        copy = self.copies[index]
        copy = None if copy is None else own_shard(context, buffer, axis, copy)
        encodings = context.buffers[buffer].encoding, *state_encodings(self.width, None)[1:]
        size = context.layout(buffer, axis).shard_size
        return [
            Packed.over(flat, name, size, copy) if name else own_shard(context, buffer, axis, flat)
            for flat, name in zip(
                (self.masters[index], *self.moments[index]), encodings, strict=False
            )
        ], copy

    def spanning(self) -> set[int]:
        return spanning(self.context, self.buffers, self.shard)

    def finish(self, norm: Tensor, skipped: Tensor) -> tuple[Tensor, ...]:
        """Share the new weights, and return the op's results."""
        share_weights(self.context, self.buffers, self.shard, self.masters, self.copies)
        return norm, skipped, *state_of(self.masters, self.moments, self.copies)


def spanning(context: Context, buffers: Sequence[str], shard: Sequence[str | None]) -> set[int]:
    """The parameters that no single rank holds whole. The same on every rank."""
    found, first = set(), 0
    for buffer, axis in zip(buffers, shard, strict=True):
        layout, members = context.layout(buffer, axis), context.members(buffer)
        split = members[0].placements.find(Shard) and context.mesh.size(members[0].split_axis) > 1
        for index, count in enumerate(layout.counts):
            begin, size = layout.offsets[index], layout.shard_size
            if count and (split or begin // size != (begin + count - 1) // size):
                found.add(first + index)
        first += len(members)
    return found


def state_of(masters: Sequence[Any], moments: Sequence[Any], copies: Sequence[Any]) -> list[Any]:
    """The buffers in the order in which the ops return them."""
    return [*masters, *(m for own in moments for m in own), *(c for c in copies if c is not None)]


def share_weights(
    context: Context,
    buffers: Sequence[str],
    shard: Sequence[str | None],
    masters: Sequence[Tensor],
    copies: Sequence[Tensor | None],
) -> None:
    """All-gather what the forward reads: the masters if all ranks keep them, else copies."""
    mesh, works, casts = context.mesh, [], []
    for buffer, axis, master, copy in zip(buffers, shard, masters, copies, strict=True):
        if axis is None or mesh.size(axis) == 1:
            continue
        only_copy = context.buffers[buffer].shard_axis is not None
        whole = copy if only_copy and copy is not None else master
        own, group = own_shard(context, buffer, axis, whole), collectives.process_group(mesh, axis)
        if own is whole:  # it is sharded too, and the next run gathers it
            continue
        works.append(collectives.all_gather_into(whole, own, group=group, async_op=True))
        if copy is not None and not only_copy:
            casts.append((copy, master))
    for work in works:
        work.wait()
    for copy, master in casts:
        copy.copy_(master)


def own_shard(context: Context, buffer: str, axis: str | None, flat: Tensor) -> Tensor:
    """This rank's shard of a tensor laid out as `buffer`, which it holds whole or sharded."""
    layout = context.layout(buffer, axis)
    if flat.numel() == layout.shard_size:
        return flat
    return flat[layout.shard(context.mesh.rank(axis))]
