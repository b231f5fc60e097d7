"""Elementwise ATen ops as ONNX operators.

A rule takes the graph, the type of the op's result, and the op's arguments, with Terms for tensors.
Its result is cast to that type. It returns NotImplemented to have the op decomposed instead.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any

import torch

from stepgraph._ir.sizes import Size
from stepgraph._ir.types import HALF_DTYPES, TensorType, at_least_fp32

from .graph import Graph, Term

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}  # by op name, as in "add", or by overload, as in "max.dim"


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def computable(dtype: torch.dtype) -> torch.dtype:
    """ONNX has no arithmetic on booleans, and runtimes little on narrow integers."""
    return dtype if dtype.is_floating_point or dtype.itemsize >= 4 else torch.int32


def as_terms(g: Graph, dtype: torch.dtype, *operands: Any) -> list[Term]:
    """ONNX promotes nothing. Like torch, keep a number in fp32 if half precision would round it."""
    numbers = [x for x in operands if not isinstance(x, Term)]
    if dtype in HALF_DTYPES and not all(map(_survives_half, numbers)):
        operands = tuple(x.to(dtype) if isinstance(x, Term) else x for x in operands)
        dtype = torch.float32
    return [g.term(x, dtype).to(dtype) for x in operands]


def _survives_half(number: Any) -> bool:
    if isinstance(number, Size):
        return False
    if not number or not math.isfinite(number):
        return True
    return 2**-14 <= abs(number) <= 2**15 and struct.pack("<f", number)[:2] == b"\0\0"


def _arithmetic(how: str | Rule) -> Rule:
    def run(g: Graph, out: TensorType, *operands: Any) -> Term:
        terms = as_terms(g, computable(out.dtype), *operands)
        return g(how, *terms) if isinstance(how, str) else how(g, *terms)

    return run


def _in_fp32(how: Rule) -> Rule:
    """A formula of several steps, which must not round to half precision between them."""
    return lambda g, out, *xs: how(g, *as_terms(g, at_least_fp32(out.dtype), *xs))


def _common_dtype(*operands: Any) -> torch.dtype:
    """torch's promotion: a scalar counts only if it is of a higher kind than the tensors."""

    def strength(x: Any) -> tuple[int, int]:
        if isinstance(x, Term):
            return 2 if x.dtype.is_floating_point else x.dtype != torch.bool, 2 if x.rank else 1
        return 2 if isinstance(x, float) else not isinstance(x, bool), 0

    top = max(map(strength, operands))
    a, *rest = [x for x in operands if strength(x) == top]
    if not isinstance(a, Term):
        return torch.float32 if isinstance(a, float) else torch.int64
    return torch.promote_types(a.dtype, rest[0].dtype) if rest else a.dtype


def _comparison(operator: str) -> Rule:
    def run(g: Graph, out: TensorType, a: Any, b: Any) -> Term:
        kinds = (0.0 if isinstance(x, Size) and g.is_real(x) else x for x in (a, b))
        dtype = computable(_common_dtype(*kinds))
        return g(operator, *(g.term(x, dtype).to(dtype) for x in (a, b)))

    return run


def _logic(logical: str, bitwise: str = "") -> Rule:
    def run(g: Graph, out: TensorType, *operands: Any) -> Term:
        if bitwise and out.dtype != torch.bool:
            return g(bitwise, *as_terms(g, out.dtype, *operands))
        return g(logical, *as_terms(g, torch.bool, *operands))

    return run


def _remainder(g: Graph, a: Term, b: Term) -> Term:
    """With the divisor's sign. ONNX has that for integers only."""
    if not a.dtype.is_floating_point:
        return g("Mod", a, b)
    rest = g("Mod", a, b, fmod=1)
    return g("Where", g("Less", rest * g("Sign", b), 0), rest + b, rest)


def _fmod(g: Graph, a: Term, b: Term) -> Term:
    return g("Mod", a, b, fmod=1) if a.dtype.is_floating_point else a - a / b * b


def _floor_divide(g: Graph, a: Term, b: Term) -> Term:
    """Not floor(a / b), which rounds up first for 1 // 0.1; and ONNX truncates integers."""
    exact = (a - _remainder(g, a, b)) / b
    if not a.dtype.is_floating_point:
        return exact
    by_infinity = a - a - g("Less", a * b, 0).to(a.dtype)  # 0, -1 or NaN
    usual = g("Where", g("Equal", g("Abs", b), math.inf), by_infinity, g("Round", exact))
    return g("Where", g("Equal", b, 0), a / b, usual)


def _trunc(g: Graph, x: Term) -> Term:
    return (
        g("Where", g("Less", x, 0), g("Ceil", x), g("Floor", x)) if x.dtype.is_floating_point else x
    )


def _log1p(g: Graph, x: Term) -> Term:
    """Kahan's correction undoes the rounding of 1 + x."""
    u = x + 1
    return g(
        "Where", g("Or", g("Equal", u, 1), g("Equal", u, math.inf)), x, g("Log", u) * (x / (u - 1))
    )


def _atan2(g: Graph, y: Term, x: Term) -> Term:
    def negative(z: Term) -> Term:  # true of -0.0 too
        return g("Or", g("Less", z, 0), g("Less", g("Reciprocal", z), 0))

    ratio = g("Abs", y / x)
    undefined = g("And", g("Equal", g("Abs", x), g("Abs", y)), g("IsNaN", ratio))
    angle = g("Atan", g("Where", undefined, g("IsInf", x).to(x.dtype), ratio))
    angle = g("Where", negative(x), g("Sub", math.pi, angle), angle)
    return g("Where", negative(y), g("Neg", angle), angle)


def _rounding(operator: str) -> Rule:
    return lambda g, out, x: g(operator, x) if x.dtype.is_floating_point else x


_SAME = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mul Neg Reciprocal Sigmoid"
_SAME += " Sin Sinh Sqrt Tan Tanh"
RULES.update({name.lower(): _arithmetic(name) for name in _SAME.split()})
RULES.update(
    maximum=_arithmetic("Max"),
    minimum=_arithmetic("Min"),
    clamp_min=_arithmetic("Max"),
    clamp_max=_arithmetic("Min"),
    relu=_arithmetic(lambda g, x: g("Relu", x) if x.dtype.is_floating_point else g("Max", x, 0)),
    sign=_arithmetic(lambda g, x: g("Greater", x, 0).to(x.dtype) - g("Less", x, 0).to(x.dtype)),
    remainder=_arithmetic(_remainder),
    fmod=_arithmetic(_fmod),
    floor_divide=_arithmetic(_floor_divide),
    trunc=_arithmetic(_trunc),
    floor=_rounding("Floor"),
    ceil=_rounding("Ceil"),
    rsqrt=_in_fp32(lambda g, x: g("Reciprocal", g("Sqrt", x))),
    log1p=_in_fp32(_log1p),
    expm1=_in_fp32(lambda g, x: g("Tanh", x * 0.5) * (g("Exp", x) + 1)),
    log2=_in_fp32(lambda g, x: g("Log", x) / math.log(2)),
    log10=_in_fp32(lambda g, x: g("Log", x) / math.log(10)),
    exp2=_in_fp32(lambda g, x: g("Pow", 2, x)),
    erfc=_in_fp32(lambda g, x: g("Sub", 1, g("Erf", x))),
    atan2=_in_fp32(_atan2),
    eq=_comparison("Equal"),
    ne=lambda g, out, a, b: g("Not", RULES["eq"](g, out, a, b)),
    lt=_comparison("Less"),
    le=_comparison("LessOrEqual"),
    gt=_comparison("Greater"),
    ge=_comparison("GreaterOrEqual"),
    isnan=lambda g, out, x: g("IsNaN", x.to(at_least_fp32(x.dtype))),
    isinf=lambda g, out, x: g("IsInf", x.to(at_least_fp32(x.dtype))),
    gelu=lambda g, out, x, approximate="none": g("Gelu", x, approximate=approximate),
)
RULES["round.default"] = _rounding("Round")
for _name in ("And", "Or", "Xor", "Not"):
    RULES[f"logical_{_name.lower()}"] = _logic(_name)
    RULES[f"bitwise_{_name.lower()}"] = _logic(_name, f"Bitwise{_name}")


def _summing(operator: str, swap: bool = False) -> Rule:
    def run(g: Graph, out: TensorType, a: Any, b: Any, alpha: Any = 1) -> Term:
        a, b, factor = as_terms(g, computable(out.dtype), *((b, a) if swap else (a, b)), alpha)
        return g(operator, a, b if alpha == 1 else b * factor)

    return run


RULES.update(add=_summing("Add"), sub=_summing("Sub"), rsub=_summing("Sub", swap=True))


@rule("div")
def divide(g: Graph, out: TensorType, a: Any, b: Any, rounding_mode: str | None = None) -> Term:
    a, b = as_terms(g, computable(out.dtype), a, b)
    if rounding_mode == "floor":
        return _floor_divide(g, a, b)
    return _trunc(g, a / b) if rounding_mode else a / b


@rule("pow")
def power(g: Graph, out: TensorType, base: Any, exponent: Any) -> Term:
    x, y = as_terms(g, computable(out.dtype), base, exponent)
    if exponent in (0.5, -0.5):  # torch takes the root, which differs from pow at -inf
        return g("Sqrt", x) if exponent > 0 else g("Reciprocal", g("Sqrt", x))
    return x * x if exponent == 2 else g("Pow", x, y)


@rule("where")
def where(g: Graph, out: TensorType, condition: Term, a: Any, b: Any) -> Term:
    return g("Where", condition.to(torch.bool), *as_terms(g, computable(out.dtype), a, b))


@rule("masked_fill")
def masked_fill(g: Graph, out: TensorType, x: Term, mask: Term, fill: Any) -> Term:
    dtype = computable(out.dtype)
    return g("Where", mask.to(torch.bool), g.term(fill, out.dtype).to(dtype), x.to(dtype))


@rule("clamp")
def clamp(g: Graph, out: TensorType, x: Term, low: Any, high: Any) -> Term:
    """Not Clip, which takes a bound that is left out for the largest finite number."""
    for operator, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            x = g(operator, *as_terms(g, computable(out.dtype), x, bound))
    return x
