"""What a mean divides by, where that can differ between runs or ranks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Dim,
    Draft,
    Kind,
    Size,
    TensorType,
    info,
    inputs_first,
    is_float,
    is_random,
    literals,
    op_name,
    operand,
    tensor_type,
    value_type,
)

from .gradient_paths import is_scalar

aten = torch.ops.aten

# These change neither how many elements a tensor has nor, beyond rounding, what they are.
RELABELING = frozenset(
    {"alias", "cast", "clone", "contiguous", "flatten", "reshape", "squeeze", "unsqueeze"}
)
# An empty run weighs this much: nothing beside any other, but runs that are all empty weigh alike.
_LEAST_WEIGHT = 2.0**-60


@dataclass(frozen=True)
class Count:
    """A product of scalars and dynamic sizes, each to the power of 1 or -1.

    Constant factors are left out, since only the ratios between runs matter.
    """

    factors: tuple[tuple[Node | Size, int], ...] = ()

    def __mul__(self, other: Count) -> Count:
        return Count(self.factors + other.factors)

    def __pow__(self, power: int) -> Count:
        return Count(tuple((factor, own * power) for factor, own in self.factors))

    @staticmethod
    def of(*factors: Node | Dim) -> Count:
        return Count(tuple((f, 1) for f in factors if isinstance(f, Node | Size)))


class Counts:
    """Tells which counts are proportional, however each is spelled, and computes them."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._numbers: dict[Node, int] = {}
        self._expressions: dict[Hashable, int] = {}
        self._varying: set[Node] = set()

    def varies(self, node: Node) -> bool:
        """Whether it is computed from feeds, draws or dynamic sizes."""
        self._number(node)
        return node in self._varying

    def key(self, count: Count) -> Hashable:
        """Equal for proportional counts, and empty for a constant one."""
        scalars, sizes = self._reduced(count)
        dims = self._draft.body.dims

        def product(at: dict[str, int]) -> float:
            return math.prod(max(size.evaluate(at), 1e-9) ** power for size, power in sizes)

        ratios = {name: product(dims | {name: 7 * n}) / product(dims) for name, n in dims.items()}
        growth = [(name, round(r, 9)) for name, r in ratios.items() if not math.isclose(r, 1)]
        return (*sorted((self._number(node), power) for node, power in scalars), *growth)

    def emit(self, count: Count) -> Node:
        """The count as a positive fp32 scalar."""
        draft, (scalars, sizes) = self._draft, self._reduced(count)
        total = draft.emit(aten.ones.default, [], dtype=torch.float32)
        for factor, power in (*scalars, *sizes):
            if isinstance(factor, Node):
                factor = draft.cast(draft.emit(aten.reshape.default, factor, []), torch.float32)
                if power < 0:
                    factor = draft.emit(aten.clamp_min.default, factor, _LEAST_WEIGHT)
            total = draft.emit(aten.mul.Tensor if power > 0 else aten.div.Tensor, total, factor)
        return draft.emit(aten.clamp_min.default, total, _LEAST_WEIGHT)

    def _reduced(self, count: Count) -> tuple[list[tuple[Node, int]], list[tuple[Size, int]]]:
        """The scalars that vary and do not cancel, and the sizes."""
        powers, first = Counter[int](), dict[int, Node]()
        for factor, power in count.factors:
            if isinstance(factor, Node) and self.varies(factor):
                powers[self._number(factor)] += power
                first.setdefault(self._number(factor), factor)
        # A loss that is multiplied by a sum of floats, such as a reward, has that as a coefficient.
        kept = {n: p for n, p in powers.items() if p > 0 or _is_tally(first[n])}
        scalars = [(first[n], p // abs(p)) for n, p in kept.items() for _ in range(abs(p))]
        return scalars, [(f, power) for f, power in count.factors if isinstance(f, Size)]

    def _number(self, root: Node) -> int:
        """Value numbering: nodes that hold the same elements in the same order share a number."""

        def unnumbered(node: Node) -> list[Node]:
            return [n for n in node.all_input_nodes if n not in self._numbers]

        for node in inputs_first([root] if root not in self._numbers else [], unnumbered):
            self._numbers[node] = self._expressions.setdefault(
                self._expression(node), len(self._expressions)
            )
            if self._is_source(node) or not self._varying.isdisjoint(node.all_input_nodes):
                self._varying.add(node)
        return self._numbers[root]

    def _is_source(self, node: Node) -> bool:
        if node.op == "placeholder":
            return info(node).name in self._draft.body.feeds
        return is_random(node) or any(isinstance(x, Size) for x in literals(node))

    def _expression(self, node: Node) -> Hashable:
        if node.op == "placeholder":
            variable = self._draft.body.variables.get(info(node).name)
            return variable.source if variable and variable.kind is Kind.COPY else info(node).name
        if is_random(node):
            return node
        name = op_name(node.target)
        if name in RELABELING and not _truncates(node):
            return self._expression(operand(node))
        # Reshapes are looked through, so shapes count for the ops that work along dimensions.
        one_input = len(node.all_input_nodes) == 1
        shapeless = one_input and (name in ("eq", "ne", "gt", "ge", "lt", "le") or is_total(node))

        def identity(argument: Node) -> Any:
            found = value_type(argument)
            shape = found.shape if isinstance(found, TensorType) and not shapeless else None
            return self._numbers[argument], shape

        given = node.args[:1] if is_total(node) else (node.args, node.kwargs)
        return name, repr(map_arg(given, identity))


def is_total(node: Node) -> bool:
    """Whether it is the sum of all the elements of a tensor."""
    return op_name(node.target) == "sum" and is_scalar(node)


def _is_tally(node: Node) -> bool:
    while op_name(node.target) in RELABELING or is_total(node):
        node = operand(node)
    return not is_float(node)


def _truncates(node: Node) -> bool:
    before, after = tensor_type(operand(node)).dtype, tensor_type(node).dtype
    to_integer = before.is_floating_point and not after.is_floating_point
    return to_integer or after == torch.bool != before
