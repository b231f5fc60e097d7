"""The factors of a batched matrix product, whichever op computes it."""

from __future__ import annotations

import string
from collections.abc import Sequence

import torch
from torch.fx import Node

from stepgraph.ir import Dim, Draft, arguments, is_precision_cast, operand, tensor_type, uncast

from .mask_values import called

aten = torch.ops.aten
PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")


def query_and_key(draft: Draft, product: Node) -> tuple[Node, Node] | None:
    """Query and key, `[..., positions, width]`."""
    if called(product) != "einsum":
        query, key = product.args[-2:] if called(product) == "baddbmm" else product.args
        assert isinstance(query, Node) and isinstance(key, Node)
        matrices = all(len(tensor_type(x).shape) > 1 for x in (query, key))
        return (query, _transposed(draft, key)) if matrices else None
    letters, result = letters_of(product)
    summed = {letter for own in letters.values() for letter in own} - {*result}
    if len(letters) != 2 or len(summed) != 1:
        return None
    query, key = sorted(letters, key=lambda x: result[-1] in letters[x])
    arranged = [
        _arranged(draft, x, letters[x], result[:-2], position + "".join(summed))
        for x, position in ((query, result[-2]), (key, result[-1]))
    ]
    return (arranged[0], arranged[1]) if arranged[0] and arranged[1] else None


def values_of(draft: Draft, product: Node, weights: Node) -> tuple[Node, Sequence[int]] | None:
    """The values, `[..., keys, width]`, and the order of the product's dimensions."""
    shape = tensor_type(weights).shape
    if called(product) != "einsum":
        value = operand(product, 1)
        fits = value is not weights and len(tensor_type(value).shape) > 1
        fits = fits and tensor_type(product).shape[:-1] == shape[:-1]
        return (value, range(len(shape))) if fits else None
    letters, result = letters_of(product)
    own, others = letters.get(weights, ""), [x for x in letters if x is not weights]
    width = "".join({*result} - {*own})
    if len(others) != 1 or len(width) != 1 or sorted(result) != sorted(own[:-1] + width):
        return None
    order = [(own[:-1] + width).index(letter) for letter in result]
    arranged = _arranged(draft, others[0], letters[others[0]], own[:-2], own[-1] + width)
    expected = [(*shape[:-1], None)[dim] for dim in order]
    fits = all(a in (b, None) for a, b in zip(expected, tensor_type(product).shape, strict=True))
    return (arranged, order) if arranged and fits else None


def _arranged(draft: Draft, x: Node, letters: str, lead: str, last: str) -> Node | None:
    """With its dimensions in the order `lead + last`; it may lack those of `lead`."""
    order = [letters.index(letter) for letter in lead + last if letter in letters]
    if len(order) != len(letters) or not {*last} <= {*letters}:
        return None
    sizes = dict(zip(letters, tensor_type(x).shape, strict=True))
    x = x if order == sorted(order) else draft.emit(aten.permute.default, x, order)
    return reshaped(draft, x, [sizes.get(letter, 1) for letter in lead + last])


def _transposed(draft: Draft, x: Node) -> Node:
    inner, rank = uncast(x), len(tensor_type(x).shape)
    order = list(range(rank))
    if inner.target is aten.transpose.int:
        _, a, b = arguments(inner).values()
        order[a], order[b] = order[b], order[a]
    elif inner.target is aten.permute.default:
        order = [dim % rank for dim in arguments(inner)["dims"]]
    else:
        return draft.emit(aten.transpose.int, x, -2, -1)
    order[-2:], source = order[:-3:-1], operand(inner)
    if order != sorted(order):
        source = draft.emit(aten.permute.default, source, order)
    return draft.cast(source, tensor_type(x).dtype)


def reshaped(draft: Draft, x: Node, shape: Sequence[Dim]) -> Node:
    for source in (x, before_reshapes(x)):
        if tensor_type(source).shape == tuple(shape):
            return draft.cast(source, tensor_type(x).dtype)
    return draft.emit(aten.reshape.default, x, list(shape))


def keeps_matrices(node: Node) -> bool:
    """Whether it hands on each matrix as it is."""
    name = called(node)
    if name in ("reshape", "unsqueeze", "squeeze"):
        return tensor_type(node).shape[-2:] == tensor_type(operand(node)).shape[-2:]
    return name in ("clone", "contiguous", "alias") or is_precision_cast(node)


def before_reshapes(x: Node) -> Node:
    inner = uncast(x)
    return operand(inner) if inner.target is aten.reshape.default and keeps_matrices(inner) else x


def letters_of(einsum: Node) -> tuple[dict[Node, str], str]:
    """Those of each operand and of the result, with no `...`; or nothing, for odd forms."""
    given = arguments(einsum)
    operands, _, result = given["equation"].replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in given["equation"])

    def in_full(letters: str, of: Node) -> str:
        hidden = len(tensor_type(of).shape) - len(letters.replace("...", ""))
        return letters.replace("...", spare[len(spare) - hidden :])

    letters = {
        x: in_full(own, x) for x, own in zip(given["tensors"], operands.split(","), strict=True)
    }
    distinct = all(len({*own}) == len(own) for own in letters.values())
    fits = result and distinct and len(letters) == len(given["tensors"])
    return (letters, in_full(result, einsum)) if fits else ({}, "")
