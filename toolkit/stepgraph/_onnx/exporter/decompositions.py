"""Ops that ONNX lacks, in terms of those it has, where torch's own decompositions do not serve."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ops.experts.groups import by_blocks, within_blocks

from .layers import per_axis

aten = torch.ops.aten
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}  # named, and given arguments, as rules are


def _decomposes(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _cropped(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """The first elements of the last dimensions."""
    for axis, size in enumerate(sizes, x.dim() - len(sizes)):
        if not (isinstance(size, int) and isinstance(x.shape[axis], int) and x.shape[axis] == size):
            x = x.narrow(axis, 0, size)
    return x


def _spread(gradient: Tensor, weight: Tensor, sizes: Sequence[Any], *how: Any) -> Tensor:
    """The transpose of a convolution whose input had these sizes."""
    strides, padding, dilations, groups = how
    extra = [
        (size + 2 * p - d * (k - 1) - 1) % s if isinstance(size, int) else s - 1
        for size, k, s, p, d in zip(
            sizes, weight.shape[2:], strides, padding, dilations, strict=True
        )
    ]
    whole = aten.convolution(
        gradient, weight, None, strides, padding, dilations, True, extra, groups
    )
    return _cropped(whole, sizes)


def _correlated(x: Tensor, gradient: Tensor, kernel: Sequence[int], *how: Any) -> Tensor:
    """A convolution's weight gradient is a convolution over the batch, by the output's gradient."""
    strides, padding, dilations, groups = how
    swapped = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    by = gradient.transpose(0, 1)
    whole = aten.convolution(swapped, by, None, dilations, padding, strides, False, [0], groups)
    return _cropped(whole, kernel).transpose(0, 1)


@_decomposes("convolution_backward")
def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    *window, transposed, _, groups, wanted = rest
    how = (*(per_axis(values, weight.dim() - 2) for values in window), groups)
    of_x = of_weight = of_bias = None
    if wanted[0] and transposed:
        whole = aten.convolution(gradient, weight, None, *how[:3], False, [0], groups)
        of_x = _cropped(whole, x.shape[2:])
    elif wanted[0]:
        of_x = _spread(gradient, weight, x.shape[2:], *how)
    if wanted[1]:
        pair = (gradient, x) if transposed else (x, gradient)
        of_weight = _correlated(*pair, weight.shape[2:], *how)
    if wanted[2]:
        of_bias = gradient.sum([0, *range(2, gradient.dim())])
    return of_x, of_weight, of_bias


def max_pool1d(x: Tensor, *given: Any, **named: Any) -> Tensor:
    """torch's own checks its input in a way that fixes the length."""
    pooled: Tensor = aten.max_pool1d_with_indices(x, *given, **named)[0]
    return pooled


def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    planes = torch.zeros_like(x).flatten(-rank)
    return planes.scatter_add(-1, rest[-1].flatten(-rank), gradient.flatten(-rank)).view(x.shape)


class _AveragePool:
    def __init__(
        self, rank: int, x: Tensor, kernel: Any, strides: Any, padding: Any, *rest: Any
    ) -> None:
        self.rank, self.sizes = rank, x.shape[-rank:]
        self.kernel, self.strides = per_axis(kernel, rank), per_axis(strides or kernel, rank)
        self.padding = per_axis(padding, rank)
        self.ceil_mode, self.include_padding, self.divisor = rest
        self.axes = list(zip(self.sizes, self.kernel, self.strides, self.padding, strict=True))

    def divisors(self, pooled: Tensor) -> Any:
        if self.divisor:
            return self.divisor
        found: Any = 1
        for axis, (size, kernel, stride, padding) in enumerate(self.axes, -self.rank):
            start = torch.arange(pooled.shape[axis]) * stride - padding
            reach = padding if self.include_padding else 0
            count = (start + kernel).clamp(max=size + reach) - start.clamp(min=-reach)
            found = found * count.view(-1, *[1] * (-1 - axis))
        return found


def _average_pool(rank: int, x: Tensor, *how: Any) -> Tensor:
    pool = _AveragePool(rank, x, *how)
    margins, counts = list[Any](), []
    for size, kernel, stride, padding in pool.axes:
        more = stride - 1 if pool.ceil_mode else 0
        margins = [padding, padding + more, *margins]
        count = (size + 2 * padding + more - kernel) // stride + 1
        counts.append(torch.sym_min(count, (size + padding - 1) // stride + 1))
    planes = F.pad(x.reshape(-1, 1, *pool.sizes), margins)
    means = getattr(F, f"avg_pool{rank}d")(planes, pool.kernel, pool.strides)
    means = _cropped(means, counts).reshape(*x.shape[:-rank], *counts)
    return means * math.prod(pool.kernel) / pool.divisors(means)


def _average_pool_backward(rank: int, gradient: Tensor, x: Tensor, *how: Any) -> Tensor:
    pool = _AveragePool(rank, x, *how)
    shares = (gradient / pool.divisors(gradient)).reshape(-1, 1, *gradient.shape[-rank:])
    ones, none = gradient.new_ones(1, 1, *pool.kernel), [0] * rank
    whole = aten.convolution(shares, ones, None, pool.strides, none, [1], True, none, 1)
    margins: list[Any] = []
    for (size, _, _, padding), covered in zip(pool.axes, whole.shape[2:], strict=True):
        margins = [-padding, size + padding - covered, *margins]
    return F.pad(whole, margins).reshape(x.shape)


for _rank in (2, 3):
    DECOMPOSITIONS |= {
        f"max_pool{_rank}d_with_indices_backward": functools.partial(_max_pool_backward, _rank),
        f"avg_pool{_rank}d": functools.partial(_average_pool, _rank),
        f"avg_pool{_rank}d_backward": functools.partial(_average_pool_backward, _rank),
    }


@_decomposes("_adaptive_avg_pool2d_backward")
def adaptive_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    def shares(axis: int) -> Tensor:
        size, count = x.shape[axis], gradient.shape[axis]
        cell, place = torch.arange(count).unsqueeze(1), torch.arange(size)
        start, stop = cell * size // count, ((cell + 1) * size + count - 1) // count
        return ((start <= place) & (place < stop)).to(gradient.dtype) / (stop - start)

    return shares(-2).T @ gradient @ shares(-1)


def _indexing(x: Tensor, indices: Sequence[Any]) -> tuple[Tensor, list[int], list[int], int]:
    """Advanced indexing as rows of a table: the rows, the indexed axes, the others, and the axis
    at which torch puts the rows."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype in (torch.bool, torch.uint8) for axis in axes):
        raise NotImplementedError("the number of elements that a mask selects depends on data")
    rows: Any = 0
    for axis in axes:
        index, size = indices[axis].long(), x.shape[axis]
        index = torch.where(index < 0, index + size, index)
        # Looking it up refuses an index that is out of range, which would land in another row.
        within = aten.embedding(torch.arange(size).unsqueeze(1), index).squeeze(-1)
        rows = within if axis == axes[0] else rows * size + within
    adjacent = axes == list(range(axes[0], axes[-1] + 1))
    return rows, axes, [a for a in range(x.dim()) if a not in axes], axes[0] if adjacent else 0


@_decomposes("index.Tensor", "_unsafe_index")
def index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    rows, axes, others, place = _indexing(x, indices)
    table = x.permute(*others[:place], *axes, *others[place:]).flatten(place, place + len(axes) - 1)
    shape = (*table.shape[:place], *rows.shape, *table.shape[place + 1 :])
    return table.index_select(place, rows.flatten()).reshape(shape)


@_decomposes("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, *_: Any
) -> Tensor:
    first = indices[0]
    if len(indices) == 1 and first.dtype == torch.bool and not values.dim():
        mask = first.reshape(*first.shape, *[1] * (x.dim() - first.dim()))
        return torch.where(mask, x + values if accumulate else values, x)
    rows, axes, others, place = _indexing(x, indices)
    order = [*others[:place], *axes, *others[place:]]
    moved = x.permute(order)
    table = moved.flatten(place, place + len(axes) - 1)
    before, after = table.shape[:place], table.shape[place + 1 :]
    values = values.reshape(values.shape[max(values.dim() - len(others) - rows.dim(), 0) :])
    values = values.expand(*before, *rows.shape, *after).reshape(*before, rows.numel(), *after)
    spread = rows.reshape(-1, *[1] * len(after)).expand(values.shape)
    table = (table.scatter_add if accumulate else table.scatter)(place, spread, values.to(x.dtype))
    return table.reshape(moved.shape).permute([order.index(axis) for axis in range(x.dim())])


@_decomposes("slice_scatter")
def slice_scatter(x: Tensor, part: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    places = aten.slice(torch.arange(x.shape[axis]), 0, start, stop, step)
    spread = places.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim())).expand(part.shape)
    return x.scatter(axis, spread, part.to(x.dtype))


@_decomposes("select_scatter")
def select_scatter(x: Tensor, part: Tensor, axis: int, position: Any) -> Tensor:
    places = torch.arange(x.shape[axis])
    chosen = (places == places[position]).reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    return torch.where(chosen, part.unsqueeze(axis).to(x.dtype), x)


@_decomposes("split_with_sizes", "unsafe_split_with_sizes")
def split(x: Tensor, sizes: Sequence[Any], axis: int) -> list[Tensor]:
    return [x.narrow(axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@_decomposes("unbind")
def unbind(x: Tensor, axis: int) -> list[Tensor]:
    return [x.select(axis, position) for position in range(x.shape[axis])]


@_decomposes("var_mean.correction")
def var_mean(x: Tensor, axes: Any, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes = list(axes or range(x.dim()))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean, count = wide.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes)
    freedom: Any = torch.sym_max(count - (1 if correction is None else correction), 0)
    variance = (wide - mean).square().sum(axes, keepdim=keepdim) / freedom
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


DECOMPOSITIONS["var.correction"] = lambda *args, **how: var_mean(*args, **how)[0]
DECOMPOSITIONS["var.default"] = lambda x, axes, correction: var_mean(
    x, axes, correction=correction
)[0]


@_decomposes("native_group_norm")
def group_norm(x: Tensor, scale: Any, bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    batch, channels, plane, groups, eps = rest
    wide = x.reshape(batch, groups, channels // groups * plane)
    wide = wide.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = var_mean(wide, [2], correction=0, keepdim=True)
    inverse = (variance + eps).rsqrt()
    y = ((wide - mean) * inverse).reshape(batch, channels, plane)
    y = y if scale is None else y * scale.unsqueeze(1)
    y = y if bias is None else y + bias.unsqueeze(1)
    kept = (x if scale is None else scale).dtype
    return y.reshape(x.shape).to(x.dtype), mean.squeeze(2).to(kept), inverse.squeeze(2).to(kept)


@_decomposes("histc")
def histogram(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    if low == high:
        raise NotImplementedError("its range depends on data")
    x, wide = x.flatten(), x.flatten().to(torch.promote_types(x.dtype, torch.float32))
    inside = (wide >= low) & (wide <= high)
    place = torch.where(inside, (wide - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, place, inside.to(x.dtype))


_decomposes("stepgraph.by_groups")(by_blocks)
_decomposes("stepgraph.within_groups")(within_blocks)


@_decomposes("searchsorted.Tensor")
def searchsorted(ordered: Tensor, x: Tensor, *, right: bool = False, **rest: Any) -> Any:
    if ordered.dim() != 1 or any(rest.values()):
        return NotImplemented
    return (ordered <= x.unsqueeze(-1) if right else ordered < x.unsqueeze(-1)).sum(-1)


@_decomposes("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    moved = x.movedim((first, second), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    count = torch.sym_min(moved.shape[-2] - row, moved.shape[-1] - column)
    steps = torch.arange(torch.sym_max(count, 0))
    return moved[..., steps + row, steps + column]


@_decomposes("unfold")
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis %= x.dim()
    starts = torch.arange((x.shape[axis] - size) // step + 1) * step
    return index(x, [*[None] * axis, starts.unsqueeze(1) + torch.arange(size)]).movedim(
        axis + 1, -1
    )


@_decomposes("one_hot")
def _one_hot(numbers: Tensor, classes: int) -> Tensor:
    """Without the assertions that torch's has."""
    return (numbers.unsqueeze(-1) == torch.arange(classes)).long()
