"""Recognizes attention masks that allow everything, or that are causal, whatever the sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph.ir import (
    Body,
    Context,
    Dim,
    Kind,
    Op,
    Size,
    arguments,
    call,
    evaluate,
    info,
    inputs_first,
    is_repeatable,
    literals,
    set_argument,
    tensor_type,
)
from stepgraph.ops import FORBIDDING

from .mask_values import unrounded
from .position_proofs import Facts, Region, UnprovedError

aten = torch.ops.aten
FULL, CAUSAL = "all-true", "causal"


class MaskFolder:
    """A mask made from sizes and constants alone is computed here, at the example's sizes.

    If any size is dynamic, what that shows must then be proved for all sizes.
    """

    def __init__(self, body: Body) -> None:
        self._body = body
        self.kind = functools.cache(self._kind)

    def fold(self, node: Node) -> list[str]:
        """Drop the mask of an attention node if it can be; returns its kind if so."""
        if node.target is not aten.scaled_dot_product_attention.default:
            return []
        given = arguments(node)
        if given["attn_mask"] is None or given["is_causal"]:
            return []
        lengths = (tensor_type(given[name]).shape[-2] for name in ("query", "key"))
        if not (kind := self.kind(unrounded(given["attn_mask"]), *lengths)):
            return []
        set_argument(node, "attn_mask", None)
        set_argument(node, "is_causal", kind == CAUSAL)
        return [kind]

    def _kind(self, mask: Node, queries: Any, keys: Any) -> str | None:
        nodes = inputs_first([mask])
        if not all(map(self._is_fixed, nodes)):
            return None
        dims = self._body.dims
        try:
            example = self._evaluate(nodes)
        except (RuntimeError, IndexError):
            return None
        allowed = _allowed(example[mask])
        below = torch.ones(evaluate(queries, dims), evaluate(keys, dims), dtype=torch.bool).tril()
        if allowed is None or not (allowed.all() or (allowed == below).all()):
            return None
        shape = (*tensor_type(mask).shape[:-2], queries, keys)
        sizes = [
            x for x in (*shape, *(x for n in nodes for x in literals(n))) if isinstance(x, Size)
        ]
        if names := sorted({name for size in sizes for name in size.names}):
            return _proved_kind(mask, shape, Facts(names, self._body.conditions, example))
        return FULL if allowed.all() else CAUSAL

    def _is_fixed(self, node: Node) -> bool:
        if node.op == "placeholder":  # a buffer will not do: users can assign it
            variable = self._body.variables.get(info(node).name)
            return variable is not None and variable.kind is Kind.CONSTANT
        needs_a_run = isinstance(node.target, Op) and node.target.takes_context
        return is_repeatable(node) and not needs_a_run

    def _evaluate(self, nodes: list[Node]) -> dict[Node, Any]:
        context, values = Context(torch.device("cpu"), self._body.dims), dict[Node, Any]()
        for node in nodes:
            stored = node.op == "placeholder"
            values[node] = (
                self._body.values[info(node).name]
                if stored
                else call(node, values.__getitem__, context)
            )
        return values


def _proved_kind(mask: Node, shape: Sequence[Dim], facts: Facts) -> str | None:
    sides = ["below"] if shape[-1] == 1 else ["below", "above"]
    try:
        allowed = [_allowed(Region(facts, shape, side).value_of(mask)) for side in sides]
    except (UnprovedError, RecursionError):
        return None
    if not allowed[0] or allowed[-1] is None:
        return None
    return FULL if allowed[-1] else CAUSAL


def _allowed(mask: Tensor) -> Tensor | None:
    """Where attention is allowed; None for an additive mask that does more than forbid."""
    if mask.dtype == torch.bool:
        return mask
    allowed = mask == 0
    return allowed if (allowed | (mask <= FORBIDDING)).all() else None
