from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Body,
    Draft,
    Kind,
    Pass,
    Phase,
    Role,
    annotate,
    arguments,
    grad_parts,
    info,
    is_computation,
    is_item,
    is_random,
    is_repeatable,
    item_index,
    items,
    operand,
    reachable,
    tensor_type,
)
from stepgraph.ops import add_norm, after, backward_reached, cast, grad, replay_dropout
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import Patterns, check_names, outermost_modules

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class Recompute(Pass):
    """Keep only a region's inputs for the backward, and run its ops again there.

    Each `torch.utils.checkpoint` in the model is a region. Nothing is drawn twice: dropout keeps
    its mask, and attention with dropout its result. Buffers, such as batch norm's statistics, are
    written once.

    Args:
        modules: Patterns of modules, each call of which is a region too.

    Example:
        >>> lean = forward.apply(P.Backward(), P.Recompute(["0", "1"]), P.Sgd(0.1))
    """

    modules: Patterns = ()

    phase: ClassVar[Phase] = Phase.BACKWARD
    requires: ClassVar[tuple[str, ...]] = ("gradients",)

    def __post_init__(self) -> None:
        check_names(self, "modules")

    def rewrite(self, draft: Draft) -> None:
        chosen = outermost_modules(draft.body, self.modules, "modules")
        backward = draft.calls(grad)
        # A grad with keywords is the work of an earlier Recompute.
        grads = {operand(node): node for node in backward if not node.kwargs}
        regions = _regions(draft.body, chosen, grads)
        counts = [count for region in regions if (count := _Replay(draft, region, grads).emit())]
        if counts:
            draft.note(f"{sum(counts)} ops in {len(counts)} regions run again")
        else:
            draft.note("no module in modules and no checkpoint region has a backward to serve")


def _regions(body: Body, chosen: Mapping[str, str], grads: Mapping[Node, Node]) -> list[list[Node]]:
    """Runs of forward ops. Any cut gives the same results; these cuts keep the least."""
    regions: list[list[Node]] = []
    current: Hashable = None
    first_use: set[Node] = set()
    for node in body.graph.nodes:
        if not is_computation(node) or info(node).role is not Role.FORWARD:
            continue
        key = next((chosen[m] for m in info(node).modules if m in chosen), info(node).checkpoint)
        if key is None:
            current = None if node in grads else current  # a mask made in between ends nothing
            continue
        # Two calls of a module in a row, as of a shared layer, show by reading the same weights.
        weights = _weights(body, node)
        if key != current or (isinstance(key, str) and first_use and first_use <= weights):
            regions.append([])
            current, first_use = key, set()
        first_use = first_use or weights
        regions[-1] += [node, *items(node).values()]
    return regions


def _weights(body: Body, node: Node) -> set[Node]:
    """The parameters that an op computes with, directly or through a cast."""
    inputs = [] if node.target is cast else node.all_input_nodes
    sources = (operand(n) if n.target is cast else n for n in inputs)
    state = {n: body.variables.get(info(n).name) for n in sources if n.op == "placeholder"}
    return {n for n, found in state.items() if found and found.kind in (Kind.PARAMETER, Kind.COPY)}


class _Replay:
    """Copies one region to just before its first grad op, and points its grad ops at the copies."""

    def __init__(self, draft: Draft, region: list[Node], grads: Mapping[Node, Node]) -> None:
        self._draft, self._region = draft, region
        self._grads = {node: grads[node] for node in region if node in grads}
        self._replayable = set(filter(_is_replayable, region))
        self._values: dict[Node, Node] = {}  # what the backward reads for each forward value
        self._sums = [node for node in region if _sums_its_inputs(node, region)]

    def emit(self) -> int:
        """Returns how many ops were copied."""
        moved = [node for node in self._grads if node in self._replayable]
        # An op that draws inside keeps its tape, but gives up the inputs that are computed again.
        lent = {
            node: [n for n in grad_parts(backward)[2] if n in self._replayable]
            for node, backward in self._grads.items()
            if node not in self._replayable and node.target is not aten.native_dropout.default
        }
        needed = reachable(moved + [n for inputs in lent.values() for n in inputs], self._sources)
        if not needed:
            return 0
        first = min(self._grads.values())
        with self._draft.before(first):
            self._token = self._draft.emit(
                backward_reached, next(filter(None, grad_parts(first)[1]))
            )
            for node in filter(needed.__contains__, self._sums):
                self._resume_from_the_sum(node)
            for node in self._region:
                if node in needed:
                    self._values[node] = self._copy(node)
            for node in moved:
                _, cotangents, wrt = grad_parts(self._grads[node])
                self._grads[node].args = (self._values[node], cotangents, [*map(self._value, wrt)])
        for node, inputs in lent.items():
            wrt = grad_parts(self._grads[node])[2]
            again = [self._values[n] if n in inputs else None for n in wrt]
            self._grads[node].kwargs = {"again": again} if inputs else {}
        return sum(is_computation(self._values[node]) for node in needed)

    def _resume_from_the_sum(self, norm: Node) -> None:
        """The sum stands for one term and zeros for the others, which changes no gradient."""
        residual, *terms = _terms(norm)
        total = self._values[residual] = self._draft.emit(after, items(norm)[0], self._token)
        for term in terms:
            shape, dtype = list(tensor_type(term).shape), tensor_type(term).dtype
            self._values[term] = self._draft.emit(aten.new_zeros.default, total, shape, dtype=dtype)

    def _sources(self, node: Node) -> list[Node]:
        """The values that must be computed again before this one can be."""
        inputs = [operand(operand(node))] if _is_dropped_out(node) else node.all_input_nodes
        return [n for n in inputs if n in self._replayable]

    def _copy(self, node: Node) -> Node:
        target: Any = node.target
        args, kwargs = node.args, node.kwargs
        if _is_dropped_out(node):
            dropout = operand(node)
            target = replay_dropout
            args = (operand(dropout), self._mask_of(dropout), arguments(dropout)["p"])
        args, kwargs = map_arg((args, kwargs), self._value)
        name = f"{info(node).name}@again" if info(node).name else ""
        about = dataclasses.replace(info(node), role=Role.BACKWARD, name=name, site="")
        with self._draft.emitting(about):
            return self._draft.emit(target, *args, **kwargs)

    def _value(self, node: Node) -> Node:
        """The copy of a value; or, if it is kept, the value once the backward has come this far."""
        if node not in self._values:
            is_state = node.op == "placeholder" and info(node).name not in self._draft.body.feeds
            kept = node if is_state else self._draft.emit(after, node, self._token)
            self._values[node] = kept
        return self._values[node]

    def _mask_of(self, dropout: Node) -> Node:
        if 1 in items(dropout):
            return items(dropout)[1]
        with self._draft.before(items(dropout)[0]):
            return annotate(self._draft.emit(operator.getitem, dropout, 1), name="@mask")


def _terms(norm: Node) -> list[Node]:
    return [term for name in ("residual", "x", "bias") if (term := arguments(norm)[name])]


def _sums_its_inputs(node: Node, region: Collection[Node]) -> bool:
    """A block's first norm is fused with the last add of the block before. To keep the terms of
    that would be to keep twice as much as the block's input."""
    if node.target is not add_norm or not arguments(node)["x"] or 0 not in items(node):
        return False
    terms, given = _terms(node), list(arguments(node).values())
    return tensor_type(terms[0]) == tensor_type(items(node)[0]) and all(
        term not in region and given.count(term) == 1 and term.users.keys() & region == {node}
        for term in terms
    )


def _is_dropped_out(node: Node) -> bool:
    """Whether the node is the result of a dropout, which its input and its mask give again."""
    if not (is_item(node) and operand(node).target is aten.native_dropout.default):
        return False
    return item_index(node) == 0 and is_random(operand(node))


def _is_replayable(node: Node) -> bool:
    return _is_dropped_out(node) or is_repeatable(operand(node) if is_item(node) else node)
