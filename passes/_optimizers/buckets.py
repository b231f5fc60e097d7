"""Sorts the trained parameters into the flat buffers of the fused optimizer."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch.fx import Node

from stepgraph.ir import Draft, FlatBuffer, FlatShard, Placements, is_item, operand
from stepgraph.ops import grad

# A bucket of whole tensors has this many, whatever their size, so that most counts of ranks
# share it out evenly.
_WHOLE_TENSORS = 16
_FEW = 4  # a bucket that is less full, as with a norm's weights, goes on filling past large tensors


@dataclass(frozen=True)
class Treatment:
    """What parameters must have in common to share a bucket."""

    kind: Hashable  # of their update
    dtype: torch.dtype
    copy_dtype: torch.dtype | None  # of the half-precision copy
    whole_master: bool  # something reads the master, so every rank keeps it whole
    reduce_axis: str
    split_axis: str | None
    shard_axis: str | None
    form: Hashable  # their shape and memory order, if the update needs whole tensors
    encodings: tuple[str | None, ...]  # of the master and of the moments, if the state is small


@dataclass
class BucketPlan:
    name: str
    treatment: Treatment
    members: list[str] = field(default_factory=list)
    count: int = 0

    def declare(
        self,
        draft: Draft,
        suffix: str,
        *,
        sharded: bool,
        dtype: torch.dtype | None = None,
        encoding: str | None = None,
    ) -> Node:
        """Declare the buffer that holds `MEMBER + suffix` of each member, and read it."""
        members = tuple(member + suffix for member in self.members)
        axis = self.treatment.shard_axis if sharded else None
        placements = Placements({axis: FlatShard()} if axis else {})
        dtype, whole = dtype or self.treatment.dtype, self.treatment.form is not None
        buffer = FlatBuffer(self.name + suffix, dtype, members, placements, whole, encoding)
        draft.body.buffers[buffer.name] = buffer
        return draft.placeholder(buffer.name)


def plan_buckets(
    draft: Draft, treatments: dict[str, Treatment], gradients: dict[str, Node], capacity: int
) -> list[BucketPlan]:
    """Buckets of about `capacity` elements, filled in the order the backward produces gradients."""
    position = {node: index for index, node in enumerate(draft.step.nodes)}
    buckets: list[BucketPlan] = []
    filling: dict[Treatment, BucketPlan] = {}
    names = sorted(gradients, key=lambda name: position[gradients[name]])
    for (treatment, _), run in groupby(
        names, lambda n: (treatments[n], (not treatments[n].form and _join_of(gradients[n])) or n)
    ):
        members = list(run)
        count = sum(draft.variable(name).type.numel() for name in members)
        bucket = filling.pop(treatment, None)
        room = capacity if treatment.form is None else _WHOLE_TENSORS * count
        # A tensor that fills a bucket by itself would hold back the gradients before it.
        if bucket is None or (count >= room and bucket.count):
            if bucket and bucket.count * _FEW < room:
                filling[treatment] = bucket
            bucket = BucketPlan("", treatment)
            buckets.append(bucket)
        bucket.members += members
        bucket.count += count
        if bucket.count < room:
            filling[treatment] = bucket
    buckets.sort(key=lambda bucket: position[gradients[bucket.members[-1]]])
    for index, bucket in enumerate(buckets):
        bucket.name = f"@flat{index}"
    return buckets


def _join_of(gradient: Node) -> Node | None:
    """The cat that this is a gradient of. Its weights stay together, so that it can be a view."""
    if not (is_item(gradient) and operand(gradient).target is grad):
        return None
    forward = operand(operand(gradient))
    return forward if forward.target is torch.ops.aten.cat.default else None
