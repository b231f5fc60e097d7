"""The ways in which models lead from a projection to the heads that attention reads."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Pattern,
    arguments,
    is_float,
    is_item,
    item_index,
    operand,
    reachable,
    tensor_type,
    uncast,
)
from stepgraph.ops import split_linear

aten = torch.ops.aten

_X, _any = Pattern.any("x"), Pattern.any
_REPEATED = Pattern("reshape", Pattern("expand", Pattern("unsqueeze", _X, 2)).named("copies"))
_INTERLEAVED = Pattern("repeat_interleave", _X, _any("times"), _any("dim"))
_LOW, _HIGH = (Pattern("slice", _X) | Pattern("split", _X).result(half) for half in (0, 1))
_SWAPPED = Pattern("cat", [-_HIGH.named("high"), _LOW.named("low")], _any("dim"))
_ROTATED = _X * _any("cos") + _SWAPPED * _any("sin")


@dataclass(frozen=True)
class Projection:
    """A split_linear whose three results are the heads, and go nowhere else."""

    node: Node
    angles: tuple[Node, ...]  # cos and sin, if query and key are rotated on the way
    between: set[Node]


def unrepeated(heads: Node) -> Node:
    """The heads of which each is repeated here, for the queries that share it; or `heads`."""
    shape = tensor_type(heads).shape
    if parts := _REPEATED.match(uncast(heads)):
        copies = tensor_type(parts["copies"]).shape
        fits = len(copies) == 5 and copies[:2] == tensor_type(parts["x"]).shape[:2]
    elif parts := _INTERLEAVED.match(uncast(heads)):
        fits = isinstance(parts["times"], int) and parts["dim"] in (1, -3)
    if not (parts and fits and is_float(parts["x"])):
        return heads
    fewer = tensor_type(parts["x"]).shape
    return parts["x"] if (fewer[:1], fewer[2:]) == (shape[:1], shape[2:]) else heads


def projection_of(attention: Node, heads: list[Node]) -> Projection | None:
    (query, angles), (key, key_angles) = map(_unrotated, heads[:2])
    cut = map(_cut_into_heads, (query, key, heads[2]))
    parts = [part for part in cut if part and is_item(part)]
    if angles != key_angles or [item_index(part) for part in parts] != [0, 1, 2]:
        return None
    source = operand(parts[0])
    if source.target is not split_linear or set(source.users) != set(parts):
        return None
    given = [arguments(attention)[name] for name in ("query", "key", "value")]
    between = reachable(
        given, lambda node: [n for n in node.all_input_nodes if uncast(n) not in (source, *angles)]
    )
    private = all(user in between or user is attention for n in between for user in n.users)
    same_dtype = tensor_type(parts[0]).dtype == tensor_type(attention).dtype
    same_width = len({tensor_type(part).shape[3] for part in heads}) == 1
    fits = private and same_dtype and same_width and len(arguments(source)["widths"]) == 3
    return Projection(source, angles, between) if fits else None


def _unrotated(heads: Node) -> tuple[Node, tuple[Node, ...]]:
    """The heads before their rotary embedding, and its cos and sin; or `heads` and nothing."""
    parts, shape = _ROTATED.match(uncast(heads)), tensor_type(heads).shape
    if not parts or parts["dim"] not in (3, -1) or tensor_type(parts["x"]).shape != shape:
        return heads, ()
    halves = _is_half(parts["low"], 0, shape) and _is_half(parts["high"], 1, shape)
    if halves and _are_angles(parts["cos"], parts["sin"], heads):
        return parts["x"], (parts["cos"], parts["sin"])
    return heads, ()


def _is_half(part: Node, index: int, whole: tuple[Dim, ...]) -> bool:
    """Whether it is the low (0) or the high (1) half of the last dimension. A split is even."""
    *rows, width = whole
    if not isinstance(width, int) or width % 2 or tensor_type(part).shape != (*rows, width // 2):
        return False
    if is_item(part):
        return True
    starts = (width // 2, -width // 2) if index else (0, None)
    return arguments(part)["start"] in starts and arguments(part)["step"] == 1


def _are_angles(cos: object, sin: object, heads: Node) -> bool:
    """Whether all heads share them, and each position and column has its own."""
    if not (isinstance(cos, Node) and isinstance(sin, Node) and is_float(cos) and is_float(sin)):
        return False
    shape = tensor_type(cos).shape
    shared = shape[-2:] == tensor_type(heads).shape[-2:] and shape[-3:-2] in ((), (1,))
    return shared and shape == tensor_type(sin).shape


def _cut_into_heads(node: Node) -> Node | None:
    """x, if `node` is `x.reshape(batch, positions, heads, width).transpose(1, 2)`."""
    if not _swaps_middle(node) or operand(node).target is not aten.reshape.default:
        return None
    cut = operand(node)
    return (
        operand(cut) if tensor_type(operand(cut)).shape[:-1] == tensor_type(cut).shape[:2] else None
    )


def _swaps_middle(node: Node) -> bool:
    if node.target is aten.transpose.int:
        return {arguments(node)[name] % 4 for name in ("dim0", "dim1")} == {1, 2}
    if node.target is aten.permute.default:
        return [dim % 4 for dim in arguments(node)["dims"]] == [0, 2, 1, 3]
    return False
