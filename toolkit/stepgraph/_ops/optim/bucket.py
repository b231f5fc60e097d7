"""The gradients of one flat buffer's members, on their way to the fused optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepgraph._ir.context import Context


@dataclass(frozen=True)
class Span:
    """`count` elements of a one-dimensional tensor. Kernels need only the address."""

    base: Tensor
    start: int
    count: int

    @property
    def address(self) -> int:
        return self.base.data_ptr() + self.start * self.base.element_size()

    def tensor(self) -> Tensor:
        return self.base[self.start : self.start + self.count]


@dataclass
class Bucket:
    """In a program this is a flat tensor. It becomes one only when it has to travel.

    On one rank the kernels read each gradient where the backward left it, in its own dtype, so
    flattening costs neither a copy nor memory.
    """

    buffer: str  # the flat buffer whose layout it has
    data: Sequence[Tensor] | Tensor  # a tensor for each member, or one flat tensor
    axis: str | None = None  # the flat tensor is this rank's shard along this axis
    factor: Tensor | None = None  # still to be multiplied in
    finish: Callable[[], object] | None = None  # waits for the transfer that fills `data`

    def spans(self, context: Context, axis: str | None) -> list[Span]:
        """The gradient of each piece that this rank holds of the buffer cut along `axis`."""
        if self.finish:
            self.finish()
            self.finish = None
        pieces = context.pieces(self.buffer, axis)
        if not isinstance(self.data, Tensor):
            return [Span(self.data[piece.member], piece.start, piece.count) for piece in pieces]
        shard = context.layout(self.buffer, axis).shard(context.mesh.rank(axis))
        first = 0 if self.axis else shard.start
        return [Span(self.data, first + piece.offset, piece.count) for piece in pieces]

    def times(self, factor: Tensor | None) -> Tensor | None:
        """The pending factor, times another."""
        if factor is None or self.factor is None:
            return self.factor if factor is None else factor
        return self.factor * factor


def scaled(span: Span, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    gradient = span.tensor().to(dtype)
    return gradient if factor is None else gradient * factor.to(dtype)
