"""How ranks are arranged along named axes.

Ranks form a grid of `data` x `tensor`, with tensor ranks adjacent. Any other axis that a program
declares (`expert`, `node`) is a run of consecutive data ranks, and `NAME_replica` joins the ranks
that hold the same place in each run. `world` is everyone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

DATA, TENSOR, WORLD = "data", "tensor", "world"
EXPERT = "expert"  # the data ranks that hold one copy of a mixture's experts between them
NODE = "node"  # the data ranks that share out one copy of the optimizer's state
_REPLICA = "_replica"


def replica_axis(axis: str) -> str:
    """The axis that, together with `axis`, spans the data ranks."""
    return axis.removesuffix(_REPLICA) if axis.endswith(_REPLICA) else axis + _REPLICA


def data_axis(split_axis: str | None) -> str:
    """The axis of the ranks that hold the same part of a tensor, and see different data."""
    return DATA if split_axis in (None, TENSOR) else replica_axis(str(split_axis))


@dataclass(frozen=True)
class Mesh:
    """One rank's place in the grid. `groups` names the process group of each axis longer than 1."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    world_size: int = 1
    world_rank: int = 0
    groups: Mapping[str, str] = field(default_factory=dict)

    @property
    def axes(self) -> list[str]:
        inner = [axis for axis in self.sizes if axis != TENSOR]
        return [WORLD, DATA, TENSOR, *inner, *map(replica_axis, inner)]

    def size(self, axis: str | None) -> int:
        return self._stride_and_size(axis)[1]

    def rank(self, axis: str | None) -> int:
        stride, size = self._stride_and_size(axis)
        return self.world_rank // stride % size

    def at(self, world_rank: int) -> Mesh:
        """Another rank's place."""
        return dataclasses.replace(self, world_rank=world_rank)

    def peers(self, *axes: str) -> list[int]:
        """The world ranks whose places differ from this one's only along `axes`, in order."""
        found = [self.world_rank]
        for axis in axes:
            stride, size = self._stride_and_size(axis)
            steps = [(index - self.rank(axis)) * stride for index in range(size)]
            found = [rank + step for rank in found for step in steps]
        return sorted(found)

    def holders(self, cut_along: Collection[str | None]) -> list[int]:
        """The world ranks that hold the same piece as this one of a tensor cut that way."""
        strides = [self._stride_and_size(axis) for axis in cut_along]
        return [
            rank
            for rank in range(self.world_size)
            if all(rank // s % n == self.world_rank // s % n for s, n in strides)
        ]

    def is_first_holder(self, cut_along: Collection[str | None]) -> bool:
        """Whether this rank is the first of those that hold its piece of a tensor cut that way.

        Summing over all ranks what first holders contribute counts every element once.
        """
        strides = [self._stride_and_size(axis) for axis in set(cut_along)]
        return self.world_rank == sum(self.world_rank // s % n * s for s, n in strides)

    def _stride_and_size(self, axis: str | None) -> tuple[int, int]:
        if axis is None:
            return 1, 1
        tensor = self.sizes.get(TENSOR, 1)
        data = self.world_size // tensor
        if axis in (WORLD, TENSOR, DATA):
            return {WORLD: (1, self.world_size), TENSOR: (1, tensor), DATA: (tensor, data)}[axis]
        run = min(self.sizes[axis.removesuffix(_REPLICA)], data)
        return (tensor * run, data // run) if axis.endswith(_REPLICA) else (tensor, run)
