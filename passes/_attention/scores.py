"""Sorts what a model does to attention's scores into a mask, a fill and a bias."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stepgraph.ir import Dim, Draft, Pattern, arguments, is_float, tensor_type
from stepgraph.ops import FORBIDDING, saturating_cast

from .mask_structure import StructureReader, UnstructuredError
from .mask_values import Values, called, unrounded
from .masks import CAUSAL, MaskFolder

aten = torch.ops.aten
_SUM = Pattern("add", Pattern.any("a"), Pattern.any("b"))


class Mask(NamedTuple):
    """Keys are allowed where `node` has one of the values `allowing`."""

    node: Node
    allowing: frozenset[Any]
    fill: float = -math.inf
    replaces: str = ""  # see fused_attention


@dataclass
class Changes:
    """All operands broadcast to the scores, `[batch, heads, queries, keys]`."""

    mask: Mask | None = None
    added: list[Node] = field(default_factory=list)  # masks may be among them
    bias_dtype: torch.dtype | None = None  # if the sum of `added` is to be rounded


class Selection(NamedTuple):
    """`where` or `masked_fill` with a constant on one side."""

    condition: Node
    keeps_where: bool
    kept: Node
    fill: float

    def mask(self, replaces: str) -> Mask:
        return Mask(self.condition, frozenset({self.keeps_where}), self.fill, replaces)


class ScoreReader:
    """Layers that share a mask get the same operands."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self.values = draft, Values(draft)
        self._structure, self._folder = StructureReader(draft, self.values), MaskFolder(draft.body)
        self._mask_operands = functools.cache(self._describe)
        self._emit = functools.cache(draft.emit)
        self.kinds: Counter[str] = Counter()

    def selection(self, node: Node) -> Selection | None:
        name = called(node)
        if name == "masked_fill":
            kept, condition, fill = arguments(node).values()
            sides = [(False, kept, fill)]
        elif name == "where" and len(node.args) == 3:
            condition, first, second = arguments(node).values()
            sides = [(True, first, second), (False, second, first)]
        else:
            return None
        for keeps_where, kept, fill in sides:
            if isinstance(kept, Node) and (value := self.values.constant(fill)) is not None:
                rounded = torch.tensor(value, dtype=torch.float64).to(tensor_type(node).dtype)
                return Selection(condition, keeps_where, kept, rounded.item())
        return None

    def operands(self, changes: Changes, shape: tuple[Dim, ...]) -> dict[str, Any]:
        """Those of fused_attention that are not left at their defaults."""
        mask, biases = self._take_mask(changes)
        found = dict(self._mask_operands(mask.node, mask.allowing, shape)) if mask else {}
        if biases:
            bias = functools.reduce(functools.partial(self._emit, aten.add.Tensor), biases)
            rounds = changes.bias_dtype not in (None, tensor_type(bias).dtype)
            found["bias"] = (
                self._emit(saturating_cast, bias, changes.bias_dtype) if rounds else bias
            )
        # A causal query sees the first key, beside which a fill that low leaves no weight.
        outweighed = mask and mask.fill <= FORBIDDING and found.keys() == {"is_causal"}
        if mask and found.keys() - {"bias"} and mask.fill > -math.inf and not outweighed:
            found |= {"fill": mask.fill, "fill_replaces": mask.replaces}
        kinds = {"ranges": "structured masks", "mask": "dense masks", "bias": "biases"}
        self.kinds.update(kind for name, kind in kinds.items() if name in found)
        return found

    def _take_mask(self, changes: Changes) -> tuple[Mask | None, list[Node]]:
        """The op has one mask, so any other remains a bias."""
        mask, parts = changes.mask, [x for node in changes.added for x in self._parts(node)]
        biases = []
        for part in parts:
            values, chosen = self.values.of(part), self.selection(part)
            if values == {0}:
                continue
            if mask:
                biases.append(part)
            elif values and self._forbids(part):
                mask = Mask(part, frozenset({0}), min(values))
            elif chosen and chosen.fill <= FORBIDDING and len(parts) == 1:
                mask = chosen.mask("bias")
                biases.append(unrounded(chosen.kept))
            else:
                biases.append(part)
        return mask, biases

    def _forbids(self, node: Node) -> bool:
        """Whether it holds 0 and one other value, which leaves no weight."""
        others = (self.values.of(node) or frozenset()) - {0}
        return len(others) == 1 and min(others) <= FORBIDDING

    def _parts(self, node: Node) -> list[Node]:
        """Of a sum that has a mask among them."""
        node = unrounded(node)
        if not self._forbids(node) and called(node) == "add" and _SUM.match(node):
            terms = [x for x in node.args if isinstance(x, Node) and is_float(x)]
            parts = [part for x in terms for part in self._parts(x)] if len(terms) == 2 else []
            if any(map(self._forbids, parts)):
                return parts
        return [node]

    def _describe(
        self, node: Node, allowing: frozenset[Any], shape: tuple[Dim, ...]
    ) -> dict[str, Any]:
        with self._draft.before(node):
            allowed = self.values.is_among(node, allowing)
            if kind := self._folder.kind(allowed, *shape[2:]):
                return {"is_causal": True} if kind == CAUSAL else {}
            try:
                operands = self._structure.operands(node, allowing, shape)
            except UnstructuredError:
                return {"mask": allowed}
            return dict(zip(("ranges", "labels"), operands, strict=False))
