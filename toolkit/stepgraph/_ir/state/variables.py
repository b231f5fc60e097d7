"""A program's state: named variables, and the flat buffers that hold some of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import accumulate

import torch

from stepgraph._ir.parallel.mesh import data_axis
from stepgraph._ir.parallel.placement import (
    REPLICATED,
    FlatShard,
    OnRank,
    Partial,
    Placements,
    Shard,
)
from stepgraph._ir.types import TensorType, dtype_name

from .quantization import Quantization

LEARNING_RATE, UPDATE_COUNT, LOSS_SCALE = "@lr", "@step", "@loss_scale"
OWN_COUNTS = "@steps"  # of the updates of each parameter that only some runs give a gradient
GRAD_NORM, SKIPPED = "@grad_norm", "@skipped"


def gradient_name(name: str) -> str:
    return f"{name}@GRAD"


def copy_name(name: str, dtype: torch.dtype) -> str:
    """That of a variable's, or a flat buffer's, copy in another dtype."""
    return f"{name}@{dtype_name(dtype)}"


class Kind(Enum):
    PARAMETER = "param"
    BUFFER = "buffer"
    CONSTANT = "const"  # never assigned, and private to its program
    STATE = "state"  # added by a pass
    WINDOW = "window"  # a partial sum of the current merge window; zero after each update
    REPORT = "report"  # says what the latest updates did; no result depends on it
    COPY = "copy"  # its source in another dtype; refreshed whenever the source is assigned


@dataclass(frozen=True)
class Variable:
    """One logical tensor of state. Its type is that of the part which one rank's graph sees."""

    name: str
    type: TensorType
    kind: Kind
    trainable: bool = False
    # Its names in the model's state_dict: several if tied, none if it is not saved there.
    keys: tuple[str, ...] = ()
    # The dtype in the model, where the program keeps an fp32 master instead.
    model_dtype: torch.dtype | None = None
    # Without a stored value, it starts as the variable `source`, or else filled with `fill`.
    source: str | None = None
    fill: float = 0.0
    placements: Placements = REPLICATED
    order: tuple[int, ...] | None = None  # its dimensions from slowest to fastest in memory
    quantization: Quantization | None = None  # of a parameter that is held only as such a copy

    @property
    def graph_name(self) -> str:
        """The name by which the graph knows it."""
        if self.quantization:
            return self.quantization.name_for(self.name)
        placed = self.placements.find(OnRank)
        return placed.names[0] if placed else self.name

    @property
    def in_graph(self) -> bool:
        return self.graph_name == self.name

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape = list(self.type.shape_at({}))
        if (shard := self.placements.find(Shard)) and shard.length is not None:
            shape[shard.dim] = shard.length
        return tuple(shape)

    @property
    def split_axis(self) -> str | None:
        """The axis along which ranks hold different things under the graph's name for it."""
        return self.placements.axis_of(Shard, OnRank)

    def as_partial(self) -> Variable:
        """It as a sum to which each of the ranks that see different data holds its own term."""
        placements = self.placements | {data_axis(self.split_axis): Partial()}
        return dataclasses.replace(self, placements=placements)


@dataclass(frozen=True)
class FlatBuffer:
    """Variables of one dtype, stored end to end."""

    name: str
    dtype: torch.dtype
    members: tuple[str, ...]
    placements: Placements = REPLICATED
    whole: bool = False  # its members are of one size, and shards are cut only between them
    encoding: str | None = None  # of ENCODINGS: its memory is then bytes, and only ops can read it

    @property
    def shard_axis(self) -> str | None:
        return self.placements.axis_of(FlatShard)


ALIGNMENT = 64  # elements: 128 bytes of half precision


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Piece:
    """The part of one member that lies in one shard."""

    member: int  # its index among the members
    start: int  # where the piece starts in the member
    offset: int  # where it starts in the shard
    count: int


@dataclass(frozen=True)
class FlatLayout:
    """Where tensors lie in a flat buffer cut into `shards`. Padding is zero, and stays so."""

    counts: Sequence[int]
    shards: int
    ranks: int  # the size is padded so that it could be cut for this many, a multiple of `shards`
    whole: bool = False

    @property
    def unit(self) -> int:
        """The size of every shard is a multiple of this."""
        return max(self.offsets[1], ALIGNMENT) if self.whole else ALIGNMENT

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(round_up(count, ALIGNMENT) for count in self.counts)]

    @property
    def shard_size(self) -> int:
        return round_up(self.offsets[-1], self.unit * self.ranks) // self.shards

    @property
    def size(self) -> int:
        return self.shard_size * self.shards

    def shard(self, rank: int) -> slice:
        return slice(rank * self.shard_size, (rank + 1) * self.shard_size)

    def pieces(self, rank: int) -> list[Piece]:
        shard = self.shard(rank)
        found = []
        for member, count in enumerate(self.counts):
            offset = self.offsets[member]
            begin, end = max(offset, shard.start), min(offset + count, shard.stop)
            if begin < end:
                found.append(Piece(member, begin - offset, begin - shard.start, end - begin))
        return found


def sizes_of(
    state: Mapping[str, torch.Tensor], buffers: Mapping[str, FlatBuffer]
) -> dict[str, int]:
    """The bytes of each tensor that has memory of its own, which a buffer's member has not."""
    members = {member for buffer in buffers.values() for member in buffer.members}
    return {name: x.nbytes for name, x in state.items() if name not in members}


def flatten(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """The elements in the order in which a variable stores them."""
    return (tensor.permute(*order) if order else tensor).contiguous().view(-1)


def unflatten(flat: torch.Tensor, variable: Variable) -> torch.Tensor:
    """The view of stored elements that has the variable's shape."""
    shape, order = variable.type.shape_at({}), variable.order
    if not order:
        return flat.view(shape)
    return flat.view([shape[dim] for dim in order]).permute(*map(order.index, range(len(order))))
