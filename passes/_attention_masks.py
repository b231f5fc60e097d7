"""Recognizes attention masks that allow everything, or that are causal, whatever the sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import info, tensor_type
from stepgraph._ir.op import Op, arguments, is_random, set_argument
from stepgraph._ir.ordering import inputs_first
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.variables import Kind

aten = torch.ops.aten
FULL, CAUSAL = "all-true", "causal"
_LONGEST_PROBE = 10_000
_FORBIDDING = -1e4  # added to a score, this leaves a weight of exactly 0


class MaskFolder:
    """A mask made from sizes and constants alone is computed here, at several sizes.

    A sliding window looks causal until the length passes it, so one of those sizes lies beyond all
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
            self._kinds[key] = self._kind(*key)
        if not (kind := self._kinds[key]):
            return []
        set_argument(node, "attn_mask", None)
        set_argument(node, "is_causal", kind == CAUSAL)
        return [kind]

    def _kind(self, mask: Node, queries: Any, keys: Any) -> str | None:
        nodes = inputs_first([mask])
        if not all(map(self._is_fixed, nodes)):
            return None
        possible = {FULL, CAUSAL}
        for dims in self._probes(nodes, {*_names(queries), *_names(keys)}):
            if dims is None:
                return None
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
        return min(possible)

    def _is_fixed(self, node: Node) -> bool:
        if node.op == "placeholder":  # a buffer will not do: users can assign it
            variable = self._body.variables.get(info(node).name)
            return variable is not None and variable.kind is Kind.CONSTANT
        return not (is_random(node) or (isinstance(node.target, Op) and node.target.takes_context))

    def _probes(self, nodes: list[Node], lengths: set[str]) -> Iterator[dict[str, int] | None]:
        """Sizes to try; None if the sizes that would settle it are too large."""
        body, literals = self._body, list[Any]()
        for node in nodes:
            map_aggregate((node.args, node.kwargs), literals.append)
            if node.op == "placeholder":
                value = body.values[info(node).name]
                literals += [*value.shape, *([value.item()] if value.numel() == 1 else [])]
        numbers = {
            abs(x) for x in literals if isinstance(x, int | float) and _FORBIDDING < x < 2**24
        }
        used = sorted({name for x in literals for name in _names(x)} | lengths)
        small = {
            name: 2 if name in used and name not in lengths else n for name, n in body.dims.items()
        }
        yield small
        for sizes in itertools.product((1, 2, 5), repeat=len(used)):
            if self._allows(dims := {**small, **dict(zip(used, sizes, strict=True))}):
                yield dims
        beyond = int(sum(numbers)) + 3
        for names in {*((name,) for name in used), tuple(sorted(lengths))} - {()}:
            base = {
                n: min(size, 2) if n not in lengths or len(names) == 1 else size
                for n, size in small.items()
            }
            base = base if self._allows(base) else small
            longest = range(min(beyond, _LONGEST_PROBE), 0, -1)
            size = next((n for n in longest if self._allows(base | dict.fromkeys(names, n))), 0)
            if size:
                yield base | dict.fromkeys(names, size) if size < _LONGEST_PROBE else None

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
