"""Where a tensor lies on the ranks: one placement for each axis of the mesh, as in DTensor.

Along an axis that has none it is replicated: every rank holds the same. Placements compose in the
order Shard or OnRank, then FlatShard, so a weight that is cut by heads along `tensor` can have that
part sharded along `data`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """Index i of dimension `dim` belongs to rank (i // block) % ranks. Zeros pad the last parts.

    With H heads of width d on T ranks, a QKV projection laid out [head, 3, d] has the block 3Hd/T,
    one laid out [3, head, d] has Hd/T, and a dimension [batch * head] has H/T.

    With `sections`, the dimension is several runs, each of which the ranks share out evenly; these
    are one rank's shares, and add up to its one block. All of Q, then G key and G value heads, has
    the sections (Hd/T, Gd/T, Gd/T).
    """

    dim: int
    block: int
    length: int | None = None  # of the whole dimension, where only a part's type is known
    sections: tuple[int, ...] = ()

    def part(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        """It reads no other rank's elements, which matters where `whole` is a mapped file."""
        dim, block, length = self.dim, self.block, whole.shape[self.dim]
        if self.sections:
            runs = whole.split([ranks * share for share in self.sections], dim)
            return torch.cat([run.chunk(ranks, dim)[rank] for run in runs], dim)
        rounds, rest = length // (block * ranks), length % (block * ranks)
        even = whole.narrow(dim, 0, length - rest) if rest else whole
        own = (
            even.unflatten(dim, (rounds, ranks, block)).select(dim + 1, rank).flatten(dim, dim + 1)
        )
        if not rest:
            return own
        start, stop = (min(length - rest + index * block, length) for index in (rank, rank + 1))
        padding = whole.new_zeros(*whole.shape[:dim], block - stop + start, *whole.shape[dim + 1 :])
        return torch.cat([own, whole.narrow(dim, start, stop - start), padding], dim)

    def whole(self, parts: Tensor) -> Tensor:
        """From every rank's part, stacked."""
        dim, block = self.dim, self.block
        if self.sections:
            runs = parts.split(list(self.sections), dim + 1)
            return torch.cat([run.movedim(0, dim).flatten(dim, dim + 1) for run in runs], dim)
        blocks = parts.unflatten(dim + 1, (parts.shape[dim + 1] // block, block))
        joined = blocks.movedim(0, dim + 1).flatten(dim, dim + 2)
        return joined if self.length is None else joined.narrow(dim, 0, self.length)

    def __str__(self) -> str:
        return f"shard({self.dim})"


@dataclass(frozen=True)
class FlatShard:
    """Each rank holds an even run of the padded elements, whichever tensors they belong to (ZeRO).

    Only a flat buffer declares it, and its members lie as it does. FlatLayout has the arithmetic.
    """

    def __str__(self) -> str:
        return "flat_shard"


@dataclass(frozen=True)
class OnRank:
    """The tensor is whole on one rank. `names` are those of its type that the ranks hold, in order.

    The graph is the same on all ranks, so it knows them all by the first name. No op reads the
    others, but all else treats them as it does any variable.
    """

    names: tuple[str, ...]
    rank: int

    def whole(self, parts: Tensor) -> Tensor:
        """From what every rank holds under the graph's name for it, stacked."""
        return parts[self.rank]

    def __str__(self) -> str:
        return f"on_rank({self.rank}, as {self.names[0]})"


@dataclass(frozen=True)
class Partial:
    """Each rank holds a term of a sum that is yet to be reduced."""

    def __str__(self) -> str:
        return "partial"


@dataclass(frozen=True)
class Varying:
    """Each rank has a value of its own, as of batch norm's statistics. Inferred, never declared."""

    def __str__(self) -> str:
        return "varying"


Placement = Shard | FlatShard | OnRank | Partial | Varying
_P = TypeVar("_P", bound=Placement)


class Placements(Mapping[str, Placement]):
    """By axis. It cannot be changed; `|` gives another."""

    def __init__(self, by_axis: Mapping[str, Placement] | None = None) -> None:
        self._by_axis = dict(by_axis or {})

    def find(self, kind: type[_P]) -> _P | None:
        for placement in self._by_axis.values():
            if isinstance(placement, kind):
                return placement
        return None

    def axis_of(self, *kinds: type[Placement]) -> str | None:
        """The axis that has a placement of one of these kinds."""
        return next((a for a, found in self._by_axis.items() if isinstance(found, kinds)), None)

    def only(self, *kinds: type[Placement]) -> Placements:
        return Placements({a: found for a, found in self.items() if isinstance(found, kinds)})

    def __or__(self, other: Mapping[str, Placement]) -> Placements:
        return Placements({**self, **other})

    def __getitem__(self, axis: str) -> Placement:
        return self._by_axis[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_axis)

    def __len__(self) -> int:
        return len(self._by_axis)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(self._by_axis)

    def __str__(self) -> str:
        return " ".join(f"{axis}={placement}" for axis, placement in self.items())


REPLICATED = Placements()
