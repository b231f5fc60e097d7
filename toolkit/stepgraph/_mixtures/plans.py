"""Rebuilds a mixture for rows that lie as [tokens, k, width].

It plans first, from the mixture's end back to its inputs, and emits only once every op is known.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stepgraph._ops.experts import expert_linear, sum_choices
from stepgraph.ir import (
    Dim,
    TensorType,
    absorbing,
    ancestors,
    arguments,
    describe,
    info,
    inputs_first,
    is_bind,
    is_random,
    tensor_type,
    value_type,
)

from .values import (
    Peers,
    Unrecognized,
    Values,
    operands_of,
    shape_of,
)

aten = torch.ops.aten


class Key(NamedTuple):
    """A value with rows: one node, or one for each expert. Subclasses name its rows' `order`."""

    nodes: Peers
    order: str = ""

    def at(self, *nodes: Node) -> Key:
        return Key(nodes, self.order)

    def operand(self, position: int = 0) -> Key:
        return self.at(*(operands_of(node)[position] for node in self.nodes))

    def argument(self, name: str) -> Key:
        return self.at(*(arguments(node)[name] for node in self.nodes))


def unknown(*_: Any) -> None:
    return None


@dataclass(frozen=True)
class Step:
    """How a value is rebuilt from those that it `needs`.

    `rest` gives, from theirs, the number that it is in the rows that are no choice's, if any.
    """

    needs: Sequence[Key]
    build: Callable[..., Node]
    rest: Callable[..., Any] = unknown
    multiplies: bool = False  # by each expert's own matrix


def same_as(key: Key) -> Step:
    return Step([key], lambda x: x, lambda rest: rest)


class Plan:
    """A value with `count` rows becomes [tokens, k, width], or [tokens, 1, width] if it is the same
    for all of a token's choices. Subclasses know where rows come from, and what `choices` are."""

    choices: Node  # set before `build`

    def __init__(self, values: Values, count: Sequence[Dim], k: int, experts: int) -> None:
        self.values, self.draft, self.emit = values, values.draft, values.draft.emit
        self.count, self.k, self.experts = values.count(count), k, experts
        self.steps: dict[Key, Step] = {}

    def rewrite(self) -> None:
        """Put the common form in the mixture's place, or raise Unrecognized."""
        raise NotImplementedError

    def source(self, key: Key) -> Step | None:
        """The step of an op that arranges rows, or that multiplies all experts' at once."""
        return None

    def spread(self, key: Key, result: Node) -> Step:
        """An operand that is broadcast along some of the dimensions of the result's rows."""
        raise Unrecognized(f"{describe(result)} mixes rows")

    def stacked(self, peers: Peers) -> Node:
        return self.values.stacked(peers)

    def plan(self, root: Key) -> Any:
        """Returns what the root is in the rows that are no choice's."""
        pending = [root]  # not by recursion, since an expert may be deep
        while pending:
            if (key := pending.pop()) not in self.steps:
                self.steps[key] = self.source(key) or self._step(key)
                pending += self.steps[key].needs
        in_order: Any = inputs_first  # it walks any graph
        order = in_order([root], lambda key: self.steps[key].needs)
        self.steps, rests = {key: self.steps[key] for key in order}, dict[Key, Any]()
        for key, step in self.steps.items():
            rests[key] = step.rest(*map(rests.__getitem__, step.needs))
        return rests[root]

    @property
    def multiplies(self) -> bool:
        return any(step.multiplies for step in self.steps.values())

    def build(self) -> Node:
        built: dict[Key, Node] = {}
        for key, step in self.steps.items():
            first, operands = key.nodes[0], [built[need] for need in step.needs]
            about = info(first) if first.op == "call_function" else info(self.choices)
            with self.draft.emitting(dataclasses.replace(about, name="", site="")):
                made = step.build(*operands)
                if isinstance(found := value_type(first), TensorType):
                    made = self.draft.cast(made, found.dtype)
            is_new = made not in operands and not info(made).site and made.op == "call_function"
            built[key] = absorbing(made, key.nodes) if is_new and len(key.nodes) > 1 else made
        return made

    def total(self, answers: Node) -> Node:
        return self.emit(sum_choices, self.each(answers), self.choices, self.experts)

    def later(self, node: Node) -> list[Node]:
        """Its readers, if it has our rows."""
        has_rows = not isinstance(value_type(node), TensorType) or self.width(node) is not None
        return list(node.users) if has_rows else []

    def replace(self, old: Node, new: Node) -> None:
        """Unless something else reads what the experts draw, which must then not be drawn twice."""
        users = list(old.users)
        self.draft.replace(old, new)
        rebuilt = (node for key, step in self.steps.items() if step.needs for node in key.nodes)
        draws = list(filter(is_random, rebuilt))
        live = ancestors(filter(is_bind, self.draft.step.nodes)) if draws else ()
        if kept := [node for node in draws if node in live]:
            for user in users:
                user.replace_input_with(new, old)
            raise Unrecognized(f"{describe(kept[0])} is also read outside the experts")

    def width(self, node: Node) -> Dim | None:
        """Of its rows, if it has ours."""
        shape = shape_of(node)
        for rank in range(len(shape), -1, -1):
            wide = [size for size in shape[rank:] if size != 1]
            if self.values.count(shape[:rank]) == self.count and len(wide) < 2:
                return wide[0] if wide else 1
        return None

    def is_matrix(self, node: Node) -> bool:
        """Whether its rows lie along its last dimension. Otherwise each is one number."""
        return bool(shape_of(node)) and self.values.count(shape_of(node)[:-1]) == self.count

    def each(self, x: Node) -> Node:
        """With a row of its own for each choice."""
        return (
            x if shape_of(x)[1] == self.k else self.emit(aten.expand.default, x, [-1, self.k, -1])
        )

    def of_tokens(self, x: Node, width: Dim) -> Step:
        return Step([], lambda: self.values.reshaped(x, [-1, 1, width]))

    def linear(
        self, x: Key, weights: Callable[[], Node], rest: Callable[..., Any], bias: Any = None
    ) -> Step:
        def build(rows: Node) -> Node:
            return self.emit(expert_linear, rows, self.choices, weights(), bias)

        return Step([x], build, rest, multiplies=True)

    def look_up(self, table: Node) -> Node:
        """Each choice's row of it. As a matmul, whose backward adds in a fixed order."""
        ones = self.emit(aten.ones_like.default, self.choices, dtype=tensor_type(table).dtype)
        rows = self.emit(aten.unsqueeze.default, ones, 2)
        weights = self.values.reshaped(table, [self.experts, 1, -1])
        return self.emit(expert_linear, rows, self.choices, weights, None)

    def _step(self, key: Key) -> Step:
        """That of an op which is no `source`."""
        raise NotImplementedError
