"""Rewrites the ops that treat each token by itself, so that they work on packed tokens."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Dim,
    Draft,
    Info,
    Size,
    arguments,
    is_bind,
    is_item,
    op_name,
    operand,
    set_argument,
)
from stepgraph.ops import every_token, pack_tokens, token_slots, unpack_tokens
from stepgraph.passes._parallel.layouts import shape_of

from .demands import Demand, Demands, TokenSet
from .liveness import as_rows
from .token_dims import RESHAPES, Reading

aten = torch.ops.aten


class _Slots(NamedTuple):
    capacity: Size
    tokens: Node
    slots: Node


class Packer:
    """`sized` has the size and the live flags of each set of tokens that is to be packed."""

    def __init__(
        self, draft: Draft, demands: Demands, sized: Mapping[TokenSet, tuple[Size, Node]]
    ) -> None:
        self._draft, self._demands = draft, demands
        self._nodes = list(draft.step.nodes)
        self._slots = {tokens: _slots_for(draft, *each) for tokens, each in sized.items()}
        self._packed: dict[Node, Demand] = {}
        self._shapes: dict[Node, tuple[Dim, ...]] = {}  # of those, before
        self._inexact: set[Node] = set()  # right for live tokens only
        self._made: dict[Hashable, Node] = {}
        self._firsts: dict[Hashable, Node] = {}
        self._first_equal = functools.cache(self._find_first_equal)
        self._shared_mask = functools.cache(self._mask_for_slots)

    def rewrite(self) -> None:
        demands = self._demands
        for node in self._nodes:
            if is_item(node):
                self._follow(node, operand(node))
                continue
            demand = demands.of.get(node)
            demand = demand and Demand(demand.tokens.root, demand.dims)
            packs = bool(demand and demand.tokens in self._slots)
            affected = packs or not self._inexact.isdisjoint(node.all_input_nodes)
            if demand and affected and node not in demands.losses:
                self._inexact.add(node)
            if demand and packs and node in demands.tokenwise:
                self._pack(node, demand)
                continue
            with self._draft.before(operand(node) if is_bind(node) else node):
                for source in node.all_input_nodes:
                    node.replace_input_with(source, self._as_read_by(node, source))
            if demand and packs:
                self._blind_dropped_queries(node, demand)

    def _follow(self, item: Node, whole: Node) -> None:
        if whole in self._inexact and item not in self._demands.losses:
            self._inexact.add(item)
        if whole in self._packed:
            self._packed[item], self._shapes[item] = self._packed[whole], shape_of(item)
            self._draft.retype(item)

    def _pack(self, node: Node, demand: Demand) -> None:
        readings, shape = self._demands.tokenwise[node], shape_of(node)
        with self._draft.before(node):
            new = {
                x: self._gathered(x, demand.tokens, readings[x], shape)
                if x in readings
                else self._padded(x)
                for x in node.all_input_nodes
            }
        node.args, node.kwargs = map_arg((node.args, node.kwargs), new.__getitem__)
        if (name := op_name(node.target)) in (*RESHAPES, "expand"):
            sizes: list[Any] = [1 if dim in demand.dims else size for dim, size in enumerate(shape)]
            sizes[demand.dims[-1]] = self._slots[demand.tokens].capacity
            node.target = aten.expand.default if name == "expand" else aten.reshape.default
            node.args, node.kwargs = (node.args[0], sizes), {}
        self._draft.retype(node)
        if shape:  # it is not a reduced loss
            self._packed[node], self._shapes[node] = demand, shape

    def _gathered(
        self, x: Node, tokens: TokenSet, reading: Reading, shape: tuple[Dim, ...]
    ) -> Node:
        if not reading.broadcast and self._packed.get(x) == (tokens, reading.dims):
            return x
        x = self._first_equal(x) if self._demands.origins[x].given else self._padded(x)
        if reading.broadcast:
            own = (*[1] * len(shape), *shape_of(x))[-len(shape) :]
            sizes = tuple(shape[dim] if dim in reading.dims else n for dim, n in enumerate(own))
            x = self._once(aten.expand.default, x, sizes)
        return self._once(pack_tokens, x, reading.dims, *self._slots[tokens][1:])

    def _padded(self, x: Node) -> Node:
        if x not in self._packed:
            return x
        tokens, dims = self._packed[x]
        sizes = tuple(self._shapes[x][dim] for dim in dims)
        zeros = x in self._demands.losses
        return self._once(unpack_tokens, x, dims, *self._slots[tokens][1:], sizes, zeros)

    def _as_read_by(self, reader: Node, x: Node) -> Node:
        """Readers whose demands were not counted, such as the fetch of logits, get every token."""
        counted = reader in self._demands.needed or x not in self._inexact
        return self._padded(x) if counted else self._once(every_token, self._padded(x))

    def _once(self, op: object, *args: object) -> Node:
        if (op, args) not in self._made:
            lists = (list(x) if isinstance(x, tuple) else x for x in args)
            self._made[op, args] = self._draft.emit(op, *lists)  # type: ignore[arg-type]
        return self._made[op, args]

    def _find_first_equal(self, x: Node) -> Node:
        """Layers may each have a view of the same table of angles, which is packed only once."""
        if op_name(x.target) not in (*RESHAPES, "cast"):
            return x
        key = x.target, self._first_equal(operand(x)), repr(x.args[1:]), repr(x.kwargs)
        return self._firsts.setdefault(key, x)

    def _blind_dropped_queries(self, node: Node, demand: Demand) -> None:
        """Attention keeps the padded layout. It skips the tiles of queries that see nothing."""
        given = arguments(node)
        if given.get("ranges") and given["fill"] is None:
            mask = self._shared_mask(given["ranges"], given["labels"], demand, shape_of(node)[0])
            for name, value in zip(("ranges", "labels"), mask, strict=True):
                set_argument(node, name, value)

    def _mask_for_slots(self, ranges: Node, labels: Node, demand: Demand, batch: Dim) -> list[Node]:
        slots, batch_first = self._slots[demand.tokens].slots, demand.dims[0] <= demand.dims[-1]
        with self._draft.emitting(Info()):
            return self._draft.emit_many(_only_for, ranges, labels, slots, batch, batch_first)


def _slots_for(draft: Draft, capacity: Size, live: Node) -> _Slots:
    with draft.emitting(Info()):
        fits = draft.emit(aten.le.Scalar, draft.emit(aten.sum.default, live), capacity)
        draft.check(fits, "A mask or a label changed after SkipPadding's tokens were counted.")
        return _Slots(capacity, *draft.emit_many(token_slots, live, capacity))


def _only_for(
    ranges: Tensor, labels: Tensor, slots: Tensor, batch: int, batch_first: bool
) -> tuple[Tensor, Tensor]:
    """The mask, with empty ranges for the queries that have no slot."""
    kept = as_rows(slots >= 0, batch, ranges.shape[-1], batch_first)[:, None]
    ends = torch.iinfo(ranges.dtype)
    lows, highs = ranges[:, :, 0].where(kept, ends.max), ranges[:, :, 1].where(kept, ends.min)
    return torch.stack([lows, highs], 2), labels.expand(-1, -1, batch, -1, -1)
