"""Mixtures that run every expert on every token, and make zeros of what a token has not chosen."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from stepgraph.ir import Dim, arguments, is_float, operand, reachable

from .plans import Key, Step, same_as
from .rows import Rows
from .values import (
    Unrecognized,
    Values,
    dims_of,
    fill_of,
    fixed,
    name_of,
    permutation,
    shape_of,
    top_k_of,
)

aten = torch.ops.aten
BY_EXPERT, BY_TOKEN = "experts, tokens", "tokens, experts"  # the orders of rows


def dense_layers(values: Values) -> Iterator[tuple[Node, _Dense]]:
    """Each begins where the scores of a top-k are scattered over all experts."""
    for node in values.draft.calls(aten.scatter.src):
        given, shape = arguments(node), shape_of(node)
        chosen = shape_of(given["index"])
        is_top_k = len(shape) == 2 and top_k_of(given["index"]) == shape[1] and dims_of(node) == [1]
        is_filled = fill_of(given["self"]) is not None and shape_of(given["src"]) == chosen
        if is_top_k and is_filled and chosen[0] == shape[0] and isinstance(chosen[1], int):
            yield node, _Dense(values, node)


class _Dense(Rows):
    def __init__(self, values: Values, scatter: Node) -> None:
        (self._tokens, experts), self._scatter = shape_of(scatter), scatter
        self.choices = operand(scatter, 2)
        super().__init__(
            values, shape_of(scatter), fixed(shape_of(self.choices)[1]), fixed(experts)
        )

    def rewrite(self) -> None:
        inside = reachable([self._scatter], self.later)
        for end in [node for node in self.draft.step.nodes if node in inside]:
            if name_of(end) != "sum" or len(shape_of(rows := operand(end))) != 3:
                continue
            order = BY_EXPERT if dims_of(end) == [0] else BY_TOKEN if dims_of(end) == [1] else ""
            self.steps = {}
            try:
                if not self._lies(rows, order) or self.plan(Key((rows,), order)) != 0:
                    continue
            except Unrecognized:  # it runs as the model has it, at the model's cost
                continue
            if self.multiplies:
                with self.draft.before(end):
                    answers = self.draft.cast(self.build(), self.draft.type_of(end).dtype)
                    total = self.values.reshaped(self.total(answers), shape_of(end))
                self.replace(end, total)

    def _leading(self, order: str) -> list[Dim]:
        return [self.experts, self._tokens] if order == BY_EXPERT else [self._tokens, self.experts]

    def _lies(self, node: Node, order: str) -> bool:
        """Whether its first two dimensions are the experts and the tokens, in this order."""
        return bool(order) and self.values.are_equal(shape_of(node)[:2], self._leading(order))

    def source(self, key: Key) -> Step | None:
        (node,), order = key
        name = name_of(node)
        if node is self._scatter and order == BY_TOKEN:
            scores, fill = operand(node, 3), fill_of(operand(node))
            return Step([], lambda: self.emit(aten.unsqueeze.default, scores, 2), lambda: fill)
        if permutation(node) in ([1, 0], [1, 0, 2]) and self._lies(node, order):
            return same_as(Key((operand(node),), BY_TOKEN if order == BY_EXPERT else BY_EXPERT))
        if order != BY_EXPERT:
            return None
        if name == "repeat" and self.is_matrix(node):
            repeats = arguments(node)["repeats"]
            is_tiled = list(repeats) == [self.experts, *[1] * (len(repeats) - 1)]
            return self.of_tokens(operand(node), shape_of(node)[-1]) if is_tiled else None
        if name in ("bmm", "matmul") and len(shape_of(node)) == 3 and self._lies(node, order):
            x, weights = self.broadcast(key.operand(), node), operand(node, 1)
            if (
                isinstance(x, Key)
                and len(shape_of(weights)) == 3
                and shape_of(weights)[0] == self.experts
            ):
                return self.linear(x, lambda: weights, lambda rest: 0 if rest == 0 else None)
        return None

    def spread(self, key: Key, result: Node) -> Step:
        (node,), order = key
        if len(shape_of(result)) != 3 or not self._lies(result, order):
            return super().spread(key, result)
        *leading, width = (1, *shape_of(node))[-3:]
        if leading[order == BY_TOKEN] == 1:
            return self.of_tokens(node, width)
        return (
            Step([], lambda: self.look_up(node)) if is_float(node) else super().spread(key, result)
        )
