"""Recognizes attention that a model spells out as a product, a softmax and a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pattern,
    Size,
    arguments,
    is_float,
    is_item,
    is_random,
    item_index,
    operand,
    tensor_type,
    uncast,
)
from stepgraph.ops import FORBIDDING

from .heads import FourDimensions
from .mask_values import called
from .products import PRODUCTS, keeps_matrices, query_and_key, values_of
from .scores import Changes, ScoreReader, Selection

aten = torch.ops.aten
_X, _DIM = Pattern.any("x"), Pattern.any("dim")
_LARGEST = Pattern("max", _X, _DIM, True).result(0) | Pattern("amax", _X, [_DIM], True)
_STABILIZED = _X - (_LARGEST | Pattern("detach", _LARGEST))


@dataclass
class Attention:
    """The operands of fused_attention, before its mask is read."""

    heads: list[Node]
    changes: Changes
    options: dict[str, Any]


@dataclass
class SpelledOut(Attention):
    path: list[Node]  # from the first product to the second
    order: Sequence[int]  # in which the second has the dimensions of `[..., queries, width]`

    def as_the_model_has_it(self, draft: Draft, result: Node) -> Node:
        shape = (*tensor_type(self.path[-2]).shape[:-1], tensor_type(result).shape[-1])
        if shape != tensor_type(result).shape:
            result = draft.emit(aten.reshape.default, result, list(shape))
        in_order = list(self.order) == sorted(self.order)
        return result if in_order else draft.emit(aten.permute.default, result, self.order)


def recognize(draft: Draft, softmax: Node, reader: ScoreReader) -> SpelledOut | str | None:
    """None if it is no attention, and a reason if it is one that the op cannot express."""
    rank, dim = len(tensor_type(softmax).shape), arguments(softmax)["dim"]
    if rank < 3:
        return None
    before, after = _path_from_product(operand(softmax), reader), _path_to_product(softmax, reader)
    if isinstance(before, Node):
        # Four dimensions are hardly anything else than batch, heads, queries and keys.
        stop = called(operand(before) if is_item(before) else before) or "an input"
        is_shared = len(before.users) > 1
        how = "are read elsewhere too" if is_shared else f"come from {stop}, not from a product"
        return f"its scores {how}" if after or rank > 3 else None
    if dim not in (-1, rank - 1):
        return "its softmax is not over the last dimension" if after else None
    if not after:
        onward = softmax
        while len(onward.users) == 1 and (onward is softmax or _passes_weights_on(onward)):
            (onward,) = onward.users
        return f"its weights go to {called(onward)}, not to a product" if rank > 3 else None
    *between, last = path = [*before, softmax, *after]
    own = {*path, *(x for node in path if _STABILIZED.match(node) for x in _maximum_of(node))}
    if any(user not in own and user.users for node in between for user in node.users):
        return "its scores or weights are read elsewhere too"
    with draft.before(last):
        return _Walk(draft, reader, path).found()


def _maximum_of(stabilized: Node) -> list[Node]:
    nodes = [operand(stabilized, 1)]
    while uncast(nodes[-1]) is not uncast(operand(stabilized)):
        nodes.append(operand(nodes[-1]))
    return nodes[:-1]


def _path_from_product(node: Node, reader: ScoreReader) -> list[Node] | Node:
    """If there is none, the node at which the search has ended."""
    name = called(node)
    if name in PRODUCTS:
        return [node]
    if name == "cat":
        sources = arguments(node)["tensors"][:1]
    elif chosen := reader.selection(node):
        sources = [chosen.kept]
    elif name in ("add", "mul", "sub", "div", "tanh") or (name and keeps_matrices(node)):
        sources = node.args[: 2 if name in ("add", "mul") else 1]
    else:
        return node
    ends = []
    for source in filter(is_float, sources):
        whole = (
            keeps_matrices(node)
            or name == "cat"
            or tensor_type(source).shape == tensor_type(node).shape
        )
        # A residual stream, whose values have several readers, would lead a long way back.
        private = len(source.users) == 1 or _STABILIZED.match(node) or name == "cast"
        path = _path_from_product(source, reader) if whole and private else source
        if isinstance(path, list):
            return [*path, node]
        ends += [path] * whole
    return ends[0] if ends else node


def _passes_weights_on(node: Node) -> bool:
    is_first_result = is_item(node) and item_index(node) == 0
    return called(node) in ("dropout", "slice") or is_first_result or keeps_matrices(node)


def _path_to_product(node: Node, reader: ScoreReader) -> list[Node] | None:
    for user in node.users:
        name = called(user)
        if name in PRODUCTS and name != "baddbmm":
            return [user]
        chosen = reader.selection(user)
        onward = _passes_weights_on(user) or (chosen and chosen.kept is node)
        if onward and (path := _path_to_product(user, reader)):
            return [user, *path]
    return None


class _Walk:
    """Goes along the path. Scores of any rank are taken as `[batch, heads, queries, keys]`."""

    def __init__(self, draft: Draft, reader: ScoreReader, path: list[Node]) -> None:
        self._draft, self._reader, self._path = draft, reader, path
        self._changes, self._options = Changes(), dict[str, Any](dropout_p=0.0, scale=1.0)
        self._sinks_are_cut = False

    def found(self) -> SpelledOut | str:
        first, *steps, last = self._path
        operands, values = (
            query_and_key(self._draft, first),
            values_of(self._draft, last, steps[-1]),
        )
        if not (operands and values) or tensor_type(first).dtype != tensor_type(last).dtype:
            return "its products have another form"
        self._form = FourDimensions(self._draft, [first, *steps], operands)
        self._query = self._form.heads(self._unscaled(operands[0]), first)
        key = self._form.heads(self._unscaled(operands[1]), first, shared=True)
        if called(first) == "baddbmm":
            given = arguments(first)
            if isinstance(given["beta"], Size) or not self._scale(given["alpha"]):
                return "its products have another form"
            if given["beta"]:
                self._add(given["self"], first, given["beta"])
        softmax = next(n for n in steps if called(n) == "softmax")
        weights = False
        for source, node in zip(self._path, steps, strict=False):
            step = self._on_weights if weights else self._on_scores
            weights |= node is softmax
            if not (node is softmax or is_item(node) or keeps_matrices(node) or step(source, node)):
                return f"its scores or weights pass through a {called(node)} of another form"
        if ("sinks" in self._options) != self._sinks_are_cut:
            return "its weights are cut"
        value = self._form.heads(values[0], steps[-1], shared=True)
        if tensor_type(key).shape[1] != tensor_type(value).shape[1]:
            key, value = (self._form.heads(x, None) for x in (key, value))
        return SpelledOut(
            [self._query, key, value], self._changes, self._options, self._path, values[1]
        )

    def _on_scores(self, source: Node, node: Node) -> bool:
        name, changes, options = called(node), self._changes, self._options
        if parts := _STABILIZED.match(node):
            following = self._path[self._path.index(node) + 1 :]
            last = called(next(n for n in following if not keeps_matrices(n))) == "softmax"
            return last and parts["dim"] in (-1, len(tensor_type(node).shape) - 1)
        if "sinks" in options:
            return False
        if name == "cat":
            return self._take_sinks(node)
        if chosen := self._reader.selection(node):
            return self._forbid(chosen, node)
        if name == "tanh":
            untouched = not (changes.mask or changes.added or "softcap" in options)
            options["softcap"] = 1.0
            return untouched
        other: Any = next((x for x in node.args[:2] if x is not source), None)
        given = arguments(node)
        if other is None or given.get("alpha", 1) != 1 or given.get("rounding_mode"):
            return False
        if name in ("add", "sub"):
            return is_float(other) and self._add(other, node, 1 if name == "add" else -1)
        if constant := self._reader.values.constant(other):
            return self._scale(constant if name == "mul" else 1 / constant)
        # A learned temperature, or one that depends on a size, goes into the query.
        per_query = isinstance(other, Size) or (
            isinstance(other, Node) and tensor_type(other).shape[-1:] in ((), (1,))
        )
        if not per_query or changes.mask or changes.added or "softcap" in options:
            return False
        factor = other if isinstance(other, Size) else self._form.beside(other, node)
        scaled = self._draft.emit(
            aten.mul.Tensor if name == "mul" else aten.div.Tensor,
            self._draft.cast(self._query, torch.float32),
            factor,
        )
        self._query = self._draft.cast(scaled, tensor_type(self._query).dtype)
        return True

    def _on_weights(self, source: Node, node: Node) -> bool:
        name, given, mask = called(node), arguments(node), self._changes.mask
        if name == "dropout":
            again = self._options["dropout_p"]
            self._options["dropout_p"] = given["p"] if is_random(node) else again
            return not (again and is_random(node))
        if name == "slice":
            keys = tensor_type(self._path[0]).shape[-1]
            fits = tensor_type(node).shape == (*tensor_type(source).shape[:-1], keys)
            fits = fits and not given["start"] and given["step"] == 1
            again, self._sinks_are_cut = self._sinks_are_cut, True
            return fits and not again
        # Zeroing the forbidden weights only matters for a query that sees no key.
        chosen = self._reader.selection(node)
        if not (chosen and chosen.fill == 0 and mask and mask.fill <= FORBIDDING):
            return False
        self._changes.mask = mask._replace(fill=-math.inf)
        return mask[:2] == chosen.mask("")[:2]

    def _forbid(self, chosen: Selection, scores: Node) -> bool:
        earlier, values = self._changes.mask, self._reader.values
        mask = chosen.mask("both" if self._changes.added else "product")
        mask = mask._replace(node=self._form.beside(mask.node, scores))
        if earlier:
            both = (values.is_among(each.node, each.allowing) for each in (earlier, mask))
            node = self._draft.emit(aten.logical_and.default, *both)
            mask = mask._replace(node=node, allowing=frozenset({True}))
        self._changes.mask = mask
        return not earlier or earlier[2:] == mask[2:] or earlier.fill == mask.fill == -math.inf

    def _scale(self, factor: Any) -> bool:
        if not (isinstance(factor, int | float) and 0 < factor < math.inf):
            return False
        changes, options = self._changes, self._options
        options["scale"] *= factor
        if "softcap" in options:
            options["softcap"] *= factor
        changes.added = [self._draft.emit(aten.mul.Tensor, x, factor) for x in changes.added]
        if changes.mask:
            fill = changes.mask.fill * factor
            changes.mask = changes.mask._replace(
                fill=torch.tensor(fill, dtype=torch.float64).float().item()
            )
        return True

    def _add(self, bias: Node, scores: Node, factor: float) -> bool:
        mask = self._changes.mask
        if mask and mask.replaces == "both" and mask.fill > -math.inf:
            return False
        bias = bias if factor == 1 else self._draft.emit(aten.mul.Tensor, bias, factor)
        self._changes.added.append(self._form.beside(bias, scores))
        return True

    def _take_sinks(self, node: Node) -> bool:
        """`cat([scores, sinks], -1)`, where sinks is a number for each head, expanded."""
        given, shape = arguments(node), tensor_type(node).shape
        is_last = given["dim"] in (-1, 3) and shape[:-2] == self._form.lead
        if len(given["tensors"]) != 2 or not is_last:
            return False
        column = sinks = uncast(given["tensors"][1])
        while called(sinks) == "expand":
            sinks = uncast(operand(sinks))
        own = (1, 1, 1, *tensor_type(sinks).shape)[-4:]
        if own != (1, shape[1], 1, 1) or tensor_type(column).shape[-1] != 1:
            return False
        self._options["sinks"] = self._draft.emit(aten.reshape.default, sinks, [shape[1]])
        return True

    def _unscaled(self, x: Node) -> Node:
        """Before a constant factor, which the op applies for nothing."""
        inner = uncast(x)
        if called(inner) in ("mul", "div") and len(inner.args) == 2 and not inner.kwargs:
            factor = inner.args[1]
            if isinstance(factor, int | float) and factor > 0 and is_float(inner.args[0]):
                self._scale(factor if called(inner) == "mul" else 1 / factor)
                return self._draft.cast(operand(inner), tensor_type(x).dtype)
        return x
