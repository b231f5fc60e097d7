"""Rules for operators that make, reshape, cut, join and index tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._onnx.types import torch_dtype

from .table import rule, setting
from .values import Builder, Value, literal

aten = torch.ops.aten
_ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"


@rule("Constant")
def constant(g: Builder, **given: Any) -> Value:
    ((kind, value),) = given.items()
    if kind not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise NotImplementedError(f"it holds a {kind}")
    dtype = torch.float32 if "float" in kind else torch.int64
    return g.constant(value if kind == "value" else torch.tensor(value, dtype=dtype))


@rule("ConstantOfShape")
def filled(g: Builder, shape: Value, *, value: Tensor | None = None) -> Value:
    value = torch.zeros(()) if value is None else value
    return g.full(shape.numbers(), value.item(), value.dtype)


@rule("Shape")
def shape_of(g: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.sizes(x.shape[start:end], [len(x.shape[start:end])], torch.int64)


@rule("Size")
def size_of(g: Builder, x: Value) -> Value:
    return g.sizes([math.prod(x.shape)], [], torch.int64)


@rule("Range")
def count_up(g: Builder, start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = start.number(), limit.number(), delta.number()
    if any(isinstance(bound, float) and not bound.is_integer() for bound in (first, last, step)):
        count = math.ceil((last - first) / step)
    else:
        first, last, step = (int(n) if isinstance(n, float) else n for n in (first, last, step))
        count = -((first - last) // step) if g.holds(step != 1) else last - first
    wide = torch.float64 if start.dtype.is_floating_point else torch.int64
    steps = g.arange(count if g.holds(count >= 0) else 0, wide)
    return (steps * step + first).to(start.dtype)


@rule("EyeLike")
def eye(g: Builder, x: Value, *, k: int, dtype: int = 0) -> Value:
    ones = g(aten.eq.Tensor, g.arange(x.shape[0]).along(0, 2) + k, g.arange(x.shape[1]))
    return ones.to(torch_dtype(dtype) if dtype else x.dtype)


@rule("Reshape")
def reshape(g: Builder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    """A zero stands for the input's size there."""
    sizes = enumerate(shape.numbers())
    return x.reshape(*(x.shape[i] if not allowzero and g.holds(n == 0) else n for i, n in sizes))


@rule("Flatten")
def flatten(g: Builder, x: Value, *, axis: int) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@rule("Squeeze")
def squeeze(g: Builder, x: Value, given: Any = None, *, axes: Sequence[int] = ()) -> Value:
    chosen = setting(given, axes) or [i for i, size in enumerate(x.shape) if g.holds(size == 1)]
    if not all(g.holds(x.shape[axis] == 1) for axis in chosen):
        raise ValueError("it removes a dimension that is longer than 1")
    return g(aten.squeeze.dims, x, list(chosen)) if chosen else x


@rule("Unsqueeze")
def unsqueeze(g: Builder, x: Value, given: Any = None, *, axes: Sequence[int] = ()) -> Value:
    chosen = setting(given, axes)
    rank = x.rank + len(chosen)  # the axes count in the result
    for axis in sorted(axis + rank if axis < 0 else axis for axis in chosen):
        x = g(aten.unsqueeze.default, x, axis)
    return x


@rule("Transpose")
def transpose(g: Builder, x: Value, *, perm: Sequence[int] = ()) -> Value:
    return x.permute(*(perm or reversed(range(x.rank))))


@rule("Expand")
def expand(g: Builder, x: Value, shape: Value) -> Value:
    """It broadcasts both ways: a 1 in the shape keeps the input's size."""
    return g(aten.expand.default, x, g.broadcast(x.shape, shape.numbers()))


@rule("Tile")
def tile(g: Builder, x: Value, repeats: Value) -> Value:
    return g(aten.repeat.default, x, repeats.numbers())


@rule("Concat")
def concat(g: Builder, *parts: Value, axis: int) -> Value:
    return g(aten.cat.default, list(parts), axis) if len(parts) > 1 else parts[0]


@rule("Split")
def split_up(
    g: Builder, x: Value, given: Any = None, *, axis: int, split: Any = (), num_outputs: int = 0
) -> list[Value]:
    length, count = x.shape[axis], len(g.outputs)
    even = (length + count - 1) // count
    sizes = setting(given, split) or [*[even] * (count - 1), length - even * (count - 1)]
    if not g.holds(sum(sizes) == length) or not all(g.holds(size >= 0) for size in sizes):
        raise ValueError("its parts do not add up to the whole")
    return [x.narrow(axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


@rule("Slice")
def slice_out(g: Builder, x: Value, *given: Any, **attributes: Any) -> Value:
    names = ("starts", "ends", "axes", "steps")
    found = attributes | {name: setting(value) for name, value in zip(names, given, strict=False)}
    count = len(found["starts"])
    axes, steps = found.get("axes") or range(count), found.get("steps") or [1] * count
    for start, stop, axis, step in zip(found["starts"], found["ends"], axes, steps, strict=True):
        axis, size = x.axis(axis), x.shape[axis]
        if step > 0:
            start, stop = _clamped(g, start, size, 0, size), _clamped(g, stop, size, 0, size)
        else:  # torch has no negative steps
            x = g(aten.flip.default, x, [axis])
            start = size - 1 - _clamped(g, start, size, 0, size - 1)
            stop = size - 1 - _clamped(g, stop, size, -1, size - 1)
        x = x.narrow(
            axis, start, stop if g.holds(stop >= start) else start, min(abs(step), _ENDLESS)
        )
    return x


def _clamped(g: Builder, index: Any, size: Any, low: Any, high: Any) -> Any:
    if isinstance(index, int) and abs(index) >= _ENDLESS and not isinstance(size, int):
        return high if index > 0 else low
    index = index + size if g.holds(index < 0) else index
    return low if g.holds(index < low) else high if g.holds(index > high) else index


@rule("Pad")
def pad(
    g: Builder,
    x: Value,
    given: Any = None,
    fill: Any = None,
    axes: Any = None,
    *,
    mode: str,
    pads: Any = (),
    value: float = 0,
) -> Value:
    amounts, chosen = setting(given, pads), [x.axis(a) for a in setting(axes, range(x.rank))]
    pairs = zip(amounts[: len(chosen)], amounts[len(chosen) :], strict=True)
    sides = dict(zip(chosen, pairs, strict=True))
    if mode != "constant":
        for axis, (before, after) in sides.items():
            x = _padded_with_itself(g, x, axis, before, after, mode)
        return x
    margins = [sides.get(axis, (0, 0)) for axis in range(x.rank)]
    if fill is None or (fill.known is not None and x.dtype != torch.int64):
        return padded(x, margins, fill.number() if fill else value)
    inside = padded(g.full(x.shape, True, torch.bool), margins)
    return g(aten.where.self, inside, padded(x, margins), fill.reshape())


def padded(x: Value, margins: Sequence[Sequence[Any]], fill: float = 0) -> Value:
    """`margins` are (before, after) for the last dimensions."""
    amounts = [amount for pair in reversed(margins) for amount in pair]
    if all(isinstance(amount, int) and amount == 0 for amount in amounts):
        return x
    cuts = [min(amount, 0) if isinstance(amount, int) else 0 for amount in amounts]
    if any(cuts):  # torch cuts first, and so cannot cut into the padding of the other side
        added = [amount - cut for amount, cut in zip(amounts, cuts, strict=True)]
        x, amounts = x.g(aten.constant_pad_nd.default, x, added, fill), cuts
    return x.g(aten.constant_pad_nd.default, x, amounts, fill)


def _padded_with_itself(
    g: Builder, x: Value, axis: int, before: Any, after: Any, mode: str
) -> Value:
    if g.holds(before < 0):
        x, before = x.narrow(axis, -before, x.shape[axis]), 0
    if g.holds(after < 0):
        x, after = x.narrow(axis, 0, x.shape[axis] + after), 0
    if g.holds(before + after == 0):
        return x
    size = x.shape[axis]
    index = g.arange(size + before + after) - before
    if mode == "edge" or (mode == "reflect" and g.holds(size == 1)):
        index = g(aten.clamp.default, index, 0, size - 1)
    elif mode == "wrap":
        index = g(aten.remainder.Scalar, index, size)
    elif mode == "reflect":
        within = g(aten.remainder.Scalar, index, 2 * (size - 1))
        index = -g(aten.abs.default, within - (size - 1)) + (size - 1)
    else:
        raise NotImplementedError(f"its mode is {mode!r}")
    return g(aten.index_select.default, x, axis, index)


@rule("Trilu")
def triangle(g: Builder, x: Value, k: Any = None, *, upper: int) -> Value:
    if k is None or isinstance(k.known, Tensor):
        return g(aten.triu.default if upper else aten.tril.default, x, k.number() if k else 0)
    diagonal = g.arange(x.shape[-1]) - g.arange(x.shape[-2]).along(0, 2)
    outside = g(aten.lt.Tensor if upper else aten.gt.Tensor, diagonal, k.reshape())
    return g(aten.masked_fill.Scalar, x, outside, 0)


@rule("DepthToSpace")
def depth_to_space(g: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    if mode == "CRD":
        return g(aten.pixel_shuffle.default, x, blocksize)
    (n, c, h, w), b = x.shape, blocksize
    blocks = x.reshape(n, b, b, c // b**2, h, w).permute(0, 3, 4, 1, 5, 2)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@rule("SpaceToDepth")
def space_to_depth(g: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    if mode == "CRD":
        return g(aten.pixel_unshuffle.default, x, blocksize)
    (n, c, h, w), b = x.shape, blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b).permute(0, 3, 5, 1, 2, 4)
    return blocks.reshape(n, c * b**2, h // b, w // b)


def _from_the_start(g: Builder, index: Value, size: Any) -> Value:
    """ONNX counts negative indices from the end; most torch ops refuse them."""
    if index.node is not None and isinstance(size, int):
        g.index_limits[index.node] = min(size, g.index_limits.get(index.node, size))
    index = index.to(torch.int64)
    if isinstance(index.known, Tensor) and bool((index.known >= 0).all()):
        return index
    return g(aten.where.self, g(aten.lt.Scalar, index, 0), index + size, index)


@rule("Gather")
def gather(g: Builder, x: Value, index: Value, *, axis: int) -> Value:
    axis = x.axis(axis)
    if literal(index) is not index:
        return g(aten.select.int, x, axis, literal(index))
    index = _from_the_start(g, index, x.shape[axis])
    if x.rank == 2 and axis == 0 and x.dtype.is_floating_point:
        return g(aten.embedding.default, x, index)
    rows = g(aten.index_select.default, x, axis, index.reshape(math.prod(index.shape)))
    return rows.reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


@rule("GatherElements")
def gather_elements(g: Builder, x: Value, index: Value, *, axis: int) -> Value:
    return g(aten.gather.default, x, axis, _from_the_start(g, index, x.shape[axis]))


def _row_numbers(g: Builder, index: Value, sizes: Sequence[Any]) -> Value:
    """Tuples of indices, along the last axis, as indices into those dimensions flattened."""
    rows = g.full(index.shape[:-1], 0, torch.int64)
    for position, size in enumerate(sizes):
        part = g(aten.select.int, index, -1, position)
        # Looking it up refuses an index that is out of range, which would land in another row.
        rows = rows * size + g(aten.index.Tensor, g.arange(size), [part.reshape(-1)]).reshape(
            *part.shape
        )
    return rows


@rule("GatherND")
def gather_nd(g: Builder, x: Value, index: Value, *, batch_dims: int = 0) -> Value:
    batch = [g.arange(x.shape[axis]).along(axis, index.rank - 1) for axis in range(batch_dims)]
    parts = [g(aten.select.int, index, -1, i) for i in range(g.fixed(index.shape[-1]))]
    return g(aten.index.Tensor, x, [*batch, *parts])


@rule("Scatter", "ScatterElements")
def scatter(
    g: Builder, x: Value, index: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    index = _from_the_start(g, index, x.shape[axis])
    if reduction in ("none", "add"):
        op = aten.scatter.src if reduction == "none" else aten.scatter_add.default
        return g(op, x, axis, index, updates)
    how = {"mul": "prod", "max": "amax", "min": "amin"}.get(reduction)
    if how is None:
        raise NotImplementedError(f"its reduction is {reduction!r}")
    return g(aten.scatter_reduce.two, x, axis, index, updates, how)


@rule("ScatterND")
def scatter_nd(
    g: Builder, x: Value, index: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    depth = g.fixed(index.shape[-1])
    count, width = math.prod(index.shape[:-1]), math.prod(x.shape[depth:])
    rows = _row_numbers(g, index, x.shape[:depth]).reshape(count, 1)
    table = x.reshape(math.prod(x.shape[:depth]), width)
    spread = g(aten.expand.default, rows, [count, width])
    changed = scatter(g, table, spread, updates.reshape(count, width), axis=0, reduction=reduction)
    return changed.reshape(*x.shape)


@rule("OneHot")
def one_hot(g: Builder, index: Value, depth: Value, values: Value, *, axis: int) -> Value:
    count = depth.number()
    count = int(count) if isinstance(count, float) else count
    index = index.to(torch.int64) if g.opset < 11 else _from_the_start(g, index, count)
    index = g(aten.unsqueeze.default, index, axis)
    hot = g(aten.eq.Tensor, index, g.arange(count).along(index.axis(axis), index.rank))
    return g(aten.where.self, hot, *(g(aten.select.int, values, 0, i) for i in (1, 0)))


@rule("ReverseSequence")
def reverse_sequence(
    g: Builder, x: Value, lengths: Value, *, batch_axis: int, time_axis: int
) -> Value:
    time, ends = (
        g.arange(x.shape[time_axis]).along(time_axis, x.rank),
        lengths.along(batch_axis, x.rank),
    )
    index = g(aten.where.self, g(aten.lt.Tensor, time, ends), ends - time - 1, time)
    return g(aten.gather.default, x, time_axis, g(aten.expand.default, index, list(x.shape)))
