"""Simplify's local rules. Each gives a simpler node with the same value and gradient, or None."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pattern,
    TensorType,
    arguments,
    is_float,
    is_float8,
    is_foreign,
    is_item,
    is_random,
    is_view,
    item_index,
    op_name,
    operand,
    tensor_type,
    value_type,
)
from stepgraph.ops import cast, enter_region
from stepgraph.passes._attention.products import letters_of
from stepgraph.passes._fusion.dense_layers import permutation, reshapes_rows

aten = torch.ops.aten

# These return their input whenever their result has its type.
_SHAPE_OPS = (aten.reshape.default, aten.expand.default, aten.slice.Tensor, aten.alias.default)
# The backward of enter_region sends half the bytes after a narrowing cast.
_MOVES = (
    *(aten.reshape.default, aten.permute.default, aten.transpose.int, aten.roll.default),
    enter_region,
)
_NEUTRAL = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}
# Autograd's kernels trust the layout that they get there, and a 3-D pool fails on channels last.
_MIND_LAYOUTS = re.compile("_backward|native_.*_norm|pool3d")
_STRIDE_READERS = ("as_strided", "as_strided_scatter", "view", "view_as_complex")

_X = Pattern.any("x")
_CUBE = _X**3 | _X * _X * _X
_TANH = Pattern("tanh", math.sqrt(2 / math.pi) * (_X + 0.044715 * _CUBE))
_ERF = Pattern("erf", _X / math.sqrt(2) | _X * math.sqrt(0.5))


def _gelu(curve: Pattern) -> Pattern:
    return (0.5 * _X) * (1 + curve) | 0.5 * (_X * (1 + curve)) | _X * (0.5 * (1 + curve))


_SPELLED_OUT: list[tuple[Pattern, Any, dict[str, str]]] = [
    (_gelu(_TANH), aten.gelu.default, {"approximate": "tanh"}),
    (_gelu(_ERF), aten.gelu.default, {}),
    (_X * 0.5 * Pattern("erfc", _X * -math.sqrt(0.5)), aten.gelu.default, {}),  # from ONNX
    (_X * Pattern("sigmoid", _X), aten.silu.default, {}),
]


class Identities:
    """Until Amp has run, a cast that does nothing may be the model's way of asking for fp32."""

    def __init__(self, draft: Draft, casts_are_final: bool) -> None:
        self._draft, self._casts_are_final = draft, casts_are_final
        self._strides_matter = any(op_name(n.target) in _STRIDE_READERS for n in draft.step.nodes)

    def simpler(self, node: Node) -> Node | None:
        rules: tuple[Callable[[Node], Node | None], ...] = (
            self._same_as_input,
            self._item_that_passes_through,
            self._fewer_casts,
            self._fewer_reshapes,
            self._split_before_permutation,
            self._layer_on_unmerged_rows,
            self._cat_without_empties,
            self._layer_by_einsum,
            self._activation,
            self._global_pool,
        )
        found = value_type(node)
        return (
            next(filter(None, (rule(node) for rule in rules)), None)
            if isinstance(found, TensorType)
            else None
        )

    def _same_as_input(self, node: Node) -> Node | None:
        source = node.args[0] if node.args else None
        if not isinstance(source, Node) or value_type(source) != value_type(node):
            return None
        if node.target in (aten.clone.default, aten.contiguous.default):
            layout = arguments(node)["memory_format"]
            needed = self._strides_matter or layout is torch.channels_last or _is_read_raw(node)
            return None if needed else source
        if node.target is aten.slice.Tensor:  # a slice can keep all of a short example by chance
            given = arguments(node)
            fixed = isinstance(tensor_type(node).shape[given["dim"]], int)
            open_ended = given["end"] is None or (
                isinstance(given["end"], int) and given["end"] >= 2**62
            )
            return (
                source
                if fixed or (open_ended and not given["start"] and given["step"] == 1)
                else None
            )
        if node.target is aten.pad.default:
            return None if any(amount != 0 for amount in arguments(node)["pad"]) else source
        neutral = node.target in _NEUTRAL and node.args[1] == _NEUTRAL[node.target]
        same = (
            neutral or node.target in _SHAPE_OPS or (node.target is cast and self._casts_are_final)
        )
        return source if same else None

    def _item_that_passes_through(self, node: Node) -> Node | None:
        if not is_item(node):
            return None
        whole, index = operand(node), item_index(node)
        if whole.target is aten.native_dropout.default and index == 0 and not is_random(whole):
            return operand(whole)
        if whole.target is aten.broadcast_tensors.default:
            source = arguments(whole)["tensors"][index]
            return source if value_type(source) == value_type(node) else None
        return None

    def _fewer_casts(self, node: Node) -> Node | None:
        if node.target is not cast or not self._casts_are_final:
            return None
        source, dtype = operand(node), tensor_type(node).dtype
        if is_float8(dtype):
            return None
        if source.target is cast and is_float(source) and _widens(source):
            return self._draft.cast(operand(source), dtype)
        # A narrowing cast moves up to the op that makes the value, which can then write it narrow.
        moves: list[Node] = []
        while len(source.users) == 1 and _only_moves(source) and not _widens(node):
            moves, source = [source, *moves], operand(source)
        if not moves:
            return None
        moved = self._draft.emit(cast, source, dtype)
        moved = self._fewer_casts(moved) or moved
        for move in moves:
            moved = self._draft.emit(move.target, moved, *move.args[1:], **move.kwargs)  # type: ignore[arg-type]
        return moved

    def _fewer_reshapes(self, node: Node) -> Node | None:
        if node.target is not aten.reshape.default or operand(node).target is not node.target:
            return None
        origin = operand(operand(node))
        if value_type(origin) == value_type(node):
            return origin
        return self._draft.emit(aten.reshape.default, origin, node.args[1])

    def _split_before_permutation(self, node: Node) -> Node | None:
        """nn.MultiheadAttention merges batch and heads, transposes, and splits them again. In
        between, no dimension would hold just the tokens."""
        order = permutation(moved := operand(node)) if node.target is aten.reshape.default else None
        if not order or operand(moved).target is not node.target or len(moved.users) > 1:
            return None
        before, after = tensor_type(moved).shape, tensor_type(node).shape
        for at, dim in enumerate(order if (len(before), len(after)) == (3, 4) else ()):
            if (before[:at], before[at + 1 :]) == (after[:at], after[at + 2 :]):
                shape = list(tensor_type(operand(moved)).shape)
                shape[dim : dim + 1] = after[at : at + 2]
                order = [each + (each > dim) for each in order]
                order.insert(at + 1, dim + 1)
                split = self._draft.emit(aten.reshape.default, operand(operand(moved)), shape)
                return self._draft.emit(aten.permute.default, split, order)
        return None

    def _layer_on_unmerged_rows(self, node: Node) -> Node | None:
        """nn.MultiheadAttention flattens its tokens positions first for its last layer, and
        SkipPadding could not follow the batch's order through that."""
        layer = operand(node) if reshapes_rows(node) else node
        if layer is node or layer.target is not aten.linear.default or len(layer.users) > 1:
            return None
        x = operand(layer)
        is_flattened = x.target is node.target and len(x.users) == 1 and permutation(operand(x))
        if not is_flattened or len(tensor_type(operand(layer, 1)).shape) != 2:
            return None
        shape = [*tensor_type(node).shape[:-1], tensor_type(x).shape[-1]]
        with self._draft.before(layer):
            rows = self._draft.emit(aten.reshape.default, operand(x), shape)
            return self._draft.emit(aten.linear.default, rows, *layer.args[1:], **layer.kwargs)

    def _layer_by_einsum(self, node: Node) -> Node | None:
        """`...d,vd->...v` is a linear layer, and `...d,dv->...v` a product with a matrix."""
        if node.target is not aten.einsum.default or len(arguments(node)["tensors"]) != 2:
            return None
        letters, result = letters_of(node)
        for (x, rows), (weight, own) in itertools.permutations(letters.items()):
            if len(own) != 2 or rows[:-1] != result[:-1] or {*own} != {*rows[-1:], result[-1]}:
                continue
            op = aten.linear.default if own[1] == rows[-1:] else aten.matmul.default
            # einsum would also broadcast a size of 1.
            if rows and tensor_type(weight).shape[own.index(rows[-1])] == tensor_type(x).shape[-1]:
                return self._draft.emit(op, x, weight) if is_float(node) else None
        return None

    def _cat_without_empties(self, node: Node) -> Node | None:
        if node.target is not aten.cat.default:
            return None
        filled = [part for part in arguments(node)["tensors"] if 0 not in tensor_type(part).shape]
        if len(filled) == 1 and tensor_type(filled[0]).shape == tensor_type(node).shape:
            return self._draft.cast(filled[0], tensor_type(node).dtype)
        return None

    def _global_pool(self, node: Node) -> Node | None:
        if node.target is aten.adaptive_avg_pool2d.default and tensor_type(node).shape[-2:] == (
            1,
            1,
        ):
            return self._draft.emit(aten.mean.dim, operand(node), [-2, -1], True)
        return None

    def _activation(self, node: Node) -> Node | None:
        if node.target is not aten.mul.Tensor:
            return None
        for pattern, op, options in _SPELLED_OUT:
            if (parts := pattern.match(node)) and is_float(parts["x"]):
                return self._draft.cast(
                    self._draft.emit(op, parts["x"], **options), tensor_type(node).dtype
                )
        return None


def _only_moves(node: Node) -> bool:
    """Whether a cast gives the same values and gradients before it as after it."""
    if node.target is aten.pad.default:
        return arguments(node)["mode"] == "constant" and not arguments(node)["value"]
    return node.target in _MOVES


def _is_read_raw(node: Node) -> bool:
    """Whether its layout reaches another library's op, or a kernel of torch's that minds it."""
    passing_on = (u for u in node.users if u.target is cast or is_view(u) or is_item(u))
    trusting = (is_foreign(u.target) or _MIND_LAYOUTS.search(op_name(u.target)) for u in node.users)
    return any(trusting) or any(map(_is_read_raw, passing_on))


def _widens(node: Node) -> bool:
    """Whether the cast keeps every value."""
    before, after = tensor_type(operand(node)).dtype, tensor_type(node).dtype
    if is_float8(before) or is_float8(after):  # torch cannot promote these
        return after in (torch.float32, torch.float64)
    return before.is_floating_point and torch.promote_types(before, after) == after
