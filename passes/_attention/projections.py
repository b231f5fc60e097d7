"""Keeps query, key and value in the one matrix that their projection gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import Draft, absorbing, arguments, operand, tensor_type
from stepgraph.ops import norm_rotary, rotary
from stepgraph.passes._fusion.dense_layers import Dense, with_rows

from .columns import BATCH, HEADS, POSITIONS, Heads, Tracer
from .rotations import Entry, Rotation, angles

aten = torch.ops.aten


@dataclass(frozen=True)
class Projection:
    """A layer whose columns are the heads, and go nowhere else. On the way, query and key may be
    normalized, rotated and scaled."""

    layer: Dense
    sizes: tuple[Any, ...]  # the batch, the positions, the query's and the key's heads, their width
    norms: list[Node]
    rotation: Rotation
    factor: float  # of the scores
    between: set[Node]

    @staticmethod
    def of(attention: Node, heads: list[Node], repeats: set[Node]) -> Projection | None:
        """`repeats` are the ops between the `heads` and the attention."""
        tracer = Tracer()
        parts = [part for part in map(tracer.heads, heads) if part]
        if [part.part for part in parts] != [0, 1, 2] or len({part.layer for part in parts}) > 1:
            return None
        (query, key, value), shapes = parts, [tensor_type(node).shape for node in heads]
        if {part.axes for part in parts} != {(BATCH, HEADS, POSITIONS)} or shapes[1] != shapes[2]:
            return None
        if not value.is_plain or value.norm or value.factor != 1 or query.factor * key.factor <= 0:
            return None
        if query.columns.tolist() != key.columns.tolist() or _kind(query) != _kind(key):
            return None
        layer, (batch, queries, positions, width), keys = query.layer, shapes[0], shapes[1][1]
        weight, between = tensor_type(layer.weight), tracer.passed | repeats
        is_whole = weight.shape[layer.transposed] == (queries + 2 * keys) * width  # type: ignore[operator]
        if not is_whole or weight.dtype != tensor_type(attention).dtype:
            return None
        if not all(user in between or user is attention for n in between for user in n.users):
            return None
        if not (rotation := Rotation.of(query.columns.tolist())):
            return None
        norms, sizes = [p.norm for p in parts if p.norm], (batch, positions, queries, keys, width)
        return Projection(layer, sizes, norms, rotation, query.factor * key.factor, between)

    def scale(self, given: float | None) -> float | None:
        """Attention's scale with the factors of query and key."""
        if self.factor == 1:
            return given
        return self.factor * (self.sizes[-1] ** -0.5 if given is None else given)

    def packed(
        self, draft: Draft, known: dict[tuple[Entry, ...], Node]
    ) -> tuple[Node, Node | None]:
        """The first two operands of packed_attention. `known` has the angles of earlier layers."""
        layer, rotation, (*rows, queries, keys, width) = self.layer, self.rotation, self.sizes
        # Attention's backward can sum the gradient of a bias only if nothing lies between.
        bias = None if self.norms or rotation.cos or not layer.is_plain else layer.bias
        packed = layer.node
        if layer.is_plain:
            with draft.before(layer.node):
                own = draft.emit(aten.detach.default, bias) if bias else layer.bias
                x = with_rows(draft, layer.x, tuple(rows))
                packed = draft.emit(aten.linear.default, x, layer.linear_weight(draft), own)
        packed = with_rows(draft, packed, tuple(rows))
        if not (self.norms or rotation.cos):
            return packed, bias
        for entries in (rotation.cos, rotation.sin):
            if entries and entries not in known:
                known[entries] = angles(draft, entries)
        tables = known.get(rotation.cos), known.get(rotation.sin)
        if not self.norms and len(rotation.cos) == width and not rotation.interleaved:
            return absorbing(
                draft.emit(rotary, packed, *tables, queries + keys), self.between
            ), None
        given = [arguments(norm) for norm in self.norms] or [{}, {}]
        fused = draft.emit(
            norm_rotary,
            packed,
            *([norm.get(name) for norm in given] for name in ("weight", "shift")),
            *tables,
            heads=[queries, keys],
            width=width,
            eps=given[0].get("eps"),
            rms=given[0].get("rms", True),
            across_heads=any(map(_is_across_heads, self.norms)),
            interleaved=rotation.interleaved,
        )
        return absorbing(fused, self.between), None


def _is_across_heads(norm: Node) -> bool:
    return len(tensor_type(operand(norm)).shape) == 3


def _kind(heads: Heads) -> object:
    """What the norms of query and key must share."""
    given = heads.norm and arguments(heads.norm)
    return heads.norm and given and (given["eps"], given["rms"], _is_across_heads(heads.norm))
