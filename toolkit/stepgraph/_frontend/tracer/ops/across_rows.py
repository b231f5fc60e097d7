"""Ops that combine or move the rows of a selection, and ops that make one, in ops that need no
more than a bound on the number of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepgraph._ir.op import op_name

if TYPE_CHECKING:
    from .selections import Selections

Given = Mapping[str, Any]  # an op's arguments by name
Rule = Callable[["Selections", Any, Given], Any]
# Each is for an op whose `dim` has rows of a selection, if it takes one.
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def dims_of(x: Tensor, given: Given) -> set[int]:
    """Those that the op works along."""
    dims = given.get("dim", given.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return {dim % x.dim() for dim in dims}


def filled(rows: Selections, x: Tensor, value: Any, dims: Collection[int] | None = None) -> Tensor:
    """With `value` in place of the copies."""
    across = [dim for dim in rows.dims(x.shape) if dims is None or dim in dims]
    return torch.where(rows.chosen(x, across), x, value).to(x.dtype) if across else x


def refilled(rows: Selections, y: Tensor) -> Tensor:
    """With copies of its first row again, since zeros or infinities could make a gradient NaN."""
    for dim in rows.dims(y.shape):
        y = torch.where(rows.chosen(y, [dim]), y, y.narrow(dim, 0, 1))
    return y


@_rule("softmax", "log_softmax")
def _softmax(rows: Selections, op: Any, given: Given) -> Tensor:
    x, *rest = given.values()
    kept = rows.chosen(x, [dim for dim in rows.dims(x.shape) if dim in dims_of(x, given)])
    return refilled(rows, op(torch.where(kept | ~kept.any(), x, -math.inf), *rest))  # never NaN


@_rule("cumsum", "cumprod", "logcumsumexp")
def _scan(rows: Selections, op: Any, given: Given) -> Tensor:
    x = filled(rows, given["self"], int(op_name(op) == "cumprod"), dims_of(given["self"], given))
    return refilled(rows, op(**{**given, "self": x}))


@_rule("einsum")
def _einsum(rows: Selections, op: Any, given: Given) -> Tensor:
    return refilled(rows, op(given["equation"], [filled(rows, x, 0) for x in given["tensors"]]))


def _moments(rows: Selections, x: Tensor, dims: list[int]) -> tuple[Any, Tensor, Tensor]:
    """The count, the mean, and the sum of the squares around it."""
    count = rows.real(math.prod(x.shape[dim] for dim in dims))
    mean = filled(rows, x, 0, dims).sum(dims, keepdim=True) / count
    return count, mean, filled(rows, x - mean, 0, dims).square().sum(dims, keepdim=True)


@_rule("var", "std", "var_mean", "std_mean")
def _spread(rows: Selections, op: Any, given: Given) -> Any:
    dims, name = sorted(dims_of(given["self"], given)), op_name(op)
    count, mean, squares = _moments(rows, given["self"], dims)
    correction = given.get("correction", given.get("unbiased"))
    spread = squares / (count - (1 if correction is None else correction + 0)).clamp(min=0)
    if name.startswith("std"):  # whose gradient is 0 at 0
        spread = torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).sqrt())
    spread, mean = (y if given.get("keepdim") else y.squeeze(dims) for y in (spread, mean))
    return (spread, mean) if name.endswith("mean") else spread


@_rule("batch_norm")
def _batch_norm(rows: Selections, op: Any, given: Given) -> Any:
    x = given["input"]
    if not given.get("training"):
        return NotImplemented
    count, mean, squares = _moments(rows, x, [0, *range(2, x.dim())])
    rows.require(count > 1, "a batch norm needs more than one value for each channel")
    scale = (squares / count + given["eps"]).rsqrt()
    y = (x - mean) * scale
    y = y if given["weight"] is None else y * given["weight"].view(mean.shape)
    y = y if given["bias"] is None else y + given["bias"].view(mean.shape)
    news = {"running_mean": mean, "running_var": squares / (count - 1)}
    running = (
        given[name] + given["momentum"] * (new.flatten() - given[name]).detach()
        for name, new in news.items()
        if name in given
    )
    return y, mean.flatten(), scale.flatten(), *running


def _order(rows: Selections, x: Tensor, dim: int, descending: bool = False) -> Tensor:
    """The permutation that sorts the chosen rows, and leaves the copies behind them."""
    is_float = x.is_floating_point()
    first, last = (-math.inf, math.nan) if is_float else (-(2**63), 2**63 - 1)
    keys = x.detach() if is_float else x.long()
    keys = filled(rows, keys, first if descending else last, [dim % x.dim()])
    return keys.argsort(dim=dim, descending=descending, stable=True)


@_rule("sort", "argsort", "topk")
def _sorted(rows: Selections, op: Any, given: Given) -> Any:
    x, dim, k = given["self"], given["dim"], given.get("k")
    order = refilled(rows, _order(rows, x, dim, given.get("descending", given.get("largest"))))
    if k is not None:
        rows.require(rows.real(x.shape[dim]) >= rows.real(k), "topk asks for more than there are")
        order = refilled(rows, order.index_select(dim, torch.arange(k)))
    return order if op_name(op) == "argsort" else (x.gather(dim, order), order)


@_rule("median")
def _median(rows: Selections, op: Any, given: Given) -> Any:
    x, dim = given["self"], given.get("dim", 0)
    if "dim" not in given and rows.dims(x.shape) != [0]:
        raise rows.refusal("takes the median of columns whose number")
    x = x if "dim" in given else x.flatten()
    count, order = rows.real(x.shape[dim]), _order(rows, x, dim)
    has_nan = filled(rows, x.isnan(), False).any(dim, keepdim=True)  # which is sorted last
    index = order.gather(dim, torch.where(has_nan, count - 1, (count - 1) // 2).clamp(min=0))
    found = [y if given.get("keepdim") else y.squeeze(dim) for y in (x.gather(dim, index), index)]
    return tuple(found) if "dim" in given else found[0]


@_rule("scaled_dot_product_attention")
def _attention(rows: Selections, op: Any, given: Given) -> Any:
    keys, mask = given["key"].shape[-2], given["attn_mask"]
    if given["is_causal"] and (rows.involves(keys) or rows.involves(given["query"].shape[-2])):
        raise rows.refusal("calls a causal attention over rows whose number")
    if rows.involves(keys):
        real = (torch.arange(keys) < rows.real(keys).clamp(min=1)).unsqueeze(0)
        hidden = False if mask is None or mask.dtype == torch.bool else -math.inf
        mask = real if mask is None else torch.where(real, mask, hidden)
    return op(**{**given, "attn_mask": mask})


@_rule("pad")
def _padded(rows: Selections, op: Any, given: Given) -> Any:
    x, widths = given["self"], given["pad"]
    dims = range(x.dim() - len(widths) // 2, x.dim())
    if rows.involves((x.shape[dims.start :], widths)):
        if given["mode"] != "constant" or rows.involves(widths[::2]) or min(widths[::2]) < 0:
            raise rows.refusal("pads on the left, or by a mode, rows whose number")
        x = filled(rows, x, given["value"] or 0, dims)
    return refilled(rows, op(**{**given, "self": x}))


@_rule("flip")
def _flipped(rows: Selections, op: Any, given: Given) -> Tensor:
    x = given["self"]
    for dim in sorted(dims_of(x, given)) if given["dims"] else ():
        last = rows.real(x.shape[dim]) - 1
        x = x.index_select(dim, (last - torch.arange(x.shape[dim])).clamp(min=0))
    return refilled(rows, x)


@_rule("cat")
def _joined(rows: Selections, op: Any, given: Given) -> Tensor:
    parts, dim = given["tensors"], given["dim"]
    is_copy = torch.cat([torch.arange(x.shape[dim]) >= rows.real(x.shape[dim]) for x in parts])
    order = is_copy.to(torch.uint8).argsort(stable=True)
    return torch.cat(parts, dim).index_select(dim, refilled(rows, order))


def position(rows: Selections, index: Any, size: Any) -> Tensor:
    """Counted from the start."""
    if not isinstance(index, Tensor):
        index = rows.real(index) + torch.zeros((), dtype=torch.int64)
    return torch.where(index < 0, index + rows.real(size), index)


@_rule("select", "slice")
def _part(rows: Selections, op: Any, given: Given) -> Tensor:
    return (row if "index" in given else sliced)(rows, *given.values())


def checked_position(rows: Selections, index: Any, size: Any) -> Tensor:
    at = position(rows, index, size)
    exists = (at >= 0) & (at < rows.real(size))
    rows.require(exists, "the index is out of range")
    return at * exists


def row(rows: Selections, x: Tensor, dim: int, index: Any) -> Tensor:
    at = checked_position(rows, index, x.shape[dim])
    return rows.as_view_of(x, x.index_select(dim, at.reshape(1)).select(dim, 0))


def slice_mask(rows: Selections, size: Any, start: Any, end: Any, step: int) -> Tensor:
    at = torch.arange(size)
    start = position(rows, 0 if start is None else start, size).clamp(min=0)
    mask = (at >= start) & ((at - start) % step == 0)
    return mask if end is None else mask & (at < position(rows, end, size))


def sliced(rows: Selections, x: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    mask = slice_mask(rows, x.shape[dim], start, end, step)
    return rows.as_view_of(x, x.index_select(dim, rows.indices(mask)[0]))


def unique(rows: Selections, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values, each element's place among them, and their counts."""
    flat = x.flatten()
    order, at = _order(rows, flat, 0), torch.arange(flat.shape[0])
    values = flat[order]
    is_new = (values != values[(at - 1).clamp(min=0)]) | (at == 0)
    groups, (firsts,) = is_new.cumsum(0) - 1, rows.indices(is_new)
    counts = bincount(rows, groups, None, flat.shape[0])[groups[firsts]]
    return values[firsts], refilled(rows, groups[order.argsort()]).view(x.shape), counts


def bincount(rows: Selections, x: Tensor, weights: Tensor | None, bins: Any) -> Tensor:
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    weights = filled(rows, weights, 0)
    return weights.new_zeros(bins).index_add(0, x.long().clamp(0, bins - 1), weights)
