"""Rules for convolution and pooling. ONNX may pad the two sides differently; torch may not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepgraph._ir.types import at_least_fp32

from .movement import padded
from .table import RULES, rule
from .values import Builder, Value

aten = torch.ops.aten


@dataclass
class _Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    margins: list[tuple[Any, Any]]

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def even(self) -> list[int] | None:
        """The padding as torch takes it, if it is the same on both sides."""
        same = all(isinstance(a, int) and isinstance(b, int) and a == b for a, b in self.margins)
        return [before for before, _ in self.margins] if same else None

    def suits_torch_pools(self, x: Value, ceil_mode: int) -> bool:
        """Not if the size decides whether torch drops the last window: types would not show it."""
        if not (even := self.even):
            return False
        axes = zip(x.shape[2:], self.kernel, self.spans, self.strides, even, strict=True)
        return all(
            2 * p <= k and (not ceil_mode or isinstance(size, int) or span >= p + stride)
            for size, k, span, stride, p in axes
        )

    def overhang(self, x: Value, ceil_mode: int) -> list[tuple[Any, Any]]:
        """How far the last window reaches beyond the padding. None starts beyond the input."""
        if not ceil_mode:
            return [(0, 0)] * self.rank
        found = []
        for size, span, stride, (before, after) in zip(
            x.shape[2:], self.spans, self.strides, self.margins, strict=True
        ):
            padded_size = size + before + after
            last = (padded_size - span + stride - 1) // stride * stride
            if isinstance(size, int) or not isinstance(after, int) or after >= span:
                last = last - stride if x.g.holds(last >= size + before) else last
            elif span < after + stride:  # the same, with no question about the size
                last = (size + before - 1) // stride * stride
            found.append((0, last + span - padded_size))
        return found


def _window(
    x: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> _Window:
    rank = len(kernel_shape)
    if not 1 <= rank <= 3:
        raise NotImplementedError(f"it slides over {rank} dimensions")
    pads = pads if pads and auto_pad == "NOTSET" else [0] * (2 * rank)
    margins = list(zip(pads[:rank], pads[rank:], strict=True))
    window = _Window(
        list(kernel_shape), list(strides or [1] * rank), list(dilations or [1] * rank), margins
    )
    if auto_pad.startswith("SAME"):
        for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
            left_over = (x.shape[2 + axis] - 1) % stride + 1 if stride > 1 else 1
            total = span - left_over if span >= stride else torch.sym_max(span - left_over, 0)
            margins[axis] = _halves(total, auto_pad)
    return window


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _op(name: str, window: _Window) -> Any:
    packet = getattr(aten, name.format(window.rank))
    return packet.input if "input" in packet.overloads() else packet.default


@rule("Conv")
def conv(
    g: Builder,
    x: Value,
    w: Value,
    bias: Any = None,
    *,
    group: int,
    kernel_shape: Any = (),
    **how: Any,
) -> Value:
    window = _window(x, w.shape[2:], **how)
    x = x if window.even else padded(x, window.margins)
    padding = window.even or [0] * window.rank
    return g(_op("conv{}d", window), x, w, bias, window.strides, padding, window.dilations, group)


@rule("ConvTranspose")
def conv_transpose(
    g: Builder,
    x: Value,
    w: Value,
    bias: Any = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Any = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **how: Any,
) -> Value:
    window = _window(x, w.shape[2:], **how)
    none = [0] * window.rank
    extra = list(output_padding or none)
    if output_shape or auto_pad.startswith("SAME"):
        for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True)):
            total = span + extra[axis] - stride
            if output_shape:
                total += x.shape[2 + axis] * stride - output_shape[axis - window.rank]
            window.margins[axis] = _halves(total, auto_pad) if g.holds(total >= 0) else (0, total)
    op, rest = _op("conv_transpose{}d", window), (group, window.dilations)
    usual = all(e < stride for e, stride in zip(extra, window.strides, strict=True))
    if window.even and usual:
        return g(op, x, w, bias, window.strides, window.even, extra, *rest)
    whole = g(op, x, w, None, window.strides, none, none, *rest)
    cut = padded(whole, [(-a, e - b) for (a, b), e in zip(window.margins, extra, strict=True)])
    return cut + bias.along(1, x.rank) if bias else cut


@rule("MaxPool")
def max_pool(
    g: Builder, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **how: Any
) -> list[Value]:
    window = _window(x, **how)
    inner = x if x.dtype.is_floating_point else x.to(torch.float32)
    margins, padding = [(0, 0)] * window.rank, window.even
    if not window.suits_torch_pools(x, ceil_mode):
        pairs = zip(window.margins, window.overhang(x, ceil_mode), strict=True)
        margins = [(before, after + more) for (before, after), (_, more) in pairs]
        inner, padding, ceil_mode = padded(inner, margins, -math.inf), [0] * window.rank, 0
    settings = (window.kernel, window.strides, padding, window.dilations, bool(ceil_mode))
    if not g.wants(1):
        return [g(_op("max_pool{}d", window), inner, *settings).to(x.dtype)]
    result, place = g(_op("max_pool{}d_with_indices", window), inner, *settings)
    # torch counts within one padded plane, and ONNX through the whole tensor.
    sizes = x.shape[2:]
    planes = g.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * window.rank)
    index = planes * math.prod(sizes)
    for axis, (before, _) in enumerate(margins):
        step = math.prod(inner.shape[3 + axis :])
        row = g(aten.div.Tensor_mode, place, step, rounding_mode="floor")
        coordinate = g(aten.remainder.Scalar, row, inner.shape[2 + axis]) - before
        index = index + coordinate * math.prod(sizes[:axis] if storage_order else sizes[axis + 1 :])
    return [result.to(x.dtype), index]


def _window_sums(g: Builder, x: Value, window: _Window) -> Value:
    ones = g.full([x.shape[1], 1, *window.kernel], 1, x.dtype)
    settings = (window.strides, [0] * window.rank, window.dilations, g.fixed(x.shape[1]))
    return g(_op("conv{}d", window), x, ones, None, *settings)


@rule("AveragePool")
def average_pool(
    g: Builder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **how: Any
) -> Value:
    window = _window(x, **how)
    if window.suits_torch_pools(x, ceil_mode) and set(window.dilations) == {1} and window.rank < 3:
        settings = (window.even, bool(ceil_mode), bool(count_include_pad))
        return g(_op("avg_pool{}d", window), x, window.kernel, window.strides, *settings)
    wide, overhang = x.to(at_least_fp32(x.dtype)), window.overhang(x, ceil_mode)
    if (
        count_include_pad
        and set(window.dilations) != {1}
        and any(g.holds(n > 0) for _, n in overhang)
    ):
        raise NotImplementedError(
            "ONNX's tests and ONNX Runtime disagree on the divisor of a dilated window that "
            "reaches beyond counted padding"
        )
    counted = padded(g.full([1, 1, *x.shape[2:]], 1, wide.dtype), window.margins, count_include_pad)
    sums = _window_sums(g, padded(padded(wide, window.margins), overhang), window)
    return (sums / _window_sums(g, padded(counted, overhang), window)).to(x.dtype)


@rule("LpPool")
def lp_pool(g: Builder, x: Value, *, p: int, ceil_mode: int = 0, **how: Any) -> Value:
    window = _window(x, **how)
    powers = g(aten.pow.Tensor_Scalar, g(aten.abs.default, x.to(at_least_fp32(x.dtype))), p)
    powers = padded(padded(powers, window.margins), window.overhang(x, ceil_mode))
    return g(aten.pow.Tensor_Scalar, _window_sums(g, powers, window), 1 / p).to(x.dtype)


def _spatial(x: Value) -> list[int]:
    if x.rank < 3:
        raise ValueError("its input has no spatial dimension")
    return list(range(2, x.rank))


RULES.update(
    GlobalAveragePool=lambda g, x: g(aten.mean.dim, x, _spatial(x), True),
    GlobalMaxPool=lambda g, x: g(aten.amax.default, x, _spatial(x), True),
    GlobalLpPool=lambda g, x, *, p: g(aten.linalg_vector_norm.default, x, p, _spatial(x), True),
)
