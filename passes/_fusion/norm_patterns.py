"""The ways in which models write a layer or RMS norm over the last dimension."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph.ir import (
    Pattern,
    arguments,
    is_float,
    tensor_type,
)

from .elementwise import Affine, unwidened

aten = torch.ops.aten


@dataclass(frozen=True)
class Norm:
    x: Node
    weight: Node | None
    shift: Node | None
    eps: float
    rms: bool
    affine: Affine  # what follows it, and its own weight and shift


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
_MOMENTS = Pattern("var_mean", _X, [Pattern.any("dim")], unbiased=False, keepdim=True) | Pattern(
    "var_mean", _X, [Pattern.any("dim")], correction=0, keepdim=True
)
_CENTERED = _X - (_mean(_X) | _MOMENTS.result(1))
_VARIANCE = (
    _mean_square(_CENTERED)
    | Pattern("var", _X, [Pattern.any("dim")], unbiased=False, keepdim=True)
    | Pattern("var", _X, [Pattern.any("dim")], correction=0, keepdim=True)
    | _MOMENTS.result(0)
)
# Python reads `weight * x / root` from the left, so the weight may come before the division.
_LAYER = _divided(_CENTERED | Pattern.any("weight") * _CENTERED, _VARIANCE)
_RMS = _divided(_X | Pattern.any("weight") * _X, _mean_square(_X))
_LENGTH = Pattern("clamp_min", Pattern("linalg_vector_norm"))  # as in F.normalize
_NORM_LIKE = _divided(_X, Pattern("mean") | Pattern("var") | Pattern("sum")) | _X / (
    Pattern("expand", _LENGTH) | Pattern("std") + Pattern.any("eps")
)


def find_norm(node: Node) -> Norm | str | None:
    """The norm that normalizes at `node`, with the scale and shift that follow it; or why no
    fused op can express it."""
    if node.target in (aten.layer_norm.default, aten.rms_norm.default):
        given = arguments(node)
        if len(given["normalized_shape"]) != 1:
            return "it normalizes over several dimensions"
        if given["eps"] is None:
            return "its eps is None, and so depends on the dtype"
        rms = node.target is aten.rms_norm.default
        own = given["weight"], given.get("bias"), given["eps"], rms
        return Norm(unwidened(given["input"]), *own, Affine.after(node, -1))
    for pattern in (_LAYER, _RMS):
        parts = pattern.match(node)
        if parts and is_float(parts["x"]) and isinstance(parts["eps"], float):
            shape, weight = tensor_type(parts["x"]).shape, parts.get("weight")
            if not (shape and parts["dim"] in (-1, len(shape) - 1)):
                return "it normalizes over another dimension than the last"
            if weight is None or (is_float(weight) and tensor_type(weight).shape == shape[-1:]):
                affine = Affine.after(node, -1)
                return Norm(parts["x"], weight, None, parts["eps"], pattern is _RMS, affine)
    if _NORM_LIKE.match(node):
        return "its formula is not a layer norm's or an RMS norm's over one dimension"
    return None
