from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Dim,
    Draft,
    Pass,
    Pattern,
    Phase,
    absorbing,
    ancestors,
    arguments,
    is_precision_cast,
    op_name,
    tensor_type,
)
from stepgraph.ops import linear_cross_entropy, linear_token_losses, reduce_losses
from stepgraph.passes._calls import explaining_calls

from . import logits as L
from .dense_layers import Dense
from .elementwise import ADD, MUL, Vector, combined, constant_factor

aten = torch.ops.aten
_X = Pattern.any("x")
_SQUARE = _X**2 | _X * _X | Pattern("square", _X)


@explaining_calls
@dataclass(frozen=True)
class FuseCrossEntropy(Pass):
    """Fuse a head's linear layer with the losses that read its logits, which are then never stored.

    Those are a cross-entropy or the log-probabilities of chosen classes, and a z-loss beside them.
    A scale, a bias and a soft cap may lie between. If the logits are also an output, a run that
    fetches them computes them a second time.

    Example:
        >>> forward.apply(P.FuseCrossEntropy()).op_counts()["linear_cross_entropy"]
        1
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        roots = "cross_entropy", "log_softmax", "logsumexp"
        outcome = draft.apply_rule(roots, _fuse, layer="loss")
        if outcome.rewritten:
            draft.note(f"{outcome.rewritten} fused")


@dataclass(frozen=True)
class _Head:
    """Its logits are `cap * tanh(z)`, or z, where z is `scale * linear(x, weight, bias)`."""

    x: Node
    weight: Node
    bias: Node | None
    scale: float = 1
    cap: float | None = None

    def then(self, draft: Draft, node: Node) -> _Head:
        if L.picks_rows(node):
            return replace(self, x=L.pick_rows(draft, node, self.x, tensor_type(self.x).shape[-1:]))
        if L.indexes_rows(node):
            return replace(self, x=draft.emit(node.target, self.x, *node.args[1:]))  # type: ignore[arg-type]
        if step := constant_factor(node):
            name = "cap" if self.cap else "scale"
            return replace(self, **{name: getattr(self, name) * step[1]})
        if node.target is aten.tanh.default:
            return replace(self, cap=1.0)
        if node.target is ADD and (vector := Vector.beside(L.source(node), node, -1)):
            offset = _times(draft, vector.flat(draft, node), 1 / self.scale)
            bias = combined(draft, ADD, self.bias, offset)
            return replace(self, bias=draft.cast(bias, tensor_type(self.x).dtype))
        kept = 0, *list(arguments(node).values())[2:]
        weight = draft.emit(aten.slice.Tensor, self.weight, *kept)
        return replace(
            self, weight=weight, bias=self.bias and draft.emit(aten.slice.Tensor, self.bias, *kept)
        )


def _times(draft: Draft, x: Node, factor: float) -> Node:
    return x if math.isclose(factor, 1, rel_tol=1e-12) else draft.emit(MUL, x, factor)


def _fuse(draft: Draft, root: Node) -> bool | str:
    node = L.source(root)
    while _moves_rows(node) or L.changes_logits(node) or L.puts_classes_second(node):
        node = L.source(node)
    if not (layer := Dense.at(node)):
        is_loss = op_name(root.target) != "logsumexp"  # which attention and routers use too
        return is_loss and f"its logits come from {op_name(node.target)}, not a linear layer"
    trunk = _trunk(layer.node)
    readers = L.readers(trunk[-1])
    if readers == []:  # they were fused with an earlier one, or pass no gradient
        return False
    if isinstance(readers, str):
        return readers
    if reason := _why_not(layer, trunk, readers):
        return reason
    head = _Head(layer.x, layer.linear_weight(draft), layer.bias)
    head = functools.reduce(lambda head, node: head.then(draft, node), trunk[1:], head)
    _replace(draft, head, trunk, readers)
    return True


def _moves_rows(node: Node) -> bool:
    return L.picks_rows(node) or L.indexes_rows(node)


def _trunk(layer: Node) -> list[Node]:
    """The layer, and the ops after it that all of its readers share."""
    trunk, is_capped = [layer], False
    while len(users := list(L.users(trunk[-1]))) == 1:
        (node,) = users
        is_cap = node.target is aten.tanh.default
        # A cap can be followed only by scales.
        changes = L.changes_logits(node) and not (is_capped and (is_cap or node.target is ADD))
        if not (changes or _moves_rows(node)) or L.source(node) is not trunk[-1]:
            break
        trunk, is_capped = [*trunk, node], is_capped or is_cap
    return trunk


def _why_not(layer: Dense, trunk: list[Node], readers: list[L.Reader]) -> str:
    if not layer.is_plain:
        return f"its layer has {'an adapter' if layer.b else 'float8 operands'}"
    choosers = [reader for reader in readers if reader.target]
    if not choosers:
        return "it has no targets"
    if len({(reader.ignore_index, reader.label_smoothing) for reader in choosers}) > 1:
        return "its losses differ in ignore_index or label_smoothing"
    if not _choose_once(trunk[-1], choosers):
        return "a row of its logits has several targets"
    targets = [reader.target for reader in choosers if reader.target]
    if len(readers) > 1 and not ancestors(targets).isdisjoint(r.node for r in readers):
        return "its targets depend on its losses"
    return ""


def _branches(node: Node, readers: list[L.Reader]) -> dict[Node, list[L.Reader]]:
    """The readers behind each user of `node`, and under `node` itself its own."""
    found: dict[Node, list[L.Reader]] = {}
    for reader in readers:
        branch = reader.logits
        while branch is not node and L.source(branch) is not node:
            branch = L.source(branch)
        found.setdefault(branch, []).append(reader)
    return found


def _choose_once(node: Node, choosers: list[L.Reader]) -> bool:
    branches = _branches(node, choosers)
    if node in branches:
        return len(choosers) == 1
    apart = len(branches) == 1 or L.are_distinct_rows(list(branches))
    return apart and all(_choose_once(*branch) for branch in branches.items())


def _targets(draft: Draft, node: Node, choosers: list[L.Reader]) -> Node:
    """One for each row of `node`. Rows that nothing chooses from are ignored."""
    rows, first = list(tensor_type(node).shape[:-1]), choosers[0]
    if first.logits is node and first.target:
        return _shaped(draft, first.target, rows)
    targets = draft.emit(aten.full.default, rows, first.ignore_index, dtype=torch.int64)
    for branch, behind in _branches(node, choosers).items():
        picked = draft.cast(_targets(draft, branch, behind), torch.int64)
        targets = L.put_rows(draft, branch, picked, targets)
    return targets


def _shaped(draft: Draft, x: Node, shape: Sequence[Dim]) -> Node:
    same = tensor_type(x).shape == tuple(shape)
    return x if same else draft.emit(aten.reshape.default, x, list(shape))


def _replace(draft: Draft, head: _Head, trunk: list[Node], readers: list[L.Reader]) -> None:
    choosers, rows = (
        [reader for reader in readers if reader.target],
        tensor_type(trunk[-1]).shape[:-1],
    )
    first, scale = choosers[0], head.scale * (head.cap or 1)
    x, bias = _times(draft, head.x, scale), head.bias and _times(draft, head.bias, scale)
    target = _targets(draft, trunk[-1], choosers)
    if len(rows) != 1:
        x = draft.emit(aten.reshape.default, x, [-1, tensor_type(x).shape[-1]])
        target = draft.emit(aten.reshape.default, target, [-1])
    operands = x, head.weight, bias, target
    options = {"ignore_index": first.ignore_index, "label_smoothing": first.label_smoothing}
    normalizers = any(not (reader.reduction or reader.normalized) for reader in readers)
    if head.cap or normalizers:
        more = {"softcap": head.cap, "normalizers": normalizers}
        terms = draft.results(
            fused := draft.emit(linear_token_losses, *operands, **options, **more)
        )
    else:
        # A loss that has all the rows to itself is reduced inside the op.
        is_whole = first.reduction and first.logits is trunk[-1]
        reduction = first.reduction if is_whole else "none"
        fused = draft.emit(linear_cross_entropy, *operands, reduction=reduction, **options)
        terms = [fused]
        if reduction != "none":
            draft.replace(first.node, _like(draft, fused, first.node))
            return
    absorbing(fused, trunk)
    _hand_out(draft, trunk[-1], readers, [_shaped(draft, term, rows) for term in terms])


def _hand_out(draft: Draft, node: Node, readers: list[L.Reader], terms: list[Node]) -> None:
    """`terms` are the results of `linear_token_losses` for the rows of `node`."""
    for branch, behind in _branches(node, readers).items():
        if branch is not node:
            _hand_out(draft, branch, behind, [L.pick_rows(draft, branch, term) for term in terms])
            continue
        for reader in behind:
            with draft.before(reader.node):
                draft.replace(reader.node, _like(draft, _value(draft, reader, *terms), reader.node))


def _value(draft: Draft, reader: L.Reader, losses: Node, *normalizers: Node) -> Node:
    if reader.reduction:
        return draft.emit(
            reduce_losses, losses, reader.target, reader.reduction, reader.ignore_index
        )
    if reader.normalized:
        return draft.emit(aten.neg.default, losses)
    if reader.target:
        return draft.emit(aten.sub.Tensor, normalizers[0], losses)
    _replace_squares(draft, reader.node, normalizers[1])
    return normalizers[0]


def _replace_squares(draft: Draft, normalizer: Node, square: Node) -> None:
    for user in list(normalizer.users):
        if is_precision_cast(user):
            _replace_squares(draft, user, square)
        elif _SQUARE.match(user):
            draft.replace(user, _like(draft, square, user))


def _like(draft: Draft, new: Node, old: Node) -> Node:
    return draft.cast(_shaped(draft, new, tensor_type(old).shape), tensor_type(old).dtype)
