"""Reads a mask as a formula over comparisons between a number of the query and one of the key.

Such a formula takes memory in proportion to the length, and tells which tiles of the scores can be
skipped. The numbers are whatever the program computes for each query or each key alone: positions,
documents, blocks, padding. Nothing is assumed of their values, so the formula holds for all feeds.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stepgraph.ir import Dim, Draft, Size, arguments, operand, tensor_type
from stepgraph.ops import MOST_MASK_TERMS

from .mask_values import Values, called, is_elementwise

aten = torch.ops.aten
_QUERIES, _KEYS = -2, -1
_INTEGERS = torch.iinfo(torch.int64)

# A sum of vectors with integer factors. A vector has a size of 1 along the queries or the keys, and
# None stands for the number 1.
Sum = tuple[tuple[Node | None, int], ...]


class Comparison(NamedTuple):
    """`difference <= 0`, or `== 0`."""

    difference: Sum
    equal: bool = False


# It holds where all comparisons of some alternative do.
Formula = tuple[tuple[Comparison, ...], ...]
_ALWAYS: Formula = ((),)
_NEVER: Formula = ()


class UnstructuredError(Exception):
    """The mask has no short formula, or none that is found here."""


class StructureReader:
    def __init__(self, draft: Draft, values: Values) -> None:
        self._draft, self._values = draft, values
        self._formula = functools.cache(self._derive)
        self._node_of = functools.cache(self._emit_sum)

    def operands(self, mask: Node, allowing: frozenset[Any], shape: tuple[Dim, ...]) -> list[Node]:
        """The `ranges` and `labels` that say where `mask`, broadcast to `shape`, has one of the
        values `allowing`. Nothing, if it always has."""
        formula = self._formula(mask, allowing)
        if formula == _ALWAYS:
            return []
        alternatives = [_terms(each) for each in formula or ((Comparison(((None, 1),)),),)]
        count = max(map(len, alternatives))
        if len(alternatives) * count > MOST_MASK_TERMS:
            raise UnstructuredError
        vectors = [x for each in formula for test in each for x, _ in test.difference if x]
        leads = [(1, 1, 1, 1, *tensor_type(vector).shape)[-4:-2] for vector in vectors]
        lead = [shape[i] if any(own[i] != 1 for own in leads) else 1 for i in (0, 1)]
        per_query, per_key = (*lead, shape[2], 1), (*lead, 1, shape[3])
        ranges, labels = [], []
        for terms in alternatives:
            # A term that is repeated changes nothing.
            for label, (lows, highs) in itertools.islice(itertools.cycle(terms.items()), count):
                labels.append(self._node_of(label, per_key))
                ranges.append(self._emit_bound(aten.maximum, lows, _INTEGERS.min, per_query))
                ranges.append(self._emit_bound(aten.minimum, highs, _INTEGERS.max, per_query))

        def stacked(parts: list[Node], *sizes: Dim) -> Node:
            whole = self._draft.emit(aten.stack.default, parts)
            return self._draft.emit(aten.reshape.default, whole, [len(alternatives), count, *sizes])

        return [stacked(ranges, 2, *lead, shape[2]), stacked(labels, *lead, shape[3])]

    def _derive(self, node: Node, wanted: frozenset[Any]) -> Formula:
        """Where `node` has one of the `wanted` values."""
        values = self._values.of(node)
        assert values is not None
        if values <= wanted or not values & wanted:
            return _ALWAYS if values <= wanted else _NEVER
        if called(node) == "expand":  # so that the heads share their ranges
            return self._formula(operand(node), wanted)
        if _is_vector(node):
            flag = self._draft.cast(self._values.is_among(node, wanted), torch.int64)
            return ((Comparison(((None, 1), (flag, -1))),),)
        name = called(node)
        if name in ("tril", "triu"):
            return self._triangle(node, wanted)
        if not is_elementwise(node):
            move = self._movement(node)
            return tuple(
                tuple(Comparison(move(test.difference), test.equal) for test in each)
                for each in self._formula(operand(node), wanted)
            )
        if all(self._values.of(x) for x in node.all_input_nodes):
            return self._by_cases(node, wanted, {})
        if name in _OPPOSITES:
            return self._compared(name if True in wanted else _OPPOSITES[name], *node.args)
        raise UnstructuredError

    def _by_cases(self, node: Node, wanted: frozenset[Any], given: dict[Node, Any]) -> Formula:
        """Tries each value of each input that is not yet `given`."""
        open_input = next((x for x in node.all_input_nodes if x not in given), None)
        if open_input is None:
            return _ALWAYS if self._values.result(node, given) in wanted else _NEVER
        cases: dict[Formula, list[Any]] = {}
        for value in sorted(self._values.of(open_input) or ()):
            cases.setdefault(self._by_cases(node, wanted, given | {open_input: value}), []).append(
                value
            )
        # Beside a case that always holds, the only other one need not say that it is the case.
        plain = len(cases) == 2 and _ALWAYS in cases
        return _either(
            rest
            if rest == _NEVER or (plain and rest != _ALWAYS)
            else _both(self._formula(open_input, frozenset(values)), rest)
            for rest, values in cases.items()
        )

    def _triangle(self, node: Node, wanted: frozenset[Any]) -> Formula:
        *_, rows, columns = tensor_type(node).shape
        row, column = (
            self._draft.emit(aten.arange.default, n, dtype=torch.int64) for n in (rows, columns)
        )
        row = self._draft.emit(aten.unsqueeze.default, row, 1)
        offset = _plus(((column, 1), (row, -1)), self._sum(arguments(node)["diagonal"]), -1)
        kept = "le" if called(node) == "tril" else "ge"
        inside = self._formula(operand(node), wanted)
        if 0 in wanted:
            return _either([_sign(_OPPOSITES[kept], offset), inside])
        return _both(_sign(kept, offset), inside)

    def _compared(self, relation: str, left: Any, right: Any) -> Formula:
        if isinstance(right, Node) and called(right) == "abs" and not _is_vector(right):
            left, right, relation = right, left, _MIRRORED[relation]
        if not (isinstance(left, Node) and called(left) == "abs" and not _is_vector(left)):
            return _sign(relation, _plus(self._sum(left), self._sum(right), -1))
        bound, inner = self._sum(right), self._sum(operand(left))
        above, below = (
            _sign(relation, _plus(_plus((), inner, sign), bound, -1)) for sign in (1, -1)
        )
        if relation in ("eq", "ne"):
            raise UnstructuredError
        return _both(above, below) if relation in ("lt", "le") else _either([above, below])

    def _sum(self, x: Any) -> Sum:
        """Floats round, and sums of narrow integers wrap, so neither can be rearranged."""
        if isinstance(x, Size):
            return ((self._draft.emit(aten.full.default, [], x, dtype=torch.int64), 1),)
        if isinstance(x, int) and abs(x) < 2**31:
            return ((None, int(x)),)
        dtype = tensor_type(x).dtype if isinstance(x, Node) else None
        if dtype in (torch.int32, torch.int64) and _is_vector(x):
            return ((x, 1),)
        if dtype != torch.int64 or x.op == "placeholder":
            raise UnstructuredError
        name, given = called(x), arguments(x) if x.kwargs else {}
        if name in ("add", "sub", "rsub") and len(x.args) == 2 and given.get("alpha", 1) == 1:
            left, right = map(self._sum, x.args[::-1] if name == "rsub" else x.args)
            return _plus(left, right, 1 if name == "add" else -1)
        if name == "neg" or (name == "mul" and type(x.args[1]) is int):
            return _plus((), self._sum(x.args[0]), -1 if name == "neg" else x.args[1])
        return self._movement(x)(self._sum(x.args[0]))

    def _movement(self, node: Node) -> Callable[[Sum], Sum]:
        """What an op that moves the elements of a matrix does to the vectors of its formula."""
        name, emit = called(node), self._draft.emit
        op: Any = node.target
        if name in ("expand", "clone", "contiguous", "alias"):
            return lambda total: total
        if name not in ("reshape", "unsqueeze", "squeeze", "repeat", "slice", "transpose", "t"):
            raise UnstructuredError
        before, after, given = (
            tensor_type(operand(node)).shape,
            tensor_type(node).shape,
            arguments(node),
        )
        rank = len(before)
        swapped = name == "t" or (
            name == "transpose"
            and {given[d] % rank - rank for d in ("dim0", "dim1")} == {_QUERIES, _KEYS}
        )
        cut = given["dim"] % rank - rank if name == "slice" else None
        if not (swapped or cut or (name != "transpose" and before[-2:] == after[-2:])):
            raise UnstructuredError

        @functools.cache
        def moved(vector: Node) -> Node:
            own = (*[1] * rank, *tensor_type(vector).shape)[-rank:]
            if cut and own[cut] == 1:
                return vector
            if swapped or cut:
                return emit(
                    op,
                    emit(aten.reshape.default, vector, list(own)),
                    *node.args[1:],
                    **node.kwargs,
                )
            if all(size == 1 for size in own[:-2]):
                return emit(aten.reshape.default, vector, list(own[-2:]))
            whole = emit(aten.expand.default, vector, [*before[:-2], *own[-2:]])
            if name == "repeat":
                return emit(op, whole, given["repeats"])
            return emit(aten.reshape.default, whole, [*after[:-2], *own[-2:]])

        return lambda total: tuple((x and moved(x), factor) for x, factor in total)

    def _emit_sum(self, total: Sum, shape: tuple[Dim, ...]) -> Node:
        emit, parts = self._draft.emit, dict(total)
        constant, result = parts.pop(None, 0), None
        for vector, factor in parts.items():
            assert vector is not None
            part = self._draft.cast(vector, torch.int64)
            part = part if factor == 1 else emit(aten.mul.Tensor, part, factor)
            result = emit(aten.add.Tensor, result, part) if result else part
        if not result:
            return emit(aten.full.default, list(shape), constant, dtype=torch.int64)
        result = emit(aten.add.Tensor, result, constant) if constant else result
        fits = tensor_type(result).shape == shape
        return result if fits else emit(aten.expand.default, result, list(shape))

    def _emit_bound(
        self, tightest: Any, bounds: list[Sum], none: int, shape: tuple[Dim, ...]
    ) -> Node:
        nodes = [self._node_of(bound, shape) for bound in bounds or [((None, none),)]]
        return functools.reduce(functools.partial(self._draft.emit, tightest.default), nodes)


_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def _is_vector(node: Node) -> bool:
    return 1 in (1, 1, *tensor_type(node).shape)[-2:]


def _plus(left: Sum, right: Sum, factor: int) -> Sum:
    total = dict(left)
    for vector, own in right:
        total[vector] = total.get(vector, 0) + factor * own
    return tuple(part for part in total.items() if part[1])


def _sign(relation: str, difference: Sum) -> Formula:
    """`difference < 0` for "lt", and so on."""
    if relation == "ne":
        return _either(_sign(side, difference) for side in ("lt", "gt"))
    difference = _plus((), difference, -1 if relation in ("gt", "ge") else 1)
    strict: Sum = ((None, int(relation in ("lt", "gt"))),)
    return ((Comparison(_plus(difference, strict, 1), relation == "eq"),),)


def _either(formulas: Iterable[Formula]) -> Formula:
    alternatives = tuple(dict.fromkeys(itertools.chain(*formulas)))
    if len(alternatives) > MOST_MASK_TERMS:
        raise UnstructuredError
    return _ALWAYS if () in alternatives else alternatives


def _both(left: Formula, right: Formula) -> Formula:
    return _either([tuple(tuple(dict.fromkeys(a + b)) for a in left for b in right)])


def _terms(comparisons: Iterable[Comparison]) -> Mapping[Sum, tuple[list[Sum], list[Sum]]]:
    """For each label of the keys, its lower and its upper bounds."""
    terms: dict[Sum, tuple[list[Sum], list[Sum]]] = {}
    for difference, equal in comparisons:
        label = tuple((x, n) for x, n in difference if x and (1, *tensor_type(x).shape)[_KEYS] != 1)
        sign = -1 if label and label[0][1] < 0 else 1
        bound = _plus((), _plus(difference, label, -1), -sign)
        lows, highs = terms.setdefault(_plus((), label, sign), ([], []))
        for bounds in (lows, highs) if equal else [highs if sign > 0 else lows]:
            bounds.append(bound)
    return terms
