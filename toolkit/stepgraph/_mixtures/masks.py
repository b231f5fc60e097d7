"""Proves that few of the experts' masks are true in any one place. That bounds a loop's rows."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.fx import Node

from stepgraph.ir import arguments, describe, operand, tensor_type

from .values import (
    RESHAPES,
    Unrecognized,
    Values,
    beneath,
    cut_of,
    dims_of,
    fill_of,
    name_of,
    operands_of,
    permutation,
    shape_of,
    top_k_of,
)

BOTH = ("mul", "bitwise_and", "logical_and", "__and__")
_ANY = ("any", "sum", "amax")


class Membership(NamedTuple):
    """Of a family's masks that have different labels, at most `most` are true in any one place."""

    family: Hashable
    label: int
    most: int
    is_distinct: bool  # it compares the indices of a top-k, so it is true once in a token at most


def membership(values: Values, mask: Node) -> Membership:
    if not (found := _membership(values, mask)):
        raise Unrecognized(f"nothing bounds how many experts {describe(mask)} gives a token")
    return found


def family_of(values: Values, mask: Node) -> Hashable:
    """Equal for the masks of one loop; None if that is not known."""
    return (found := _membership(values, mask)) and found.family


def _membership(values: Values, node: Node) -> Membership | None:
    name = name_of(node)
    if name == "eq" and (label := _integer(node.args[1])) is not None:
        numbers = operand(node)
        return Membership(values.number(numbers), label, 1, are_distinct(numbers))
    if cut := cut_of(node):
        whole, dim, index = cut
        if most := _most_along(whole, dim):
            return Membership((values.number(whole), dim), index, most, _is_distinct(whole))
        return _derived(_membership(values, whole), (dim, index))
    if name in _ANY:
        return _derived(_membership(values, operand(node)), tuple(dims_of(node)), _reduced(node))
    if name in BOTH:
        found = (_membership(values, each) for each in operands_of(node))
        return _derived(next(filter(None, found), None), shape_of(node))
    if name in RESHAPES or _keeps_zeros(node) or permutation(node):
        how = name, shape_of(node), tuple(permutation(node) or ())
        return _derived(_membership(values, operand(node)), how)
    return None


def _derived(inner: Membership | None, how: Hashable, factor: int = 1) -> Membership | None:
    if not (inner and factor):
        return None
    return inner._replace(family=(inner.family, how), most=inner.most * factor)


def _integer(value: object) -> int | None:
    if isinstance(value, Node):
        value = fill_of(value) if all(size == 1 for size in shape_of(value)) else None
    return value if type(value) is int else None


def _keeps_zeros(node: Node) -> bool:
    comparisons = [("gt", 0), ("greater", 0), ("ne", 0), ("eq", 1), ("ge", 1)]
    return name_of(node) in ("cast", "detach") or (name_of(node), *node.args[1:2]) in comparisons


def _reduced(node: Node) -> int:
    """How many elements a reduction joins; 0 if that varies."""
    sizes = [shape_of(operand(node))[dim] for dim in dims_of(node)]
    return math.prod(size if isinstance(size, int) else 0 for size in sizes)


def _most_along(node: Node, dim: int) -> int:
    """How many elements along that dimension can be other than zero; 0 if that is not known."""
    name, shape = name_of(node), shape_of(node)
    is_last = dim == len(shape) - 1
    if name == "one_hot":
        return int(is_last)
    if name == "scatter" and fill_of(operand(node)) == 0 and dims_of(node) == [dim]:
        size = shape_of(operand(node, 2))[dim]
        return size if isinstance(size, int) else 0
    if order := permutation(node):
        return _most_along(operand(node), order[dim])
    if name in RESHAPES and is_last and shape_of(operand(node))[-1:] == shape[-1:]:
        return _most_along(operand(node), len(shape_of(operand(node))) - 1)
    if _keeps_zeros(node):
        return _most_along(operand(node), dim)
    if name in _ANY and not arguments(node).get("keepdim"):
        kept = [d for d in range(len(shape_of(operand(node)))) if d not in dims_of(node)]
        return _most_along(operand(node), kept[dim]) * _reduced(node)
    whole = [each for each in operands_of(node) if name and shape_of(each) == shape]
    if name in BOTH:
        return min(filter(None, (_most_along(each, dim) for each in whole)), default=0)
    if name == "eq" and is_last and len(operands_of(node)) == 2:
        for numbers, experts in (operands_of(node), operands_of(node)[::-1]):
            counts = (
                name_of(experts) == "arange" and not tensor_type(experts).dtype.is_floating_point
            )
            if counts and shape_of(numbers)[-1:] == (1,):
                return 1
    return 0


def _is_distinct(hot: Node) -> bool:
    while permutation(hot) or _keeps_zeros(hot):
        hot = operand(hot)
    hot = beneath(hot)
    return hot.target is torch.ops.aten.one_hot.default and are_distinct(operand(hot))


def are_distinct(numbers: Node) -> bool:
    """Along their last dimension."""
    is_as_chosen = shape_of(numbers)[-1:] == shape_of(beneath(numbers, "cast", "detach"))[-1:]
    return is_as_chosen and top_k_of(numbers) is not None
