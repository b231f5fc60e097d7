"""Rules for reductions, scans, sorting and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from stepgraph._ir.op import op_name
from stepgraph._ir.types import at_least_fp32

from .table import RULES, Rule, rule, setting
from .values import Builder, Value

aten = torch.ops.aten
Reduce = Callable[[Builder, Value, list[int], bool], Value]


def _is_empty(x: Value, axes: list[int]) -> bool:
    return any(x.g.holds(x.shape[axis] == 0) for axis in axes)


def _sum(g: Builder, x: Value, axes: list[int], keep: bool) -> Value:
    """No axes means none here, whereas torch takes it for all. torch also widens integers."""
    return g(aten.sum.dim_IntList, x, axes, keep).to(x.dtype) if axes else x


def _mean(g: Builder, x: Value, axes: list[int], keep: bool) -> Value:
    wide = x if x.dtype.is_floating_point else x.to(torch.float64)
    return g(aten.mean.dim, wide, axes, keep).to(x.dtype) if axes else x


def _product(g: Builder, x: Value, axes: list[int], keep: bool) -> Value:
    for axis in reversed(axes):
        x = g(aten.prod.dim_int, x, axis, keep).to(x.dtype)
    return x


def _extreme(op: Any) -> Reduce:
    def reduce(g: Builder, x: Value, axes: list[int], keep: bool) -> Value:
        if _is_empty(x, axes):  # torch refuses; ONNX gives the identity of the reduction
            fill = lowest(x.dtype) if op is aten.amax.default else _highest(x.dtype)
            return g.full(_sum(g, x, axes, keep).shape, fill, x.dtype)
        return g(op, x, axes, keep) if axes else x

    return reduce


def lowest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return False if dtype == torch.bool else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return math.inf
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _l2(g: Builder, x: Value, axes: list[int], keep: bool) -> Value:
    if axes and x.dtype.is_floating_point:  # its gradient at zero is finite, unlike sqrt's
        return g(aten.linalg_vector_norm.default, x, 2, axes, keep)
    wide = x.to(torch.float64)
    return g(aten.sqrt.default, _sum(g, wide * wide, axes, keep)).to(x.dtype)


def _log_sum_exp(g: Builder, x: Value, axes: list[int], keep: bool) -> Value:
    return (
        g(aten.logsumexp.default, x.to(at_least_fp32(x.dtype)), axes, keep).to(x.dtype)
        if axes
        else x
    )


def _reduction(reduce: Reduce) -> Rule:
    def run(
        g: Builder,
        x: Value,
        given: Value | None = None,
        *,
        keepdims: int,
        axes: Sequence[int] = (),
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = setting(given, axes) or (() if noop_with_empty_axes else range(x.rank))
        return reduce(g, x, sorted({x.axis(axis) for axis in chosen}), bool(keepdims))

    return run


_REDUCTIONS: dict[str, Reduce] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": _extreme(aten.amax.default),
    "Min": _extreme(aten.amin.default),
    "L1": lambda g, x, *how: _sum(g, g(aten.abs.default, x), *how),
    "L2": _l2,
    "SumSquare": lambda g, x, *how: _sum(g, x * x, *how),
    "LogSum": lambda g, x, *how: g(aten.log.default, _sum(g, x, *how)).to(x.dtype),
    "LogSumExp": _log_sum_exp,
}
RULES.update({f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()})


def _position(op: Any) -> Rule:
    def run(g: Builder, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        if not select_last_index:
            return g(op, x, axis, bool(keepdims))
        return -g(op, g(aten.flip.default, x, [axis]), axis, bool(keepdims)) + (x.shape[axis] - 1)

    return run


def _scan(op: Any, neutral: int) -> Rule:
    def run(g: Builder, x: Value, along: Value, *, exclusive: int, reverse: int) -> Value:
        axis = x.axis(along.number())
        x = g(aten.flip.default, x, [axis]) if reverse else x
        if exclusive:
            first = g.full([*x.shape[:axis], 1, *x.shape[axis + 1 :]], neutral, x.dtype)
            x = g(aten.cat.default, [first, x], axis).narrow(axis, 0, -1)
        x = g(op, x, axis).to(x.dtype)
        return g(aten.flip.default, x, [axis]) if reverse else x

    return run


def _normalizing(function: Callable[[Builder, Value, int], Value]) -> Rule:
    def run(g: Builder, x: Value, *, axis: int) -> Value:
        axis = x.axis(axis)
        if g.opset >= 13 or axis == x.rank - 1:
            return function(g, x, axis)
        # Before opset 13, these work on all the dimensions from the axis on, taken as one.
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return function(g, rows, axis).reshape(*x.shape)

    return run


def _log_softmax(g: Builder, x: Value, axis: int) -> Value:
    """ONNX wants a log probability such as -1e-9 kept, and torch's rounds it to zero."""
    if _is_empty(x, [axis]):
        return x
    wide, top = x.to(at_least_fp32(x.dtype)), g(aten.argmax.default, x, axis, True)
    shifted = wide - g(aten.gather.default, wide, axis, top)
    others = g(aten.scatter.value, g(aten.exp.default, shifted), axis, top, 0)
    return (shifted - g(aten.log1p.default, _sum(g, others, [axis], True))).to(x.dtype)


@rule("Sub")
def subtract(g: Builder, a: Value, b: Value) -> Value:
    """An inlined LogSoftmax is read as one, since its Log(ReduceSum(...)) would drop digits."""
    match _operands(b.node, "log"), _operands(a.node, "sub"):
        case [total], [x, top]:
            match _operands(total, "sum"):
                case [powers, [axis], True] if _operands(powers, "exp") == [a.node]:
                    if _operands(top, "amax") == [x, [axis], True]:
                        return _log_softmax(g, g.value_of(x), axis)
    return a - b


def _operands(node: Any, op: str) -> list[Any]:
    is_call = isinstance(node, Node) and node.op == "call_function"
    return list(node.args) if is_call and op_name(node.target) == op else []


def _hardmax(g: Builder, x: Value, axis: int) -> Value:
    positions = g.arange(x.shape[axis]).along(axis, x.rank)
    return g(aten.eq.Tensor, g(aten.argmax.default, x, axis, True), positions).to(x.dtype)


RULES.update(
    ArgMax=_position(aten.argmax.default),
    ArgMin=_position(aten.argmin.default),
    CumSum=_scan(aten.cumsum.default, 0),
    CumProd=_scan(aten.cumprod.default, 1),
    Softmax=_normalizing(lambda g, x, axis: g(aten.softmax.int, x, axis)),
    LogSoftmax=_normalizing(_log_softmax),
    Hardmax=_normalizing(_hardmax),
)


@rule("TopK")
def top_k(
    g: Builder,
    x: Value,
    count: Any = None,
    *,
    axis: int,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> list[Value]:
    """By a stable sort: among equal elements ONNX takes the first, and torch's topk takes any."""
    k = count.number() if count else k
    if not g.holds(k <= x.shape[axis]):
        raise ValueError(f"k is {k}, more than there are elements")
    ordered = g(aten.sort.stable, x, stable=True, dim=axis, descending=bool(largest))
    return [part.narrow(axis, 0, k) for part in ordered]


@rule("LpNormalization")
def lp_normalization(g: Builder, x: Value, *, axis: int, p: int) -> Value:
    norm = g(aten.linalg_vector_norm.default, x, p, [axis], True)
    return x / g(aten.masked_fill.Scalar, norm, g(aten.eq.Scalar, norm, 0), 1)
