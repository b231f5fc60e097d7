"""Recognizes attention masks that allow everything, or that are causal, whatever the sizes."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import info, literals, tensor_type
from stepgraph._ir.op import Op, arguments, is_random, set_argument
from stepgraph._ir.ordering import inputs_first
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.variables import Kind

aten = torch.ops.aten
FULL, CAUSAL = "all-true", "causal"
_LONGEST = 10_000
_FORBIDDING = -1e4  # added to a score, this leaves a weight of exactly 0


class MaskFolder:
    """A mask made from sizes and constants alone is computed here, at several sizes.

    A sliding window looks causal until the length passes it, so one length lies beyond all
    the numbers that the mask is made from.
    """

    def __init__(self, body: Body) -> None:
        self._body = body
        self._kinds: dict[Any, str | None] = {}

    def fold(self, node: Node) -> list[str]:
        """Drop the mask of an attention node if it can be; returns its kind if so."""
        if node.target is not aten.scaled_dot_product_attention.default:
            return []
        given = arguments(node)
        if given["attn_mask"] is None or given["is_causal"]:
            return []
        key = (
            given["attn_mask"],
            *(tensor_type(given[name]).shape[-2] for name in ("query", "key")),
        )
        if key not in self._kinds:
            self._kinds[key] = self._kind(given["attn_mask"], *key[1:])
        if not (kind := self._kinds[key]):
            return []
        set_argument(node, "attn_mask", None)
        set_argument(node, "is_causal", kind == CAUSAL)
        return [kind]

    def _kind(self, mask: Node, queries: Any, keys: Any) -> str | None:
        nodes = inputs_first([mask])
        if not all(map(self._is_fixed, nodes)):
            return None
        probes = self._probes(nodes, {*_names(queries), *_names(keys)})
        possible = {FULL, CAUSAL} if probes else set()
        for dims in probes:
            try:
                allowed = _allowed(self._evaluate(nodes, dims))
            except (RuntimeError, IndexError):
                return None
            if allowed is None:
                return None
            lower = torch.ones(
                evaluate(queries, dims), evaluate(keys, dims), dtype=torch.bool
            ).tril()
            possible &= {
                k for k, form in ((FULL, True), (CAUSAL, lower)) if (allowed == form).all()
            }
            if not possible:
                return None
        return min(possible, default=None)

    def _is_fixed(self, node: Node) -> bool:
        if node.op == "placeholder":  # a buffer will not do: users can assign it
            variable = self._body.variables.get(info(node).name)
            return variable is not None and variable.kind is Kind.CONSTANT
        return not (is_random(node) or (isinstance(node.target, Op) and node.target.takes_context))

    def _probes(self, nodes: list[Node], lengths: set[str]) -> list[dict[str, int]]:
        """Sizes to try; none if those that would settle it are too large."""
        given = [x for node in nodes for x in self._literals(node)]
        used = sorted(lengths.union(*map(_names, given)))
        numbers = {abs(x) for x in given if isinstance(x, int | float) and _FORBIDDING < x < 2**24}
        beyond = int(sum(numbers)) + 3
        rows = [name for name in used if name not in lengths]
        base = self._body.dims | dict.fromkeys(rows, 2)
        base = base if self._allows(base) else self._body.dims
        small = itertools.product((1, 2, 5), repeat=len(used))
        probes = [base, *(base | dict(zip(used, sizes, strict=True)) for sizes in small)]
        probes += [base | {name: self._body.dims[name]} for name in rows]
        for names in {*((name,) for name in lengths), tuple(sorted(lengths))} - {()}:
            longest = (base | dict.fromkeys(names, n) for n in range(min(beyond, _LONGEST), 0, -1))
            probes.append(next(filter(self._allows, longest), base))
            if probes[-1][names[0]] == _LONGEST:
                return []
        return list(filter(self._allows, probes))

    def _literals(self, node: Node) -> list[Any]:
        if node.op != "placeholder":
            return literals(node)
        value = self._body.values[info(node).name]
        return [*value.shape, *([value.item()] if value.numel() == 1 else [])]

    def _allows(self, dims: dict[str, int]) -> bool:
        return all(condition.evaluate(dims) for condition in self._body.conditions)

    def _evaluate(self, nodes: list[Node], dims: dict[str, int]) -> Tensor:
        context, values = Context(torch.device("cpu"), dims), dict[Node, Any]()
        for node in nodes:
            stored = node.op == "placeholder"
            values[node] = (
                self._body.values[info(node).name]
                if stored
                else call(node, values.__getitem__, context)
            )
        return values[nodes[-1]]


def _names(value: Any) -> frozenset[str]:
    return value.names if isinstance(value, Size) else frozenset()


def _allowed(mask: Tensor) -> Tensor | None:
    """Where attention is allowed; None for an additive mask that does more than forbid."""
    if mask.dtype == torch.bool:
        return mask
    allowed = mask == 0
    return allowed if (allowed | (mask <= _FORBIDDING)).all() else None
