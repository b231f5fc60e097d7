"""Gives query, key and value the form that the op takes: 4 dimensions, and no repeated heads."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Draft,
    Pattern,
    Size,
    absorbing,
    is_float,
    operand,
    reachable,
    tensor_type,
    uncast,
)
from stepgraph.passes._fusion.dense_layers import permutation

from .products import before_reshapes, reshaped

aten = torch.ops.aten
_X, _any = Pattern.any("x"), Pattern.any
_COPIES = Pattern("expand", Pattern("unsqueeze", _X, _any("after"))).named("copies")
_REPEATED = Pattern("reshape", _COPIES)
_INTERLEAVED = Pattern("repeat_interleave", _X, _any("times"), _any("dim"))


def unrepeated(heads: Node, dim: int = 1) -> Node:
    """The heads of which each is repeated here, for the queries that share it; or `heads`."""
    shape = tensor_type(heads).shape
    if parts := _REPEATED.match(uncast(heads)):
        copies, own = (tensor_type(parts[name]).shape for name in ("copies", "x"))
        fits = len(copies) == 5 and parts["after"] in (dim + 1, dim - 4)
        fits = fits and copies[: dim + 1] + copies[dim + 2 :] == own
    elif parts := _INTERLEAVED.match(uncast(heads)):
        fits = isinstance(parts["times"], int) and parts["dim"] in (dim, dim - 4)
    if not (parts and fits and is_float(parts["x"])):
        return heads
    fewer = tensor_type(parts["x"]).shape
    return parts["x"] if (*fewer[:dim], shape[dim], *fewer[dim + 1 :]) == shape else heads


def repeated_last(draft: Draft, heads: Node) -> Node:
    """If they were repeated before they were put ahead of the positions: the same, but after."""
    order = permutation(moved := uncast(heads))
    if not order or (fewer := unrepeated(operand(moved), order[1])) is operand(moved):
        return heads
    count, total = tensor_type(fewer).shape[order[1]], tensor_type(heads).shape[1]
    if not (isinstance(count, int) and isinstance(total, int)):
        return heads
    replaced = reachable([heads], lambda node: {*node.all_input_nodes} - {fewer})
    fewer = draft.emit(aten.permute.default, draft.cast(fewer, tensor_type(heads).dtype), order)
    return absorbing(
        draft.emit(aten.repeat_interleave.self_int, fewer, total // count, 1), replaced
    )


class FourDimensions:
    """Takes scores of any rank as `[batch, heads, queries, keys]`.

    `path` has values with their leading dimensions, and `factors` are the query and the key.
    """

    def __init__(self, draft: Draft, path: Sequence[Node], factors: Sequence[Node]) -> None:
        self._draft, self.lead = draft, _lead_of(path, factors)

    def heads(self, x: Node, scores: Node | None, shared: bool = False) -> Node:
        """A factor of `scores`, with 4 dimensions. If `shared`, one head may serve them all."""
        x = self.beside(x, scores) if scores else x
        own = (1, 1, *tensor_type(x).shape)[-4:]
        shape = [self.lead[0], own[1] if shared else self.lead[1], *own[2:]]
        whole = list(tensor_type(x).shape) == shape
        return x if whole else self._draft.emit(aten.expand.default, x, shape)

    def beside(self, x: Node, scores: Node) -> Node:
        """What broadcasts against `scores`, made to do so against their form of 4 dimensions."""
        lead, own = tensor_type(scores).shape[:-2], tensor_type(x).shape
        if lead == self.lead or len(own) <= 2:
            return x
        if all(size == 1 for size in own[:-2]):
            return reshaped(self._draft, x, own[-2:])
        if lead[-1] != self.lead[1]:
            whole, target = lead, self.lead
        elif all(size == 1 for size in own[:-3]):
            return reshaped(self._draft, x, own[-3:])
        else:
            whole, target = (*lead[:-1], own[-3]), (self.lead[0], own[-3])
        if own[:-2] != whole:
            x = self._draft.emit(aten.expand.default, x, [*whole, *own[-2:]])
        return reshaped(self._draft, x, [*target, *own[-2:]])


def _lead_of(path: Sequence[Node], factors: Sequence[Node]) -> tuple[Dim, ...]:
    """Batch and heads, as the model has them anywhere along the way."""
    lead = tensor_type(path[0]).shape[:-2]
    whole = [before_reshapes(x) for x in factors if tensor_type(x).shape[:-2] == lead]
    for shape in (tensor_type(x).shape for x in (*path, *whole) if is_float(x)):
        if len(shape) == 4 and isinstance(shape[1], int):
            return shape[:2]
    return (_count(lead[:-1]), lead[-1]) if len(lead) > 1 else (lead[0], 1)


def _count(sizes: Sequence[Dim]) -> Dim:
    static = math.prod(size for size in sizes if isinstance(size, int))
    dynamic = [f"({size})" for size in sizes if isinstance(size, Size)]
    return Size("*".join([str(static), *dynamic])) if dynamic else static
