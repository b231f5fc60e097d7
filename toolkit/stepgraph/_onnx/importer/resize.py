"""Rules for Resize and Upsample. torch's interpolation covers few of their conventions.

Each axis is resampled in turn, as a weighted sum of neighbours. With fixed sizes the indices and
the weights are known values, and so are computed once, on import.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from stepgraph._ir.types import at_least_fp32

from .table import rule, setting
from .values import Builder, Value

aten = torch.ops.aten


@dataclass(frozen=True)
class _Axis:
    g: Builder
    position: int
    before: Any
    after: Any
    factor: float | None  # None: the ratio of the two sizes
    region: tuple[float, float] = (0.0, 1.0)

    def sources(self, convention: str) -> Value:
        """Where each result lies in the input. In fp32, to break ties as ONNX Runtime does."""
        g = self.g
        before, after = (g.full([], size, torch.float32) for size in (self.before, self.after))
        scale = after / before if self.factor is None else g.full([], self.factor, torch.float32)
        x = g.arange(self.after, torch.float32)
        centered = (x + 0.5) / scale - 0.5
        if convention in ("pytorch_half_pixel", "tf_crop_and_resize") and g.holds(self.after == 1):
            middle = (before - 1) * (sum(self.region) / 2)
            return x if convention == "pytorch_half_pixel" else x + middle
        gaps = g(aten.clamp.default, after - 1, 1)
        start, end = self.region
        return {
            "half_pixel": lambda: centered,
            "pytorch_half_pixel": lambda: centered,
            "half_pixel_symmetric": lambda: centered + (before - after / scale) / 2,
            "asymmetric": lambda: x / scale,
            "tf_half_pixel_for_nn": lambda: (x + 0.5) / scale,
            "align_corners": lambda: x * (before - 1) / gaps,
            "tf_crop_and_resize": lambda: (
                x * (end - start) * (before - 1) / gaps + (before - 1) * start
            ),
        }[convention]()

    def taken(self, x: Value, places: Value) -> Value:
        index = self.g(aten.clamp.default, places.to(torch.int64), 0, self.before - 1)
        return self.g(aten.index_select.default, x, self.position, index.reshape(-1))

    def outside(self, places: Value) -> Value:
        low, high = (
            self.g(aten.lt.Scalar, places, 0),
            self.g(aten.gt.Scalar, places, self.before - 1),
        )
        return self.g(aten.logical_or.default, low, high)


def _scaled(g: Builder, size: Any, factor: float) -> Any:
    numerator, denominator = factor.as_integer_ratio()
    if denominator == 1 or numerator < 256:  # such as 1.5, whose products are exact in fp32
        return size * numerator // denominator
    return int(numpy.float32(g.fixed(size)) * numpy.float32(factor))


def _nearest(g: Builder, places: Value, rounding: str) -> Value:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    down = rounding in ("floor", "round_prefer_ceil")
    return g(aten.floor.default if down else aten.ceil.default, places + shift)


def _cubic(g: Builder, d: Value, a: float) -> Value:
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    far = g(aten.masked_fill.Scalar, far, g(aten.ge.Scalar, d, 2), 0)
    return g(aten.where.self, g(aten.le.Scalar, d, 1), near, far)


def _interpolated(
    x: Value, axis: _Axis, places: Value, cubic: float | None, antialias: int, exclude_outside: int
) -> Value:
    g, stretch = x.g, 1.0
    if antialias:  # shrinking widens the filter
        stretch = min(axis.factor or g.fixed(axis.after) / g.fixed(axis.before), 1)
    reach = math.ceil((1 if cubic is None else 2) / stretch)
    offsets = g.arange(2 * reach, torch.float32) + (1 - reach)
    taps = g(aten.floor.default, places).along(0, 2) + offsets
    distance = g(aten.abs.default, taps - places.along(0, 2)) * stretch
    weights = g(aten.relu.default, -distance + 1) if cubic is None else _cubic(g, distance, cubic)
    if exclude_outside:
        weights = g(aten.masked_fill.Scalar, weights, axis.outside(taps), 0)
    weights = (weights / g(aten.sum.dim_IntList, weights, [1], True)).to(at_least_fp32(x.dtype))
    left, right = x.shape[: axis.position], x.shape[axis.position + 1 :]
    neighbours = axis.taken(x, taps).reshape(*left, *taps.shape, *right).to(weights.dtype)
    weighted = neighbours * weights.reshape(*taps.shape, *[1] * len(right))
    return g(aten.sum.dim_IntList, weighted, [axis.position + 1], False).to(x.dtype)


@rule("Resize", "Upsample")
def resize(
    g: Builder,
    x: Value,
    *given: Any,
    mode: str,
    scales: Sequence[float] = (),
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Value:
    if mode != "nearest" and not x.dtype.is_floating_point:
        raise NotImplementedError("it interpolates integers")
    roi, factors, sizes = (*([None] if g.opset < 11 else []), *given, None, None, None)[:3]
    factors, sizes = setting(factors, scales), setting(sizes)
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    if not sizes:
        sizes = [_scaled(g, x.shape[axis], f) for axis, f in zip(chosen, factors, strict=True)]
    elif keep_aspect_ratio_policy != "stretch":
        befores = [g.fixed(x.shape[axis]) for axis in chosen]
        ratios = [g.fixed(size) / before for size, before in zip(sizes, befores, strict=True)]
        common = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
        factors, sizes = [common] * len(chosen), [int(common * before + 0.5) for before in befores]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = setting(roi) if crops else [0.0] * len(chosen) + [1.0] * len(chosen)
    masks = []
    for i, (position, size) in enumerate(zip(chosen, sizes, strict=True)):
        region = (bounds[i], bounds[i + len(chosen)])
        axis = _Axis(g, position, x.shape[position], size, factors[i] if factors else None, region)
        if region == (0, 1) and axis.factor in (None, 1) and g.same(size, axis.before):
            continue
        places = axis.sources(coordinate_transformation_mode)
        if mode == "nearest":  # before opset 11 it rounds up when shrinking, and else down
            rounding = nearest_mode or ("ceil" if factors[i] < 1 else "floor")
            x = axis.taken(x, _nearest(g, places, rounding))
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            x = _interpolated(x, axis, places, cubic, antialias, exclude_outside)
        masks += [axis.outside(places).along(position, x.rank)] if crops else []
    for mask in masks:
        x = g(aten.masked_fill.Scalar, x, mask, extrapolation_value)
    return x
