"""Mixtures that loop over their experts: each selects its tokens, and puts its answers back.

A selection has as many rows as it could at most. So as they are traced, each expert costs what all
of them together should.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stepgraph._ops.experts.groups import is_kept
from stepgraph.ir import (
    Dim,
    ancestors,
    arguments,
    descendants,
    describe,
    is_float,
    operand,
    tensor_type,
)

from .masks import Membership, membership
from .plans import Key, Step
from .rows import MATMULS, Rows
from .values import (
    Peers,
    Unrecognized,
    Values,
    beneath,
    cut_of,
    dims_of,
    fill_of,
    fixed,
    name_of,
    shape_of,
)

aten = torch.ops.aten


class Coordinate(NamedTuple):
    """Along this dimension, where the mask is true."""

    mask: Node
    dim: int


Coordinates = Mapping[Node, Coordinate]


class PutBack(NamedTuple):
    """`result` is `base`, with `rows` added to the rows at `indices`, or put in their place."""

    result: Node
    base: Node
    rows: Node
    indices: Peers
    adds: bool
    asked: Peers  # the model leaves it out if one of these masks is false everywhere
    is_apart: bool = False  # they go into zeros, and those are added to `base`


def coordinate(node: Node, known: Coordinates) -> Coordinate | None:
    """Also for a column of what `nonzero` gives."""
    node = beneath(node, "detach")
    stack, dim, column = cut_of(node) or (node, 1, 0)
    if name_of(stack) == "stack" and dim == arguments(stack)["dim"] == 1:
        columns = arguments(stack)["tensors"]
        node = columns[column] if stack is not node or len(columns) == 1 else node
    return known.get(node)


def loops(
    values: Values, known: Coordinates, puts: Sequence[PutBack]
) -> Iterator[tuple[Node, _Chain]]:
    """Each is a chain of puts, of which each one's result is the next one's base."""
    chains: dict[Node, list[PutBack]] = {}
    for number, traced in enumerate(puts):
        put = _with_its_sum(traced, puts[number + 1 :])
        chains[put.result] = [*chains.pop(beneath(put.base), ()), put]
    lone: dict[Hashable, list[PutBack]] = {}  # by the choices that their masks come from
    for first, *others in chains.values():
        if others:
            yield first.result, _Chain(values, known, [first, *others])
        elif place := coordinate(first.indices[0], known):
            with contextlib.suppress(Unrecognized):
                lone.setdefault(membership(values, place.mask).family, []).append(first)
    for turns in lone.values():
        yield turns[0].result, _Chain(values, known, turns, is_linked=False)


def _with_its_sum(put: PutBack, later: Sequence[PutBack]) -> PutBack:
    """An expert may put its rows into zeros of its own, which are then added to the others'."""
    total, *others = put.result.users or [put.result]
    if others or fill_of(put.base) != 0 or name_of(total) != "add":
        return put
    base: Any = total.args[total.args[0] is put.result]
    is_earlier = isinstance(base, Node) and all(base is not each.result for each in later)
    is_plain = arguments(total)["alpha"] == 1 and tensor_type(total) == tensor_type(put.result)
    if is_plain and is_earlier and tensor_type(base) == tensor_type(total):
        return put._replace(result=total, base=base, is_apart=True)
    return put._replace(result=total) if is_plain and base == 0 else put


class _Term(NamedTuple):
    mask: Node
    token_dims: tuple[int, ...]
    rows: Node
    adds: bool
    member: Membership


class _Chain:
    def __init__(
        self, values: Values, known: Coordinates, puts: list[PutBack], is_linked: bool = True
    ) -> None:
        self._values, self._known, self._puts, self._is_linked = values, known, puts, is_linked

    def rewrite(self) -> None:
        try:
            self._rewrite()
        except Unrecognized:
            indices = ancestors(index for put in self._puts for index in put.indices)
            between = ancestors(put.rows for put in self._puts)
            between &= descendants(self._known.keys() & indices)
            if len(self._puts) > 2 and any(name_of(node) in MATMULS for node in between):
                raise

    def _rewrite(self) -> None:
        if not self._is_linked:
            raise Unrecognized("the experts' answers are not added up one after another")
        values, draft, base, end = (
            self._values,
            self._values.draft,
            self._puts[0].base,
            self._puts[-1].result,
        )
        families: dict[Hashable, list[_Term]] = {}  # several, if it also loops over the choices
        for term in map(self._term, self._puts):
            families.setdefault((term.member.family, term.token_dims, term.adds), []).append(term)
        layers = [_Loop(values, self._known, terms) for terms in families.values()]
        overwrites = not all(layer.adds for layer in layers)
        if overwrites and [layer.k for layer in layers] != [1]:
            raise Unrecognized("one expert may overwrite another's answer")
        if not any(layer.multiplies for layer in layers):
            return
        with draft.before(end):
            total = None if fill_of(base) == 0 else values.reshaped(base, shape_of(end))
            for layer in layers:
                layer.choose()
                answers = draft.cast(layer.build(), tensor_type(end).dtype)
                own = values.reshaped(layer.total(answers), shape_of(end))
                if total and overwrites:
                    numbers = values.reshaped(layer.choices, [*shape_of(end)[:-1], 1])
                    is_chosen = draft.emit(is_kept, numbers, layer.experts)
                    total = draft.emit(aten.where.self, is_chosen, own, total)
                else:
                    total = draft.emit(aten.add.Tensor, total, own) if total else own
        assert total
        layers[0].steps |= {key: step for layer in layers for key, step in layer.steps.items()}
        layers[0].replace(end, total)

    def _term(self, put: PutBack) -> _Term:
        found = [coordinate(index, self._known) for index in put.indices]
        places = [each for each in found if each]
        if len(places) < len(found) or not self._values.are_same([each.mask for each in places]):
            raise Unrecognized(f"{describe(put.result)} does not put rows where it took them from")
        mask, dims, rows, adds = (
            places[0].mask,
            tuple(each.dim for each in places),
            put.rows,
            put.adds,
        )
        if shape_of(put.base)[:-1] != tuple(shape_of(mask)[dim] for dim in dims):
            raise Unrecognized(f"{describe(put.result)} does not get one row for each token")
        member = membership(self._values, mask)
        # In `y[tokens] += answers`, only the last of a token's rows counts.
        total, has_one_row = beneath(rows), member.is_distinct or len(dims) == len(shape_of(mask))
        if put.is_apart:
            if not (adds or has_one_row):
                raise Unrecognized(f"{describe(put.result)} may overwrite an expert's answer")
            adds = True
        adds = adds or (has_one_row and fill_of(put.base) == 0 and self._puts[-1].is_apart)
        if not adds and has_one_row and name_of(total) == "add" and arguments(total)["alpha"] == 1:
            for old, new in (total.args[:2], total.args[1::-1]):
                if isinstance(new, Node) and self._reads(old, put, places):
                    return _Term(mask, dims, new, True, member)
        return _Term(mask, dims, rows, adds, member)

    def _reads(self, node: object, put: PutBack, places: list[Coordinate]) -> bool:
        if not isinstance(node, Node) or name_of(node) != "index":
            return False
        found = [index and coordinate(index, self._known) for index in arguments(node)["indices"]]
        number = self._values.number
        is_there = [c and (number(c.mask), c.dim) for c in found] == [
            (number(m), d) for m, d in places
        ]
        return is_there and self._values.are_same([operand(node), put.base])


class _Loop(Rows):
    """The masks' elements are the choices, each `member.most` times over."""

    def __init__(self, values: Values, known: Coordinates, terms: list[_Term]) -> None:
        first = terms[0]
        self._known, self._masks, self.adds = known, tuple(term.mask for term in terms), first.adds
        self._shape, self._most = shape_of(first.mask), min(first.member.most, len(terms))
        self._token_dims = list(first.token_dims)
        self._slot_dims = [dim for dim in range(len(self._shape)) if dim not in first.token_dims]
        if len({term.member.label for term in terms}) < len(terms):
            raise Unrecognized("two of its turns select the same tokens")
        self._slots = math.prod(fixed(self._shape[dim]) for dim in self._slot_dims)
        super().__init__(values, self._shape, self._slots * self._most, len(terms))
        if not self.is_matrix(first.rows):
            raise Unrecognized(f"{describe(first.rows)} does not have a row for each choice")
        self.plan(Key(tuple(term.rows for term in terms)))

    def choose(self) -> None:
        order = [*self._token_dims, *self._slot_dims]
        if (given := self.values.compared(self._masks)) and not is_float(given):
            given = self.draft.cast(self.values.permuted(given, order), torch.int64)
            self.choices = self.values.reshaped(given, [-1, self.k])
            return
        masks = self.values.permuted(self.stacked(self._masks), [*(dim + 1 for dim in order), 0])
        flags = self.draft.cast(self.draft.cast(masks, torch.bool), torch.int64)
        # The chosen experts' numbers, from 1, so that no two choices tie.
        numbers = self.emit(
            aten.mul.Tensor, flags, self.emit(aten.arange.start, 1, self.experts + 1)
        )
        if self._most == 1:
            best = self.emit(aten.amax.default, numbers, [-1])
        else:
            best = self.draft.emit_many(aten.topk.default, numbers, self._most)[0]
        self.choices = self.values.reshaped(self.emit(aten.sub.Tensor, best, 1), [-1, self.k])

    def source(self, key: Key) -> Step | None:
        if {name_of(node) for node in key.nodes} not in ({"index"}, {"index_select"}):
            return None
        found = {self._dims(node, mask) for node, mask in zip(key.nodes, self._masks, strict=True)}
        dims, width, sources = found.pop(), self.width(key.nodes[0]), key.operand().nodes
        if found or not isinstance(width, int) or len(set(map(tensor_type, sources))) > 1:
            return None
        if dims is None:
            return self._by_slots(key, width)
        if self.values.are_same(sources):
            return Step([], lambda: self._arranged(sources[0], dims, width))
        return Step([], lambda: self._of_own_expert(self.stacked(sources), dims, width))

    def _by_slots(self, key: Key, width: int) -> Step | None:
        """`scores[mask]` beside `x[mask.any(-1)]`. They agree if no token has an expert twice."""
        sources, masks, rank = key.operand().nodes, list[Node](), len(self._shape)
        for node, tokens in zip(key.nodes, map(beneath, self._masks), strict=True):
            if name_of(tokens) != "any" or dims_of(tokens) != [rank]:
                return None
            masks.append(mask := operand(tokens))
            is_whole = shape_of(mask) == shape_of(operand(node))
            if not (is_whole and self._dims(node, mask) == tuple(range(rank + 1))):
                return None
        if not (self.values.are_same(sources) and membership(self.values, masks[0]).is_distinct):
            return None

        def build() -> Node:
            own = self.emit(aten.where.ScalarOther, self.stacked(tuple(masks)), sources[0], 0)
            table = self.emit(aten.sum.dim_IntList, own, [-1])
            return self._of_own_expert(table, range(rank), width)

        return Step([], build)

    def _of_own_expert(self, table: Node, dims: Sequence[int], width: int) -> Node:
        """Each expert has read another tensor, such as its column of the scores."""
        values, emit = self.values, self.emit
        table = values.reshaped(table, [self.experts, -1, width])
        every = self._arranged(values.permuted(table, [1, 0, 2]), dims, self.experts * width)
        every = values.reshaped(self.each(every), [-1, self.k, self.experts, width])
        index = values.reshaped(
            emit(aten.clamp.default, self.choices, 0, self.experts - 1), [-1, self.k, 1, 1]
        )
        index = emit(aten.expand.default, index, [-1, -1, 1, width])
        return emit(aten.squeeze.dim, emit(aten.gather.default, every, 2, index), 2)

    def _dims(self, node: Node, mask: Node) -> tuple[int, ...] | None:
        """The mask's dimensions that the leading ones of the node's operand stand for."""
        given, sizes = arguments(node), list(shape_of(operand(node)))
        indices = list(
            given["indices"] if "indices" in given else [*[None] * dims_of(node)[0], given["index"]]
        )
        while indices[0] is None and sizes[0] == 1:
            del indices[0], sizes[0]
        places = [found for index in indices if index and (found := coordinate(index, self._known))]
        if len(places) < len(indices) or not self.values.are_same([each.mask for each in places]):
            return None
        own, dims = places[0].mask, tuple(each.dim for each in places)
        if sizes[: len(dims)] != [shape_of(own)[dim] for dim in dims] or len(set(dims)) < len(dims):
            return None
        if self.values.are_same([own, mask]):
            return dims
        is_whole = dims == tuple(range(len(shape_of(own))))
        is_reshaped = is_whole and self.values.are_same([beneath(own), beneath(mask)])
        return tuple(range(len(shape_of(mask)))) if is_reshaped else None

    def _arranged(self, x: Node, dims: Sequence[int], width: Dim) -> Node:
        order, values = [*self._token_dims, *self._slot_dims], self.values
        slots = self._slots if any(dim in dims for dim in self._slot_dims) else 1
        wanted = order if slots > 1 else self._token_dims
        x = values.reshaped(x, [*(self._shape[dim] for dim in dims), width])
        x = values.permuted(x, [*(dims.index(dim) for dim in order if dim in dims), len(dims)])
        if set(wanted) - set(dims):
            x = values.reshaped(x, [*(self._shape[d] if d in dims else 1 for d in wanted), width])
            x = self.emit(aten.expand.default, x, [*(self._shape[dim] for dim in wanted), width])
        x = values.reshaped(x, [-1, slots, width])
        if slots > 1 and self._most > 1:
            x = self.emit(aten.repeat_interleave.self_int, x, self._most, 1)
        return x
