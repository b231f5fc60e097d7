"""The ways in which models write a layer or RMS norm over the last dimension."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import (
    Pattern,
    arguments,
    is_float,
    is_precision_cast,
    operand,
    tensor_type,
    uncast,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Norm:
    result: Node
    x: Node
    weight: Node | None
    shift: Node | None
    eps: float
    rms: bool


def _mean(of: Pattern) -> Pattern:
    return Pattern("mean", of, [Pattern.any("dim")], True)


def _mean_square(of: Pattern) -> Pattern:
    return _mean(of**2 | of * of | Pattern("square", of))


def _divided(top: Pattern, variance: Pattern) -> Pattern:
    padded = variance + Pattern.any("eps")
    root = Pattern("sqrt", padded) | padded**0.5
    return top / root | top * (
        Pattern("rsqrt", padded) | padded**-0.5 | Pattern("reciprocal", root)
    )


_X = Pattern.any("x")
_CENTERED = _X - _mean(_X)
_VARIANCE = (
    _mean_square(_CENTERED)
    | Pattern("var", _X, [Pattern.any("dim")], unbiased=False, keepdim=True)
    | Pattern("var", _X, [Pattern.any("dim")], correction=0, keepdim=True)
)
_LAYER, _RMS = _divided(_CENTERED, _VARIANCE), _divided(_X, _mean_square(_X))


def find_norm(node: Node) -> Norm | None:
    """The norm that normalizes at `node`, with the scale and shift that follow it."""
    if node.target in (aten.layer_norm.default, aten.rms_norm.default):
        given = arguments(node)
        if len(given["normalized_shape"]) != 1 or given["eps"] is None:
            return None
        rms = node.target is aten.rms_norm.default
        return Norm(
            node, _unwidened(given["input"]), given["weight"], given.get("bias"), given["eps"], rms
        )
    for pattern in (_LAYER, _RMS):
        parts = pattern.match(node)
        if parts and is_float(parts["x"]) and isinstance(parts["eps"], float):
            shape = tensor_type(parts["x"]).shape
            if shape and parts["dim"] in (-1, len(shape) - 1):
                result, weight = _followed_by(node, aten.mul.Tensor)
                result, shift = _followed_by(result, aten.add.Tensor)
                return Norm(result, parts["x"], weight, shift, parts["eps"], pattern is _RMS)
    return None


def _unwidened(node: Node) -> Node:
    widens = is_precision_cast(node) and tensor_type(node).dtype == torch.float32
    return operand(node) if widens else node


def _followed_by(node: Node, op: Any) -> tuple[Node, Node | None]:
    """If all that happens to `node` is `op` with a stored vector: that result, and the vector."""
    last = node
    while len(last.users) == 1 and is_precision_cast(user := next(iter(last.users))):
        last = user
    if len(last.users) == 1 and user.target is op and arguments(user).get("alpha", 1) == 1:
        other = next((n for n in user.all_input_nodes if n is not last), None)
        stored = other and is_float(other) and uncast(other).op == "placeholder"
        if other and stored and tensor_type(other).shape == tensor_type(node).shape[-1:]:
            return user, other
    return node, None
