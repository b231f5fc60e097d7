"""Rewrites the ops that treat each token by itself, so that they work on packed tokens."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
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
from stepgraph.ops import (
    MOST_MASK_TERMS,
    dropout_mask,
    every_token,
    fused_attention,
    pack_tokens,
    packed_attention,
    token_slots,
    unpack_tokens,
)
from stepgraph.passes._parallel.layouts import shape_of

from .demands import Demand, Demands, TokenSet
from .liveness import as_rows
from .token_dims import RESHAPES, Reading, TokenDims, labels_of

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
        self._shared_row = functools.cache(self._mask_of_one_row)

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
            if demand and packs and self._attends_in_one_row(node, demand):
                self._pack_attention(node, demand)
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
            if labels := labels_of(node):
                tokens = self._slots[demand.tokens].tokens
                new[labels[0]] = self._draft.emit(_unless_empty, new[labels[0]], tokens, labels[1])
        node.args, node.kwargs = map_arg((node.args, node.kwargs), new.__getitem__)
        if (name := op_name(node.target)) in (*RESHAPES, "expand"):
            node.target = aten.expand.default if name == "expand" else aten.reshape.default
            sizes: Any = self._packed_shape(shape, *demand)
            node.args, node.kwargs = (node.args[0], sizes), {}
        self._draft.retype(node)
        if shape:  # it is not a reduced loss
            self._packed[node], self._shapes[node] = demand, shape

    def _packed_shape(self, shape: Sequence[Dim], tokens: TokenSet, dims: TokenDims) -> list[Dim]:
        sizes = [1 if dim in dims else size for dim, size in enumerate(shape)]
        sizes[dims[-1]] = self._slots[tokens].capacity
        return sizes

    def _attends_in_one_row(self, node: Node, demand: Demand) -> bool:
        """A bias or a dense mask would grow with the square of that row, and a finite fill would
        let a blind query see all of it."""
        if node.target not in (fused_attention, packed_attention):
            return False
        given, (keys, seen) = arguments(node), self._demands.keys[node]
        keys, lengths = keys.root, seen.sizes[1:]
        alternatives, terms = shape_of(given["labels"])[:2] if given["labels"] else (1, 0)
        is_itself = keys is demand.tokens and lengths[0] == lengths[1]
        return (
            all(given[name] is None for name in ("mask", "bias", "fill"))
            and keys in self._slots
            and seen.batch_first  # each row's tokens lie together
            and 1 not in lengths
            and (is_itself or not given["is_causal"])
            and alternatives * (terms + 1) <= MOST_MASK_TERMS  # type: ignore[operator]
        )

    def _pack_attention(self, node: Node, demand: Demand) -> None:
        given, shape, (keys, seen) = arguments(node), shape_of(node), self._demands.keys[node]
        keys, (batch, *lengths) = keys.root, seen.sizes
        sides = zip((demand.tokens, keys), lengths, strict=True)
        new = self._shared_row(given["ranges"], given["labels"], batch, *sides).copy()
        heads = {"packed": keys, "query": demand.tokens, "key": keys, "value": keys}
        dims = (0, 1 if "packed" in given else 2)[batch == 1 :]
        with self._draft.before(node):
            for name, x in given.items():
                if name in heads:
                    new[name] = self._gathered(x, heads[name], Reading(dims), shape)
                elif isinstance(x, Node) and name not in new:
                    new[name] = self._padded(x)
        for name, value in new.items():
            set_argument(node, name, value)
        self._packed[self._draft.retype(node)], self._shapes[node] = demand, shape

    def _mask_of_one_row(
        self, ranges: Node | None, labels: Node | None, batch: Dim, *sides: tuple[TokenSet, Dim]
    ) -> dict[str, Any]:
        """The mask for the packed queries and keys, with one more term that keeps rows apart."""
        terms, numbers, rows = [], [], []
        with self._draft.emitting(Info()):
            for x, (tokens, length) in zip((ranges, labels), sides, strict=True):
                slots = self._slots[tokens]
                if x:
                    *outer, _, heads, _ = shape_of(x)
                    x = self._once(aten.expand.default, self._padded(x), (*outer, batch, heads, -1))
                    x = self._once(pack_tokens, x, (len(outer), len(outer) + 2), *slots[1:])
                terms.append(x)
                numbers.append(self._once(_rows_of, slots.tokens, length))
                rows.append(self._once(aten.reshape.default, slots.slots, (batch, length)))
            ranges, labels = self._draft.emit_many(_within_rows, *numbers, *terms)
        return {"ranges": ranges, "labels": labels, "rows": rows}

    def _gathered(
        self, x: Node, tokens: TokenSet, reading: Reading, shape: tuple[Dim, ...]
    ) -> Node:
        if not reading.broadcast and self._packed.get(x) == (tokens, reading.dims):
            return x
        if not reading.broadcast and _is_own_mask(x, reading.dims):
            drawn = self._packed_shape(arguments(operand(x))["shape"], tokens, reading.dims)
            set_argument(operand(x), "shape", drawn)
            self._draft.retype(operand(x))
            return self._draft.retype(x)
        x = self._first_equal(x) if self._demands.origins[x].given else self._padded(x)
        if reading.broadcast and _is_table_of_positions(x, shape, reading.dims):
            # Its gradient is then summed from the packed tokens, whatever the batch's length.
            given = arguments(x)
            given["indices"] = self._gathered(given["indices"], tokens, reading, shape[:-1])
            return self._once(x.target, *given.values())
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
        """In the padded layout, attention skips the tiles of queries that see nothing."""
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


def _is_own_mask(x: Node, dims: TokenDims) -> bool:
    """Whether it is a dropout's mask with one reader, which can be drawn for the slots alone."""
    is_mask = is_item(x) and operand(x).target is dropout_mask
    return is_mask and len(x.users) == 1 and len(shape_of(x)) - 1 not in dims


def _is_table_of_positions(x: Node, shape: tuple[Dim, ...], dims: TokenDims) -> bool:
    if op_name(x.target) != "embedding" or len(shape) - 1 in dims:
        return False
    has_length = any(isinstance(size, Size) for size in shape_of(x))
    return has_length and not arguments(x)["scale_grad_by_freq"]


def _unless_empty(labels: Tensor, tokens: Tensor, ignored: int) -> Tensor:
    return labels.where(tokens.reshape(labels.shape) >= 0, ignored)


def _rows_of(tokens: Tensor, length: int) -> Tensor:
    """-1 for an empty slot."""
    return tokens.div(length, rounding_mode="floor").reshape(1, 1, 1, 1, -1)


def _within_rows(
    of_queries: Tensor, of_keys: Tensor, ranges: Tensor | None, labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    own = torch.stack([of_queries.clamp_min(0), of_queries], 2)
    if ranges is None or labels is None:
        return own, of_keys.clone()
    return (
        torch.cat([ranges, own.expand_as(ranges[:, :1])], 1),
        torch.cat([labels, of_keys.expand_as(labels[:, :1])], 1),
    )


def _only_for(
    ranges: Tensor, labels: Tensor, slots: Tensor, batch: int, batch_first: bool
) -> tuple[Tensor, Tensor]:
    """The mask, with empty ranges for the queries that have no slot."""
    kept = as_rows(slots >= 0, batch, ranges.shape[-1], batch_first)[:, None]
    ends = torch.iinfo(ranges.dtype)
    lows, highs = ranges[:, :, 0].where(kept, ends.max), ranges[:, :, 1].where(kept, ends.min)
    return torch.stack([lows, highs], 2), labels.expand(-1, -1, batch, -1, -1)
