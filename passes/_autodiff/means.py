"""Takes a loss apart into means, and finds what each is a mean over.

A loss `S / n`, with S a sum over the batch, has the gradient of one large batch if runs are
weighted by n. The walk goes from the loss down through the ops that are linear in it, and collects
what they divide by, until it reaches the losses of single examples.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Draft,
    Size,
    ancestors,
    arguments,
    info,
    is_computation,
    is_float,
    op_name,
    operand,
    set_argument,
    tensor_type,
)

from .counts import RELABELING, Count, Counts
from .gradient_paths import is_scalar

aten = torch.ops.aten

# A value and its reader, through which a gradient passes. The loss itself has no reader.
Edge = tuple[Node | None, Node]

_LINEAR = RELABELING | {"neg", "nan_to_num", "rsub", "pack_tokens", "unpack_tokens"}
_JOINING = ("add", "sub", "rsub", "stack", "cat", "where")
_LARGEST_EPSILON = 1e-3  # more than this, added to a count, is part of the count


@dataclass
class Mean:
    """The terms of a loss that are means over one count, by the edges where each begins."""

    count: Count
    edges: list[Edge] = field(default_factory=list)


@dataclass
class Terms:
    means: list[Mean]  # one with a constant count comes first
    others: list[Node]  # functions of a whole batch, which no weighting can make exact
    divisors: dict[Edge, Node]  # the count that an edge's gradient is divided by, which may be 0


@dataclass(frozen=True)
class _Path:
    """What the walk has met between the loss and a node."""

    count: Count = field(default_factory=Count)
    # Scalar feeds that divide. They are a sum's count, but only a coefficient of a mean.
    given: Count = field(default_factory=Count)
    averaged: bool = False
    # A coefficient is a statistic of the batch, as the experts' loads are in a balance loss.
    batchwide: bool = False


def find_terms(draft: Draft, counts: Counts, loss: Node, active: Collection[Node]) -> Terms:
    """`active` are the values that have gradients."""
    walk = _Walk(draft, counts, loss, active)
    found: dict[Edge, list[tuple[Count | None, bool]]] = {}
    for edge, count, is_exact in walk.leaves():
        found.setdefault(edge, []).append((count, is_exact))
    means: dict[Hashable, Mean] = {}
    others = []
    for edge in sorted(found, key=lambda edge: not all(exact for _, exact in found[edge])):
        count, keys = found[edge][0][0], {c and counts.key(c) for c, _ in found[edge]}
        is_exact = len(keys) == 1 and all(exact for _, exact in found[edge])
        # A term that cannot be exact anyway is not worth a backward of its own.
        if count and (is_exact or not means or counts.key(count) in means):
            means.setdefault(counts.key(count), Mean(count)).edges.append(edge)
        if not is_exact:
            others.append(edge[1])
    return Terms([means[key] for key in sorted(means, key=bool)], others, walk.divisors)


class _Walk:
    def __init__(self, draft: Draft, counts: Counts, loss: Node, active: Collection[Node]) -> None:
        self._draft, self._counts, self._loss, self._active = draft, counts, loss, active
        self.divisors: dict[Edge, Node] = {}
        self._per_example: set[Node] = set()  # values that still have the batch's dimension
        for node in draft.step.nodes:
            fed = node.op == "placeholder" and info(node).name in draft.body.feeds
            drawn = not node.all_input_nodes and is_computation(node) and counts.varies(node)
            if fed or drawn or not self._per_example.isdisjoint(node.all_input_nodes):
                self._per_example |= set() if is_scalar(node) or _joins_rows(node) else {node}

    def leaves(self) -> Iterator[tuple[Edge, Count | None, bool]]:
        """Where the walk ends; the term's count, if it has one; and whether it is a true mean."""
        pending: list[tuple[Edge, _Path]] = [((None, self._loss), _Path())]
        seen = set(pending)
        while pending:
            edge, path = pending.pop()
            node = edge[1]
            if not self._carries_data(node):  # as a penalty on the weights: any weighting is exact
                continue
            if below := self._below(node, path):
                steps = [((node, child), deeper) for child, deeper in reversed(below)]
                pending += [step for step in steps if step not in seen]
                seen.update(steps)
                continue
            if is_loss := _is_reduced_loss(node):
                path = self._through_loss(node, path)
            count = path.count if path.averaged else path.count * path.given
            is_mean = is_loss or node in self._per_example or any(p > 0 for _, p in count.factors)
            yield edge, count if is_mean else None, is_mean and not path.batchwide

    def _carries_data(self, value: Any) -> bool:
        return isinstance(value, Node) and value in self._active and self._counts.varies(value)

    def _below(self, node: Node, path: _Path) -> list[tuple[Node, _Path]]:
        """The values in which `node` is linear. There are none where the walk ends."""
        name = op_name(node.target) if is_computation(node) else ""
        inputs = list(filter(self._carries_data, node.all_input_nodes))
        if name in _JOINING and node not in self._per_example:
            return [(child, path) for child in inputs]
        if len(inputs) != 1:
            return []
        if name in _LINEAR:
            return [(inputs[0], path)]
        if name == "nanmean" and is_scalar(node) and inputs[0] in self._per_example:
            self.divisors[node, inputs[0]] = total = self._draft.emit(_numbers_in, inputs[0])
            return [(inputs[0], replace(path, count=path.count * Count.of(total), averaged=True))]
        if name in ("sum", "nansum", "mean") and node not in self._per_example:
            if name == "mean":
                count = path.count * Count.of(*_reduced_sizes(node))
                over_examples = inputs[0] in self._per_example
                path = replace(path, count=count, averaged=path.averaged or over_examples)
            return [(inputs[0], path)]
        if name not in ("mul", "div") or node.args.count(inputs[0]) != 1:
            return []
        if name == "div" and (node.args[0] is not inputs[0] or node.kwargs.get("rounding_mode")):
            return []
        other = node.args[node.args[0] is inputs[0]]
        for factor, power in self._factors(other, 1 if name == "div" else -1):
            if isinstance(factor, Size) or (is_scalar(factor) and self._is_count(factor)):
                count = Count.of(factor) ** power
                path = replace(path, count=path.count * count, averaged=path.averaged or power > 0)
            elif power > 0 and self._is_given(factor):
                path = replace(path, given=path.given * Count.of(factor))
            else:
                of_batch = not self._per_example.issuperset([factor, inputs[0]])
                if of_batch and self._counts.varies(factor) and not self._is_given(factor):
                    path = replace(path, batchwide=True)
                continue
            if power > 0 and isinstance(factor, Node):
                self.divisors[node, inputs[0]] = factor
        return [(inputs[0], path)]

    def _factors(self, value: Any, power: int) -> Iterator[tuple[Node | Size, int]]:
        """`value ** power` as a product, without the guards that keep a count from being 0."""
        if isinstance(value, Size):
            yield value, power
        if not isinstance(value, Node) or value in self._active:
            return
        name = op_name(value.target) if is_computation(value) else ""
        if bare := _unguarded(value):
            yield from self._factors(bare, power)
        elif name == "reciprocal":
            yield from self._factors(operand(value), -power)
        elif name in ("mul", "div") and not value.kwargs.get("rounding_mode"):
            yield from self._factors(value.args[0], power)
            yield from self._factors(value.args[1], power if name == "mul" else -power)
        elif name == "mean" and is_scalar(value) and power > 0:
            yield self._draft.emit(aten.sum.default, operand(value), dtype=torch.float32), power
            yield from (Count.of(*_reduced_sizes(value)) ** -power).factors
        else:
            yield value, power

    def _is_count(self, value: Any) -> bool:
        """Whether it adds up over the examples."""
        if not isinstance(value, Node) or not is_computation(value):
            return isinstance(value, Size)
        if bare := _unguarded(value):
            return self._is_count(bare)
        name = op_name(value.target)
        if name in ("add", "sub", "rsub", "mul"):
            return any(map(self._is_count, value.args[:2])) and all(
                self._is_count(x) or not (isinstance(x, Node) and self._counts.varies(x))
                for x in value.args[:2]
            )
        return name in ("sum", "count_nonzero")

    def _is_given(self, node: Node) -> bool:
        return self._counts.varies(node) and all(map(is_scalar, ancestors([node])))

    def _through_loss(self, node: Node, path: _Path) -> _Path:
        """Loss ops, torch's and the fused ones, are known by the names of their arguments."""
        draft, given = self._draft, arguments(node)
        if given["reduction"] not in (1, "mean"):
            return path
        if "ignore_index" in given and not is_float(target := given["target"]):
            classes, ignored = given.get("weight"), given["ignore_index"]
            if classes and len(tensor_type(classes).shape) == 1:
                weights = draft.emit(_class_weights, classes, target, ignored)
                if not given.get("label_smoothing"):  # else a batch of such rows has NaN gradients
                    with draft.before(node):
                        target = draft.emit(_ignoring_weightless, classes, target, ignored)
                    set_argument(node, "target", target)
            else:
                weights = draft.emit(aten.ne.Scalar, target, ignored)
            count = Count.of(draft.emit(aten.sum.default, weights, dtype=torch.float32))
        else:
            unreduced = draft.emit(node.target, *node.args, **node.kwargs)  # type: ignore[arg-type]
            set_argument(unreduced, "reduction", 0 if given["reduction"] == 1 else "none")
            count = Count.of(*tensor_type(draft.retype(unreduced)).shape)
        return replace(path, count=path.count * count, averaged=True)


def _numbers_in(x: Tensor) -> Tensor:
    return (~x.isnan()).sum(dtype=torch.float32)


def _class_weights(classes: Tensor, target: Tensor, ignored: int) -> Tensor:
    counted = target != ignored
    return F.embedding(target.long() * counted, classes[:, None])[..., 0] * counted


def _ignoring_weightless(classes: Tensor, target: Tensor, ignored: int) -> Tensor:
    return target.long().masked_fill(_class_weights(classes, target, ignored) == 0, ignored)


def _is_reduced_loss(node: Node) -> bool:
    return is_computation(node) and arguments(node).get("reduction", 0) not in (0, "none")


def _reduced_dims(node: Node) -> list[int]:
    rank = len(tensor_type(operand(node)).shape)
    return [dim % rank for dim in arguments(node).get("dim") or range(rank)] if rank else []


def _reduced_sizes(node: Node) -> list[Dim]:
    return [tensor_type(operand(node)).shape[dim] for dim in _reduced_dims(node)]


def _joins_rows(node: Node) -> bool:
    """Whether it sums over the first dimension, which is the batch's unless it was stacked."""
    if not is_computation(node) or op_name(node.target) not in ("sum", "nansum", "mean"):
        return False
    return 0 in _reduced_dims(node) and op_name(operand(node).target) != "stack"


def _unguarded(node: Node) -> Node | None:
    """`n`, if the node is `n` in another dtype or shape, `n.clamp(min=1)` or `n + 1e-8`."""
    if not is_computation(node):
        return None
    name, tensors = op_name(node.target), node.all_input_nodes
    if name in RELABELING or name == "clamp_min":
        return operand(node)
    if name == "clamp" and arguments(node)["max"] is None:
        return operand(node)
    if name in ("maximum", "max") and len(tensors) == 2:
        computed = [n for n in tensors if n.all_input_nodes and "like" not in op_name(n.target)]
        return computed[0] if len(computed) == 1 else None
    small = name == "add" and isinstance(node.args[1], float) and node.args[1] <= _LARGEST_EPSILON
    return operand(node) if small else None
