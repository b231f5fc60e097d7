"""One fused update, cut into the pieces that this rank owns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stepgraph._ir import collectives
from stepgraph._ir.context import Context
from stepgraph._ir.placement import Shard

from .bucket import Bucket, Span


class Group(NamedTuple):
    """The settings in which parameters can differ."""

    weight_decay: float = 0.0
    lr_scale: float = 1.0
    adapt: bool = True
    norm_dtype: torch.dtype | None = None


@dataclass(frozen=True)
class Rule:
    """The formula, and the settings that all parameters share."""

    name: Literal["lamb", "adam", "adamw", "sgd"]
    betas: Sequence[float] = (0.0, 0.0)  # SGD's momentum is the first
    eps: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class Segment:
    """The part of one parameter that this rank updates."""

    tensor: int  # the parameter's index among all the op's parameters
    group: Group
    master: Span
    moments: Sequence[Span]
    copy: Span | None
    counted: bool  # this rank adds it to sums over all ranks; others may hold it too


@dataclass(frozen=True)
class Update:
    """The arguments of a fused optimizer op. The lists run over its flat buffers."""

    context: Context
    rule: Rule
    gradients: Sequence[Bucket]
    masters: Sequence[Tensor]
    moments: Sequence[Sequence[Tensor]]
    copies: Sequence[Tensor | None]
    lr: Tensor
    step: Tensor
    pending: Tensor | None
    max_norm: float | None
    buffers: Sequence[str]
    shard: Sequence[str | None]  # the axis along which each buffer's update is shared out
    groups: Sequence[Sequence[Any]]
    group_of: Sequence[int]  # for each parameter
    after: Sequence[Tensor] = ()  # values that must be computed before the state is overwritten

    @cached_property
    def factor(self) -> Tensor | None:
        """What the gradients are multiplied by: all buckets have come the same way."""
        return self.gradients[0].times(self.pending)

    def gradient_spans(self) -> list[Span]:
        """The gradient of each segment."""
        pairs = zip(self.gradients, self.shard, strict=True)
        return [span for bucket, axis in pairs for span in bucket.spans(self.context, axis)]

    def segments(self) -> list[Segment]:
        context, found, first = self.context, [], 0
        for index, (buffer, axis) in enumerate(zip(self.buffers, self.shard, strict=True)):
            members, copy = context.members(buffer), self.copies[index]
            master = self._own(index, self.masters[index])
            counted = context.mesh.is_first_holder((axis, members[0].split_axis))
            for piece in context.pieces(buffer, axis):
                tensor, where = first + piece.member, (piece.offset, piece.count)
                segment = Segment(
                    tensor,
                    Group(*self.groups[self.group_of[tensor]]),
                    Span(master, *where),
                    [Span(moment, *where) for moment in self.moments[index]],
                    None if copy is None else Span(self._own(index, copy), *where),
                    counted,
                )
                found.append(segment)
            first += len(members)
        return found

    def spanning(self) -> set[int]:
        """The parameters that no single rank holds whole. The same on every rank."""
        context, found, first = self.context, set(), 0
        for buffer, axis in zip(self.buffers, self.shard, strict=True):
            layout, members = context.layout(buffer, axis), context.members(buffer)
            split = (
                members[0].placements.find(Shard) and context.mesh.size(members[0].split_axis) > 1
            )
            for index, count in enumerate(layout.counts):
                begin, size = layout.offsets[index], layout.shard_size
                if count and (split or begin // size != (begin + count - 1) // size):
                    found.add(first + index)
            first += len(members)
        return found

    def share_weights(self) -> None:
        """All-gather what the forward reads: the masters if all ranks keep them, else copies."""
        mesh, works, casts = self.context.mesh, [], []
        for index, axis in enumerate(self.shard):
            if axis is None or mesh.size(axis) == 1:
                continue
            master, copy = self.masters[index], self.copies[index]
            only_copy = self.context.buffers[self.buffers[index]].shard_axis is not None
            whole = copy if only_copy and copy is not None else master
            group = collectives.process_group(mesh, axis)
            own = self._own(index, whole)
            works.append(collectives.all_gather_into(whole, own, group=group, async_op=True))
            if copy is not None and not only_copy:
                casts.append((copy, master))
        for work in works:
            work.wait()
        for copy, master in casts:
            copy.copy_(master)

    def _own(self, index: int, flat: Tensor) -> Tensor:
        """This rank's shard of a buffer that it holds whole or already sharded."""
        axis = self.shard[index]
        layout = self.context.layout(self.buffers[index], axis)
        if flat.numel() == layout.shard_size:
            return flat
        return flat[layout.shard(self.context.mesh.rank(axis))]
