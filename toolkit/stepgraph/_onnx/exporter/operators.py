"""ATen ops that make, move and reduce tensors, as ONNX operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from stepgraph._ir.sizes import Dim, Size
from stepgraph._ir.types import TensorType, at_least_fp32

from .graph import Graph, Term
from .pointwise import RULES, Rule, computable, rule

_END = 2**63 - 1


def element_count(sizes: Sequence[Dim]) -> Dim:
    if all(isinstance(size, int) for size in sizes):
        return math.prod(sizes)  # type: ignore[arg-type]
    return Size("*".join(f"({size})" for size in sizes))


def expanded(g: Graph, x: Term, shape: Sequence[Dim]) -> Term:
    return g("Expand", x, list(shape)) if shape else x


def nan_flags(g: Graph, x: Term) -> Term:
    """1 for each NaN. ONNX leaves open what maxima and saturating gates make of NaN."""
    return g("IsNaN", x).to(torch.float32)


def nan_where(g: Graph, counts: Term, x: Term) -> Term:
    return g("Where", g("Greater", counts, 0), math.nan, x)


def filled(position: int | None = None, fill: float = 0) -> Rule:
    def run(g: Graph, out: TensorType, *args: Any) -> Term:
        value = fill if position is None else args[position]
        return expanded(g, g.term(value, out.dtype).to(out.dtype), out.shape)

    return run


for _form in ("{}", "{}_like", "new_{}"):
    RULES.update({_form.format(name): filled() for name in ("empty", "zeros")})
    RULES.update({_form.format("ones"): filled(fill=1), _form.format("full"): filled(-1)})
RULES.update(
    dict.fromkeys(("empty_strided", "new_empty_strided", "empty_permuted", "zero"), filled())
)
RULES.update(dict.fromkeys(("scalar_tensor", "fill"), filled(-1)))


@rule("rand", "rand_like", "uniform")
def uniform(g: Graph, out: TensorType, like: Any, low: float = 0, high: float = 1) -> Term:
    drawn = g.draw("Uniform", out.shape)
    return drawn if (low, high) == (0, 1) else drawn * float(high - low) + float(low)


@rule("randn", "randn_like")
def normal(g: Graph, out: TensorType, like: Any) -> Term:
    return g.draw("Normal", out.shape)


@rule("bernoulli")
def bernoulli(g: Graph, out: TensorType, x: Term, p: Any = None) -> Term:
    chance = g.term(x if p is None else p, torch.float32).to(torch.float32)
    return g("Less", uniform(g, out, x), chance)


@rule("arange")
def arange(g: Graph, out: TensorType, *bounds: Any) -> Term:
    """Counted in integers: Range would add up rounding errors, and might count otherwise."""
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = [g.term(n, torch.int64) for n in (0, out.shape[0], 1)]
    steps = g("Range", *whole).to(torch.float64 if out.dtype.is_floating_point else torch.int64)
    return steps if (start, step) == (0, 1) else steps * step + start


RULES["iota"] = lambda g, out, count, *, start, step, **_: arange(g, out, start, None, step)


@rule("alias", "clone", "contiguous", "convert_element_type", "detach", "_to_copy", "view_of")
@rule("lift_fresh", "lift_fresh_copy")
def same(g: Graph, out: TensorType, x: Term, *how: Any) -> Term:
    return x


@rule("view", "reshape", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
@rule("split_dim", "collapse_view", "collapse")
def reshape(g: Graph, out: TensorType, x: Term, *how: Any) -> Term:
    if x.shape == out.shape:
        return x
    if 0 in out.shape:  # otherwise a zero would copy the input's size
        return g("Reshape", x, list(out.shape), allowzero=1)
    dynamic = [size for size in out.shape if isinstance(size, Size)]
    if len(dynamic) == 1:
        return g("Reshape", x, [-1 if isinstance(size, Size) else size for size in out.shape])
    return g("Reshape", x, list(out.shape), allowzero=int(bool(dynamic)))


@rule("expand")
def expand(g: Graph, out: TensorType, x: Term, *how: Any, **_: Any) -> Term:
    return x if x.shape == out.shape else expanded(g, x, out.shape)


@rule("broadcast_in_dim")
def broadcast_in_dim(g: Graph, out: TensorType, x: Term, shape: Any, kept: Sequence[int]) -> Term:
    added = [axis for axis in range(len(shape)) if axis not in kept]
    return expanded(g, g("Unsqueeze", x, added) if added else x, out.shape)


@rule("permute", "transpose.default")
def permute(g: Graph, out: Any, x: Term, order: Sequence[int]) -> Term:
    order = [axis % x.rank for axis in order]
    return x if order == sorted(order) else g("Transpose", x, perm=order)


@rule("t", "transpose.int")
def transpose(g: Graph, out: Any, x: Term, a: int = 0, b: int = -1) -> Term:
    order = list(range(x.rank))
    if order:
        order[a], order[b] = order[b], order[a]
    return permute(g, out, x, order)


@rule("slice")
def slice_out(
    g: Graph, out: TensorType, x: Term, axis: int, start: Any, stop: Any, step: Any
) -> Term:
    if not start and stop in (None, _END) and step == 1:
        return x
    return g("Slice", x, [start or 0], [_END if stop is None else stop], [axis], [step])


@rule("flip", "rev")
def flip(g: Graph, out: TensorType, x: Term, axes: Sequence[int]) -> Term:
    count = len(axes) if x.rank else 0
    return g("Slice", x, [-1] * count, [-_END] * count, list(axes), [-1] * count) if count else x


@rule("cat")
def concat(g: Graph, out: TensorType, parts: Sequence[Term], axis: int) -> Term:
    kept = [part.to(out.dtype) for part in parts if part.rank == len(out.shape)]
    return g("Concat", *kept, axis=axis)


@rule("constant_pad_nd")
def pad(g: Graph, out: TensorType, x: Term, amounts: Sequence[Dim], fill: Any) -> Term:
    """Pads first and cuts afterwards, since runtimes disagree about negative padding."""
    axes, sides = [-1 - i for i in range(len(amounts) // 2)], [*amounts[::2], *amounts[1::2]]
    added = [max(n, 0) if isinstance(n, int) else Size(f"max({n}, 0)") for n in sides]
    dtype = computable(x.dtype)
    result = (
        g("Pad", x.to(dtype), added, g.term(fill, x.dtype).to(dtype), axes) if any(added) else x
    )
    if added == sides:
        return result
    starts = [max(-n, 0) if isinstance(n, int) else Size(f"max(-({n}), 0)") for n in amounts[::2]]
    stops = [Size(f"{start} + {out.shape[axis]}") for start, axis in zip(starts, axes, strict=True)]
    return g("Slice", result, starts, stops, axes)


def _triangle(upper: int) -> Rule:
    def run(g: Graph, out: TensorType, x: Term, diagonal: Dim) -> Term:
        dtype = x.dtype if x.dtype.is_floating_point else torch.int64
        return g("Trilu", x.to(dtype), g.term(diagonal, torch.int64), upper=upper)

    return run


RULES.update(
    copy=lambda g, out, x, source, *_: expand(g, out, source),
    select=lambda g, out, x, axis, index: g("Gather", x, g.term(index, torch.int64), axis=axis),
    embedding=lambda g, out, table, index, *_: g("Gather", table, g.within(index, table.shape[0])),
    index_select=lambda g, out, x, axis, index: g(
        "Gather", x, g("Reshape", g.within(index, x.shape[axis]), [-1]), axis=axis
    ),
    gather=lambda g, out, x, axis, index, **_: g(
        "GatherElements", x, g.within(index, x.shape[axis]), axis=axis
    ),
    repeat=lambda g, out, x, counts: g("Tile", g("Expand", x, [1] * len(counts)), list(counts)),
    tril=_triangle(0),
    triu=_triangle(1),
)


@rule("scatter", "scatter_add", "scatter_reduce")
def scatter(
    g: Graph,
    out: TensorType,
    x: Term,
    axis: int,
    index: Term,
    source: Any,
    reduce: str = "",
    **how: Any,
) -> Any:
    """ScatterND is avoided throughout: ONNX Runtime adds duplicates there from racing threads."""
    reduction = {"": "none", "sum": "add", "add": "add", "prod": "mul", "multiply": "mul"}
    reduction |= {"amax": "max", "amin": "min"}
    if reduce not in reduction or not how.get("include_self", True):
        return NotImplemented
    dtype = at_least_fp32(x.dtype) if reduce and x.dtype.is_floating_point else computable(x.dtype)
    if not isinstance(source, Term):
        source = expanded(g, g.term(source, x.dtype), index.shape)
    elif source.shape != index.shape:  # torch lets it be larger
        source = g("Slice", source, [0] * index.rank, list(index.shape))
    operands = (x.to(dtype), g.within(index, x.shape[axis]), source.to(dtype))
    found = g("ScatterElements", *operands, axis=axis, reduction=reduction[reduce])
    if reduce not in ("amax", "amin") or not dtype.is_floating_point:
        return found
    before, given = (nan_flags(g, operand) for operand in operands[::2])
    counts = g("ScatterElements", before, operands[1], given, axis=axis, reduction="add")
    return nan_where(g, counts, found)


RULES["scatter_add"] = lambda *args: scatter(*args, "add")


def _reduced(g: Graph, operator: str, x: Term, axes: Any, keep: bool) -> Term:
    chosen = [axes] if isinstance(axes, int) else list(axes or range(x.rank))
    return g(operator, x, chosen, keepdims=int(keep)) if x.rank else x


def _halves(x: Term) -> list[Term]:
    """The upper and lower 32 bits as doubles, since ONNX Runtime reduces integers as floats."""
    high = x / 2**32
    parts = (part.to(torch.float64) for part in (high, x - high * 2**32))
    return [Term(x.g, part.name, part.dtype, x.shape) for part in parts]


def _accumulating(operator: str, of_nothing: float) -> Rule:
    def run(
        g: Graph, out: TensorType, x: Term, axes: Any = None, keep: bool = False, **_: Any
    ) -> Term:
        if 0 in x.shape:  # the CUDA provider refuses to reduce an empty axis
            return filled(fill=of_nothing)(g, out)
        dtype = at_least_fp32(out.dtype) if out.dtype.is_floating_point else torch.int64
        if operator == "ReduceSum" and x.dtype == dtype == torch.int64:
            high, low = (_reduced(g, operator, half, axes, keep).to(dtype) for half in _halves(x))
            return high * 2**32 + low
        return _reduced(g, operator, x.to(out.dtype).to(dtype), axes, keep)

    return run


def _any(g: Graph, out: Any, x: Term, axes: Any = None, keep: bool = False) -> Term:
    if axes == []:  # unlike the other reductions, any and all take this for none
        return x.to(torch.bool)
    return _reduced(g, "ReduceSum", x.to(torch.bool).to(torch.float32), axes, keep).to(torch.bool)


def _all(g: Graph, out: Any, x: Term, *how: Any) -> Term:
    return g(
        "Not", _any(g, out, Term(g, g("Not", x.to(torch.bool)).name, torch.bool, x.shape), *how)
    )


def _nans(g: Graph, x: Term) -> Term:
    return Term(g, g("IsNaN", x).name, torch.bool, x.shape)


def _extreme(operator: str) -> Rule:
    """NaN wins in torch; ONNX leaves that open, and ONNX Runtime overlooks it."""

    def run(g: Graph, out: Any, x: Term, axes: Any = None, keep: bool = False, **_: Any) -> Term:
        if x.dtype == torch.int64:
            high, low = _halves(x)
            leads = g("Equal", high, _reduced(g, operator, high, axes, True))
            rest = g("Where", leads, low, 2**32 if operator == "ReduceMin" else -(2**32))
            parts = (high, Term(g, rest.name, rest.dtype, x.shape))
            high, low = (_reduced(g, operator, part, axes, keep).to(x.dtype) for part in parts)
            return high * 2**32 + low
        if not x.dtype.is_floating_point:
            return _reduced(g, operator, x.to(torch.float64), axes, keep)
        # The CUDA provider gives a finite number where all the elements are this infinity.
        start = math.inf if operator == "ReduceMin" else -math.inf
        alike = Term(g, g("Equal", x, start).name, torch.bool, x.shape)
        found = _reduced(g, operator, x, axes, keep)
        found = g("Where", _all(g, out, alike, axes or None, keep), start, found)
        return g("Where", _any(g, out, _nans(g, x), axes or None, keep), math.nan, found)

    return run


def _position(operator: str) -> Rule:
    def run(g: Graph, out: Any, x: Term, axis: int | None, keep: bool) -> Term:
        if axis is None or not x.rank:
            flat = Term(g, g("Reshape", x, [-1]).name, x.dtype, (element_count(x.shape),))
            return g("Reshape", run(g, out, flat, 0, True), [1] * x.rank if keep else [])
        found = g(operator, x.to(computable(x.dtype)), axis=axis, keepdims=int(keep))
        if not x.dtype.is_floating_point:
            return found
        first_nan = g("ArgMax", _nans(g, x).to(torch.float32), axis=axis, keepdims=int(keep))
        return g("Where", _any(g, out, _nans(g, x), axis, keep), first_nan, found)

    return run


RULES.update(
    sum=_accumulating("ReduceSum", 0),
    mean=_accumulating("ReduceMean", math.nan),
    prod=_accumulating("ReduceProd", 1),
    any=_any,
    all=_all,
    amax=_extreme("ReduceMax"),
    amin=_extreme("ReduceMin"),
    argmax=_position("ArgMax"),
    argmin=_position("ArgMin"),
)
for _name in ("max", "min"):
    RULES[f"{_name}.default"] = RULES[f"a{_name}"]
    RULES[f"{_name}.dim"] = lambda *args, n=_name: (RULES[f"a{n}"](*args), RULES[f"arg{n}"](*args))


@rule("cumsum")
def cumsum(g: Graph, out: TensorType, x: Term, axis: int) -> Term:
    dtype = at_least_fp32(out.dtype) if out.dtype.is_floating_point else torch.int64
    return g("CumSum", x.to(out.dtype).to(dtype), g.term(axis, torch.int64)) if x.rank else x


@rule("topk")
def top_k(g: Graph, out: Any, x: Term, k: Dim, axis: int, largest: bool, *_: Any) -> list[Term]:
    """TopK keeps equal elements in order. It has no place for NaN, which torch puts above inf."""
    keys = x.to(computable(x.dtype))
    if x.dtype.is_floating_point:
        finite = g("Min", x.to(torch.float64), torch.finfo(torch.float64).max)
        keys = g("Where", g("IsNaN", x), math.inf, finite)
    index = g.several("TopK", [None, torch.int64], keys, [k], axis=axis, largest=int(largest))[1]
    return [g("GatherElements", x, index, axis=axis), index]


@rule("sort")
def sort(g: Graph, out: Any, x: Term, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return top_k(g, out, x, x.shape[dim], dim, descending)


def _softmax(operator: str) -> Rule:
    return lambda g, out, x, axis, _: (
        g(operator, x.to(out.dtype), axis=axis) if x.rank else NotImplemented
    )


RULES.update(_softmax=_softmax("Softmax"), _log_softmax=_softmax("LogSoftmax"))
