"""What a model does between a head's linear layer and the losses that read its logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Draft,
    arguments,
    is_float,
    is_item,
    is_precision_cast,
    item_index,
    op_name,
    operand,
    passes_gradients,
    tensor_type,
)

from .dense_layers import permutation, reshapes_rows
from .elementwise import ADD, Vector, constant_factor

aten = torch.ops.aten
_LOSSES = ("cross_entropy", "nll_loss", "nll_loss_nd")
_REDUCTIONS = ("none", "mean", "sum")
_OTHER_DIM = "its classes are not the last dimension of its layer's result"
NO_TARGET = -(2**62)  # the ignore_index of a gather, which ignores no index


def source(node: Node) -> Node:
    """The logits that an op reads."""
    if is_item(node):
        return operand(operand(node))
    return next(n for n in node.all_input_nodes if node.target is not ADD or _offset(node, n))


def _is_last(dim: int, of: Node) -> bool:
    return dim in (-1, len(tensor_type(of).shape) - 1)


def picks_rows(node: Node) -> bool:
    """Whether its rows are some of its input's, whole."""
    call = operand(node) if is_item(node) else node
    if call.target in (aten.slice.Tensor, aten.select.int, aten.unbind.int):
        return not _is_last(arguments(call)["dim"], operand(call))
    if order := permutation(node):
        return _is_last(order[-1], node)
    copies = node.target in (aten.clone.default, aten.contiguous.default)
    return copies or is_precision_cast(node) or reshapes_rows(node)


def indexes_rows(node: Node) -> bool:
    """Whether tensors choose its rows, as in `logits[mask]`. They may choose one twice."""
    if node.target is aten.index_select.default:
        return not _is_last(arguments(node)["dim"], node)
    is_index = node.target is aten.index.Tensor
    return is_index and len(arguments(node)["indices"]) < len(tensor_type(operand(node)).shape)


def pick_rows(draft: Draft, like: Node, x: Node, tail: tuple[Dim, ...] = ()) -> Node:
    """The rows of x that `like` picks of the logits. A row of x has the shape `tail`."""
    rows = tensor_type(like).shape[:-1]
    if like.target is aten.reshape.default:
        return draft.emit(like.target, x, [*rows, *tail])
    if order := permutation(like):
        return draft.emit(aten.permute.default, x, order[: len(rows) + len(tail)])
    if place := _place(like):
        return draft.emit(aten.slice.Tensor if len(place) > 2 else aten.select.int, x, *place)
    return x


def put_rows(draft: Draft, like: Node, picked: Node, others: Node) -> Node:
    """The inverse of `pick_rows`: `others`, with those rows replaced."""
    if like.target is aten.reshape.default:
        return draft.emit(like.target, picked, list(tensor_type(others).shape))
    if order := permutation(like):
        return draft.emit(aten.permute.default, picked, [*map(order.index, range(len(order) - 1))])
    if place := _place(like):
        op = aten.slice_scatter.default if len(place) > 2 else aten.select_scatter.default
        return draft.emit(op, others, picked, *place)
    return picked


def _place(node: Node) -> tuple[int, ...] | None:
    """The arguments of a slice or a select after the tensor, with the dimension from the front."""
    call = operand(node) if is_item(node) else node
    if call.target not in (aten.slice.Tensor, aten.select.int, aten.unbind.int):
        return None
    x, dim, *rest = arguments(call).values()
    return dim % len(tensor_type(x).shape), *(rest or [item_index(node)])


def are_distinct_rows(nodes: list[Node]) -> bool:
    """Whether each selects another index of one dimension, as a loop over the batch does."""
    places = [_place(node) or () for node in nodes]
    selects = all(len(p) == 2 and isinstance(p[1], int) and p[1] >= 0 for p in places)
    return selects and len({p[0] for p in places}) == 1 and len(set(places)) == len(places)


def _offset(node: Node, logits: Node) -> Vector | None:
    vector = Vector.beside(logits, node, -1) if node.target is ADD else None
    return None if vector and vector.of_samples else vector


def changes_logits(node: Node) -> bool:
    """Whether it scales, shifts or caps every row alike, or keeps only some of the classes."""
    if node.target is ADD:
        return any(_offset(node, term) for term in node.all_input_nodes)
    if node.target is aten.slice.Tensor:
        return _is_last(arguments(node)["dim"], node)
    return node.target is aten.tanh.default or bool(constant_factor(node))


def normalizes(node: Node) -> bool:
    return node.target is aten.log_softmax.int and _is_last(arguments(node)["dim"], node)


def puts_classes_second(node: Node) -> bool:
    """As a loss wants them, if there are more than two dimensions."""
    order = permutation(node) or []
    return len(order) > 2 and order == [0, len(order) - 1, *range(1, len(order) - 1)]


@dataclass(frozen=True)
class Reader:
    """An op that needs of each row only its target's logit and its logsumexp."""

    node: Node
    logits: Node
    normalized: bool  # they come through a log_softmax
    target: Node | None = None
    ignore_index: int = NO_TARGET
    label_smoothing: float = 0.0
    reduction: str | None = None  # of a loss


def _reader(node: Node, logits: Node, normalized: bool) -> Reader | str:
    name, rows = op_name(node.target), tensor_type(logits).shape[:-1]
    if name not in (*_LOSSES, "gather", "take_along_dim", "logsumexp"):
        return f"{name} needs whole rows of its logits"
    given = arguments(node)
    if name == "logsumexp":
        whole = len(given["dim"]) == 1 and _is_last(given["dim"][0], logits)
        return Reader(node, logits, normalized) if whole and not normalized else _OTHER_DIM
    if name not in _LOSSES:
        index = given.get("index") or given["indices"]
        fits = _is_last(given["dim"], logits) and tensor_type(index).shape == (*rows, 1)
        return (
            Reader(node, logits, normalized, index)
            if fits
            else f"{name} does not take one logit of each row"
        )
    fits = len(rows) == 1 or (len(rows) > 1 and given["self"] is not logits)
    if not fits:
        return _OTHER_DIM
    if given["weight"]:
        return "it has class weights"
    if is_float(given["target"]):
        return "its targets are probabilities"
    if name != "cross_entropy" and not normalized:
        return f"{name} reads its logits without a log_softmax"
    options = given["ignore_index"], given.get("label_smoothing", 0.0)
    return Reader(
        node, logits, normalized, given["target"], *options, _REDUCTIONS[given["reduction"]]
    )


def users(node: Node) -> Iterator[Node]:
    """Those through which a gradient can come back. An unbind stands for its results."""
    for user in node.users:
        for each in user.users if user.target is aten.unbind.int else [user]:
            if not _is_only_fetched(each):
                yield each


def _is_only_fetched(node: Node) -> bool:
    if not (node.users and passes_gradients(node)):
        return True
    passes_on = picks_rows, indexes_rows, changes_logits, normalizes, permutation
    return any(kind(node) for kind in passes_on) and not any(users(node))


def _past_casts(node: Node) -> Iterator[Node]:
    for user in users(node):
        yield from _past_casts(user) if is_precision_cast(user) else [user]


def readers(logits: Node, normalized: bool = False) -> list[Reader] | str:
    """All that reads rows of the logits; or what has a gradient and needs more."""
    found: list[Reader] = []
    for user in users(logits):
        if picks_rows(user) or normalizes(user):
            further = readers(user, normalized or normalizes(user))
            if isinstance(further, str):
                return further
            found += further
            continue
        for node in _past_casts(user) if puts_classes_second(user) else [user]:
            is_direct = node is user or op_name(node.target) in _LOSSES
            reader = _reader(node, logits, normalized) if is_direct else _OTHER_DIM
            if isinstance(reader, str):
                return reader
            found.append(reader)
    return found
