"""Sorts what a model does to attention's scores into a mask, a fill and a bias."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Draft,
    Pattern,
    Size,
    arguments,
    evaluate,
    is_float,
    operand,
    tensor_type,
)
from stepgraph.ops import FORBIDDING, saturating_cast

from .mask_structure import StructureReader, UnstructuredError
from .mask_values import Values, called, unrounded
from .masks import CAUSAL, MaskFolder

aten = torch.ops.aten
_MASKING = -1000  # what is added to a score that can often be skipped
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
        self._reshaped = functools.cache(lambda x, *to: draft.emit(aten.reshape.default, x, [*to]))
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
            bias = self._unrepeated(bias)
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
        for part in sorted(parts, key=self._fill_of):  # the lowest forbids most surely
            chosen = self.selection(part)
            if self.values.constant(part) == 0:
                continue
            if not mask and self._forbids(part):
                mask = Mask(part, frozenset({0}), self._fill_of(part))
            elif not mask and chosen and chosen.fill <= _MASKING and len(parts) == 1:
                mask = chosen.mask("bias")
                biases.append(unrounded(chosen.kept))
            else:
                biases.append(part)
        return mask, biases

    def _fill_of(self, node: Node) -> float:
        """Its one value besides 0, if it has but one."""
        others = (self.values.of(node) or frozenset()) - {0}
        return float(*others) if len(others) == 1 else 0

    def _forbids(self, node: Node) -> bool:
        return self._fill_of(node) <= _MASKING

    def _parts(self, node: Node) -> list[Node]:
        """Of a sum that has a mask among them."""
        node = unrounded(node)
        if not self._forbids(node) and called(node) == "add" and _SUM.match(node):
            terms = [x for x in node.args if isinstance(x, Node) and is_float(x)]
            parts = [part for x in terms for part in self._parts(x)] if len(terms) == 2 else []
            if any(map(self._forbids, parts)):
                return parts
        return [node]

    def _unrepeated(self, bias: Node) -> Node:
        """Without the copies that a model makes along the batch, as Swin does of its windows."""
        name, shape = called(bias), tensor_type(bias).shape
        if name not in ("add", "expand", "repeat", "reshape", "unsqueeze") or len(shape) != 4:
            return bias
        source = operand(bias)
        if name == "expand":
            return self._unrepeated(source)
        if name == "add" and len(bias.all_input_nodes) == len(bias.args) == 2 and not bias.kwargs:
            terms = [self._unrepeated(x) for x in bias.all_input_nodes]
            batches = {(1, 1, 1, 1, *tensor_type(x).shape)[-4] for x in terms} - {1}
            if len(batches) < 2 and terms != bias.all_input_nodes:
                return self._emit(aten.add.Tensor, *terms)
        if period := _period(bias):
            return self._reshaped(period[0], period[1], *shape[1:])
        return bias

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


def _period(node: Node) -> tuple[Node, int] | None:
    """If the node holds one block again and again along its first dimension: that, and its rows."""
    shape, copies = tensor_type(node).shape, node
    while called(copies) in ("reshape", "unsqueeze"):
        copies = operand(copies)
    if called(copies) not in ("expand", "repeat"):
        return None
    block, whole = operand(copies), tensor_type(copies).shape
    own = (*[1] * len(whole), *tensor_type(block).shape)[-len(whole) :]
    leads = own[:-2], shape[1:-2]
    if (
        own[1:] != whole[1:]
        or own[-2:] != shape[-2:]
        or any(isinstance(n, Size) for n in sum(leads, ()))
    ):
        return None
    matrices, in_a_row = (math.prod(evaluate(n, {}) for n in lead) for lead in leads)
    rows, rest = divmod(matrices, in_a_row)
    return None if rest else (block, rows)
