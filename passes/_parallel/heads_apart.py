"""Respells the attention layers whose heads no layout can follow, before TensorParallel plans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    HALF_DTYPES,
    Draft,
    arguments,
    at_least_fp32,
    is_item,
    item_index,
    items,
    op_name,
    operand,
    tensor_type,
    uncast,
)
from stepgraph.passes._fusion.dense_layers import SPLITS, Dense

from .layouts import shape_of

aten = torch.ops.aten
_RESHAPES = ("reshape", "view", "unflatten", "unsqueeze")
_NORMS = {"layer_norm"}, {"rms_norm"}


def part_projections(draft: Draft, excluded: Collection[Node]) -> None:
    """Give Q, K and V a matmul each, where one gives all of Q and then fewer heads of K and V.

    `split(linear(x, w), sizes)` becomes `[linear(x, piece) for piece in split(w, sizes)]`.
    """
    for node in list(draft.step.nodes):
        if node in excluded or not (found := _unequal_pieces(node)):
            continue
        dim, pieces = found
        widths = [math.prod(list[Any](shape_of(piece)[dim:])) for piece in pieces]
        if _is_projected(node, sum(widths)):
            for old, new in zip(pieces, _in_pieces(draft, node, widths), strict=True):
                with draft.before(old):
                    shaped = shape_of(new) == shape_of(old)
                    new = new if shaped else draft.emit(aten.reshape.default, new, shape_of(old))
                old.replace_all_uses_with(new)
    draft.prune()


def _unequal_pieces(node: Node) -> tuple[int, list[Node]] | None:
    """The dimension along which its readers take it wholly apart, and the pieces in order."""
    users, shape = list(node.users), shape_of(node)
    names = {op_name(user.target) for user in users}
    if (
        len(users) == 1
        and names <= {*SPLITS}
        and len(items(users[0])) == len(users[0].meta["type"])
    ):
        pieces = sorted(items(users[0]).values(), key=item_index)
    elif names == {"slice"} and all(isinstance(_start(user), int) for user in users):
        pieces = sorted(users, key=lambda user: _start(user) or 0)
    else:
        return None
    dim, *others = {arguments(user)["dim"] % len(shape) for user in users}
    sizes: list[Any] = [shape_of(piece)[dim] for piece in pieces]
    if others or not all(isinstance(size, int) for size in (*shape[dim:], *sizes)):
        return None
    *starts, end = itertools.accumulate(sizes, initial=0)
    covers = end == shape[dim] and (names != {"slice"} or starts == list(map(_start, pieces)))
    return (dim, pieces) if covers and len(set(sizes)) > 1 and all(sizes) else None


def _start(piece: Node) -> int | None:
    given, size = arguments(piece), shape_of(operand(piece))[arguments(piece)["dim"]]
    start = given["start"] or 0
    is_plain = given["step"] == 1 and isinstance(start, int) and isinstance(size, int)
    return start % (size or 1) if is_plain else None


def _sources(node: Node) -> list[Node]:
    """Of a cast, a scaling, a sum or a reshape, as lie between a layer with an adapter and Q."""
    name = op_name(node.target) if node.op == "call_function" else ""
    if name in _RESHAPES:
        return [operand(node)]
    sources = [source for source in node.all_input_nodes if source not in _vectors(node)]
    alike = all(shape_of(source) == shape_of(node) for source in sources)
    return sources if alike and name in ("cast", "add", "mul") else []


def _vectors(node: Node) -> list[Node]:
    """Its inputs with one number for each column, such as a bias that is added after the matmul."""
    shape = shape_of(node)
    return [n for n in node.all_input_nodes if len(shape) > 1 and shape_of(n) == shape[-1:]]


def _is_projected(node: Node, width: int) -> bool:
    if layer := Dense.at(node):
        return shape_of(node)[-1] == width and not layer.b and layer.x is not layer.weight
    sources = _sources(node)
    if op_name(node.target) not in _RESHAPES and _vectors(node) and shape_of(node)[-1] != width:
        return False
    return bool(sources) and all(len(n.users) == 1 and _is_projected(n, width) for n in sources)


def _in_pieces(draft: Draft, node: Node, widths: Sequence[int]) -> list[Node]:
    """Values that hold runs of each row of the projection, in whatever shape."""
    if layer := Dense.at(node):
        cut = {layer.weight: int(layer.transposed)} | ({layer.bias: 0} if layer.bias else {})
        with draft.before(node):
            split = aten.split_with_sizes.default
            pieces = {x: draft.emit_many(split, x, widths, dim) for x, dim in cut.items()}
    else:
        pieces = {source: _in_pieces(draft, source, widths) for source in _sources(node)}
        if op_name(node.target) in _RESHAPES:
            return pieces[operand(node)]
    made = []
    with draft.before(node):
        vectors = [] if layer else _vectors(node)
        parts = {x: draft.emit_many(aten.split_with_sizes.default, x, widths) for x in vectors}
        for index, width in enumerate(widths):
            own = {source: found[index] for source, found in pieces.items()}
            if not layer and len({shape_of(each) for each in own.values()}) > 1:
                own = {s: draft.emit(aten.reshape.default, x, [-1, width]) for s, x in own.items()}
            own |= {vector: found[index] for vector, found in parts.items()}
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: own.get(n, n))  # noqa: B023
            made.append(draft.emit(node.target, *args, **kwargs))  # type: ignore[arg-type]
    return made


def join_head_norms(draft: Draft, excluded: Collection[Node]) -> None:
    """Make one norm of all heads where each has a module of its own.

    `cat([layer_norm(head, w[i], b[i]) for i, head in enumerate(split(x, 1))])` becomes
    `layer_norm(x) * stack(w) + stack(b)`.
    """
    for join in draft.calls(aten.cat.default):
        norms = list(map(uncast, arguments(join)["tensors"]))
        if join in excluded or not (x := _normalized_by_heads(join, norms)):
            continue
        given = list(map(arguments, norms))
        affine = [key for key in ("weight", "bias") if given[0].get(key)]
        inner = given[0]["normalized_shape"]
        shape = [len(norms), *[1] * (len(shape_of(x)) - _dim(join) - 1 - len(inner)), *inner]
        with draft.before(join):
            wide = draft.cast(x, at_least_fp32(tensor_type(norms[0]).dtype))
            plain = given[0] | dict.fromkeys(affine) | {"input": wide}
            y = draft.emit(norms[0].target, *plain.values())
            for key in affine:
                stacked = draft.emit(aten.stack.default, [each[key] for each in given])
                stacked = draft.emit(aten.reshape.default, stacked, shape)
                y = draft.emit(aten.mul.Tensor if key == "weight" else aten.add.Tensor, y, stacked)
            join.replace_all_uses_with(draft.cast(y, tensor_type(join).dtype))
    draft.prune()


def _normalized_by_heads(join: Node, norms: list[Node]) -> Node | None:
    """The value whose heads these norms take one each, in order, differing only in weights."""
    if {op_name(norm.target) for norm in norms} not in _NORMS:
        return None
    heads = [uncast(operand(norm)) for norm in norms]
    if not is_item(heads[0]) or op_name((split := operand(heads[0])).target) not in SPLITS:
        return None
    x, dim, given = operand(split), _dim(join), arguments(norms[0])
    forms = {
        repr(map_arg((norm.args, norm.kwargs), lambda n: str(tensor_type(n)))) for norm in norms
    }
    is_whole = heads == sorted(items(split).values(), key=item_index)
    is_whole &= shape_of(x) == shape_of(join) and shape_of(x)[dim] == len(heads)
    is_within = dim + len(given["normalized_shape"]) < len(shape_of(x))
    # The default of eps depends on the dtype.
    keeps_eps = given["eps"] is not None or tensor_type(norms[0]).dtype not in HALF_DTYPES
    return x if is_whole and is_within and keeps_eps and len(forms) == 1 else None


def _dim(join: Node) -> int:
    return int(arguments(join)["dim"]) % len(shape_of(join))
