"""Which runs give a parameter a gradient. Eager's optimizers leave it alone after the others.

A model passes over a layer after a random draw, or over an expert that has no tokens.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from stepgraph._ir.body import Table
from stepgraph._ir.nodes import Info, is_float, operand, tensor_type, value_type
from stepgraph._ir.op import arguments, set_argument
from stepgraph._ir.types import TensorType
from stepgraph._mixtures.loops import PutBack
from stepgraph._mixtures.masks import family_of
from stepgraph._mixtures.values import Values
from stepgraph._ops.custom_gradient import custom_gradient
from stepgraph._rewrite.draft import Draft

aten = torch.ops.aten
_LOGIC = {sympy.And: aten.logical_and.default, sympy.Or: aten.logical_or.default}
_When = Any  # a formula of sympy's, over the draws' flags and the experts' masks


def bind_reached(
    draft: Draft, joins: Collection[Node], puts: Sequence[PutBack], covers: Sequence[Sequence[Node]]
) -> None:
    """`joins` are the `where`s that choose between the sides of the model's random branches.
    `covers` are sets of experts' masks of which one is always true somewhere."""
    draws = dict.fromkeys(operand(node) for node in draft.step.nodes if node in joins)
    masks = dict.fromkeys(mask for put in puts for mask in put.asked)
    symbols = {node: sympy.Symbol(f"flag{index}") for index, node in enumerate([*draws, *masks])}
    certain = [set(map(symbols.get, cover)) for cover in covers]
    reached = _reached(draft, joins, {put.result: put for put in puts}, symbols, certain)
    whens = {
        name: when
        for name in sorted(draft.body.parameters())
        if (when := reached.get(draft.placeholder(name), sympy.true)).free_symbols
    }
    with draft.emitting(Info()):
        flags = _Flags(draft, {symbols[n]: n for n in draws}, {symbols[n]: n for n in masks})
        if whens:
            draft.table(Table.REACHED).update(dict.fromkeys(whens, flags.vector(whens.values())))
        busy = dict.fromkeys(map(symbols.get, masks), sympy.true)  # a mask may depend on the op
        for node in draft.calls(custom_gradient):
            if (when := reached.get(node, sympy.true).xreplace(busy)).free_symbols:
                _only_if(draft, flags.scalar(when), node)


def _reached(
    draft: Draft,
    joins: Collection[Node],
    puts: Mapping[Node, PutBack],
    symbols: Mapping[Node, _When],
    certain: Sequence[set[_When]],
) -> dict[Node, _When]:
    """For each value, when a gradient comes to it."""
    ways = defaultdict[Node, set[_When]](set, {n: {sympy.true} for n in draft.outputs.values()})
    reached: dict[Node, _When] = {}
    for node in reversed(draft.step.nodes):
        if node not in ways or not _passes_gradient(node):
            continue
        when = reached[node] = _any_of(ways[node], certain)
        edges = [(source, when) for source in node.all_input_nodes]
        if node in joins:
            flag = symbols[operand(node)]
            edges = [(operand(node, 1), when & flag), (operand(node, 2), when & ~flag)]
        elif put := puts.get(node):
            edges = [(put.base, when), (put.rows, sympy.And(when, *map(symbols.get, put.asked)))]
        for source, way in edges:
            ways[source].add(way)
    return reached


def _any_of(ways: set[_When], certain: Iterable[set[_When]]) -> _When:
    if len(ways) == 1:
        return next(iter(ways))
    either = sympy.Or(*ways)
    if any(each.issubset(sympy.Or.make_args(either)) for each in certain):
        return sympy.true
    return _simplified(either) if either.has(sympy.Not) else either


_simplified = functools.lru_cache(maxsize=1024)(sympy.simplify_logic)


class _Flags:
    """Emits formulas. All the masks of a loop are reduced at once."""

    def __init__(
        self, draft: Draft, draws: Mapping[_When, Node], masks: Mapping[_When, Node]
    ) -> None:
        self._draft, self._emitted, self._places = draft, dict(draws), dict[_When, int]()
        self._of_masks: Node | None = None
        if masks:
            values, loops = Values(draft), defaultdict[Hashable, list[_When]](list)
            for symbol, mask in masks.items():
                loops[family_of(values, mask), tensor_type(mask)].append(symbol)
            stacks = (values.stacked(tuple(masks[s] for s in loop)) for loop in loops.values())
            self._of_masks = draft.emit(_anywhere, list(stacks))
            in_order = (symbol for loop in loops.values() for symbol in loop)
            self._places = {symbol: place for place, symbol in enumerate(in_order)}

    def vector(self, whens: Collection[_When]) -> Node:
        others = [when for when in dict.fromkeys(whens) if when not in self._places]
        parts = [self._of_masks] if self._of_masks else []
        if others:
            parts.append(self._draft.emit(_stacked, list(map(self.scalar, others))))
        places = self._places | {when: at for at, when in enumerate(others, len(self._places))}
        return self._picked(self._draft.emit(aten.cat.default, parts), map(places.get, whens))

    def scalar(self, when: _When) -> Node:
        if when not in self._emitted:
            self._emitted[when] = self._computed(when)
        return self._emitted[when]

    def _computed(self, when: _When) -> Node:
        emit, terms = self._draft.emit, sympy.Or.make_args(when)
        if self._of_masks and self._places.keys() >= terms:
            places = sorted(map(self._places.__getitem__, terms))
            return emit(aten.any.default, self._picked(self._of_masks, places))
        parts = list(map(self.scalar, when.args))
        if when.func is sympy.Not:
            return emit(aten.logical_not.default, *parts)
        return functools.reduce(functools.partial(emit, _LOGIC[when.func]), parts)

    def _picked(self, vector: Node, places: Iterable[Any]) -> Node:
        index = self._draft.constant(torch.tensor(list(places)))
        return self._draft.emit(aten.index_select.default, vector, 0, index)


def _anywhere(stacks: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([stack.bool().any(tuple(range(1, stack.dim()))) for stack in stacks])


def _stacked(flags: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([flag.reshape(1) for flag in flags])


def _only_if(draft: Draft, flag: Node, node: Node) -> None:
    """A custom backward may add a gradient of its own, which a skipped layer must not give."""
    with draft.before(node):
        pairs = ((x, draft.emit(aten.detach.default, x)) for x in arguments(node)["inputs"])
        set_argument(node, "inputs", [draft.emit(aten.where.self, flag, *pair) for pair in pairs])


def _passes_gradient(node: Node) -> bool:
    found = value_type(node)
    stops = isinstance(found, TensorType) and not (is_float(node) or found.dtype.is_complex)
    return not stops and node.target is not aten.detach.default
