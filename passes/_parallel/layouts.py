"""How a value is cut among the tensor ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch.fx import Node

from stepgraph.ir import Dim, Inference, Shard, arguments, operand, value_type

Needs = dict[Node, Shard | None]  # of each input; None is the whole of it


class Blocked(Exception):
    """`node` cannot work on parts. `uneven` if another number of ranks might do."""

    def __init__(self, node: Node, reason: str, *, uneven: bool = False) -> None:
        self.node, self.reason, self.uneven = node, reason, uneven


def shape_of(node: Node) -> tuple[Dim, ...]:
    """An op with several results is known by its first; all of them share one layout."""
    found = value_type(node)
    first = found[0] if isinstance(found, tuple) else found
    return first.shape if first else ()


class Partitioner:
    """The arithmetic of cuts for one number of ranks, on fixed and dynamic sizes."""

    def __init__(self, inference: Inference, ranks: int) -> None:
        self._inference, self.ranks = inference, ranks
        self._simplified: dict[str, Dim] = {}

    def is_padded(self, node: Node, layout: Shard) -> bool:
        size = shape_of(node)[layout.dim]
        return isinstance(size, int) and size % (layout.block * self.ranks) != 0

    def local(self, size: Dim, block: int) -> Dim:
        """The size of one rank's part of a dimension, padding included."""
        if isinstance(size, int):
            return -(-size // (block * self.ranks)) * block
        return self._simplify(f"({size})//{self.ranks}")

    def product(self, sizes: Iterable[Dim]) -> Dim:
        sizes = list(sizes)
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) == len(sizes):
            return math.prod(fixed)
        return self._simplify("*".join(f"({size})" for size in sizes))

    def quotient(self, a: Dim, b: Dim) -> Dim | None:
        """a / b, if it is whole for all values of the dynamic sizes."""
        if isinstance(a, int) and isinstance(b, int):
            return a // b if b and a % b == 0 else None
        return self._simplify(f"({a})//({b})") if self._simplify(f"({a})%({b})") == 0 else None

    def _simplify(self, text: str) -> Dim:
        if text not in self._simplified:
            self._simplified[text] = self._inference.simplify(text)
        return self._simplified[text]


def slice_start(node: Node) -> Dim:
    """Where a slice starts, counted from the front."""
    given = arguments(node)
    start, size = given["start"] or 0, shape_of(operand(node))[given["dim"]]
    if isinstance(start, int) and start < 0:
        if not isinstance(size, int):
            raise Blocked(node, "counts from the end of a dynamic dimension")
        return max(start + size, 0)
    found: Dim = start
    return found
