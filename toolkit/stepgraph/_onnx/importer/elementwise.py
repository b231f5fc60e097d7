"""Rules for arithmetic, logic, activations, casts and random draws."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from stepgraph._ir.types import at_least_fp32
from stepgraph._onnx.types import torch_dtype

from .table import RULES, Rule, rule
from .values import Builder, Value, literal

aten = torch.ops.aten

# These mean the same in both worlds.
_NAMESAKES = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor HardSwish IsNaN Log Log1p
    Mish Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
_SAME = {
    **{name: getattr(aten, name.lower()).default for name in _NAMESAKES.split()},
    "And": aten.logical_and.default, "Or": aten.logical_or.default,
    "Xor": aten.logical_xor.default, "Not": aten.logical_not.default,
    "BitwiseAnd": aten.bitwise_and.Tensor, "BitwiseOr": aten.bitwise_or.Tensor,
    "BitwiseXor": aten.bitwise_xor.Tensor, "BitwiseNot": aten.bitwise_not.default,
    "Equal": aten.eq.Tensor, "Less": aten.lt.Tensor, "LessOrEqual": aten.le.Tensor,
    "Greater": aten.gt.Tensor, "GreaterOrEqual": aten.ge.Tensor, "Where": aten.where.self,
    "Det": aten.linalg_det.default,
}  # fmt: skip


def _calling(op: Any) -> Rule:
    return lambda g, *inputs: g(op, *inputs)


def _joining(join: Any) -> Rule:
    return lambda g, *inputs: functools.reduce(join, inputs)


RULES.update({name: _calling(op) for name, op in _SAME.items()})
RULES.update(
    Add=_joining(operator.add),
    Sum=_joining(operator.add),
    Mul=_joining(operator.mul),
    Max=_joining(lambda a, b: a.g(aten.maximum.default, a, b)),
    Min=_joining(lambda a, b: a.g(aten.minimum.default, a, b)),
    Mean=lambda g, *inputs: functools.reduce(operator.add, inputs) / len(inputs),
    Identity=lambda g, x: x,
    Erf=lambda g, x: g(aten.erf.default, x).to(x.dtype),
    Cast=lambda g, x, *, to: x.to(torch_dtype(to)),
    CastLike=lambda g, x, like: x.to(like.dtype),
    Elu=lambda g, x, *, alpha: g(aten.elu.default, x, alpha),
    Selu=lambda g, x, *, alpha, gamma: g(aten.elu.default, x, alpha, gamma),
    Celu=lambda g, x, *, alpha: g(aten.celu.default, x, alpha),
    LeakyRelu=lambda g, x, *, alpha: g(aten.leaky_relu.default, x, alpha),
    HardSigmoid=lambda g, x, *, alpha, beta: g(aten.clamp.default, x * alpha + beta, 0, 1),
    ThresholdedRelu=lambda g, x, *, alpha: g(
        aten.where.ScalarOther, g(aten.gt.Scalar, x, alpha), x, 0
    ),
    Softsign=lambda g, x: x / (g(aten.abs.default, x) + 1),
    # torch's default turns linear at 20, which shows in float64.
    Softplus=lambda g, x: g(aten.softplus.default, x, 1, 40),
    # torch's prelu lines the slope up with axis 1; ONNX broadcasts it from the right.
    PRelu=lambda g, x, slope: g(aten.where.self, g(aten.gt.Scalar, x, 0), x, x * slope),
)


@rule("Gelu")
def gelu(g: Builder, x: Value, *, approximate: str) -> Value:
    """On the CPU, torch's exact form has too few digits in the left tail for ONNX's tests."""
    if approximate != "none" or x.dtype != torch.float32:
        return g(aten.gelu.default, x, approximate=approximate)
    return x * 0.5 * g(aten.erfc.default, x * -math.sqrt(0.5))


@rule("Div")
def divide(g: Builder, a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        return a / b
    return g(aten.div.Tensor_mode, a, b, rounding_mode="trunc")


@rule("Mod")
def modulo(g: Builder, a: Value, b: Value, *, fmod: int) -> Value:
    return g(aten.fmod.Tensor if fmod else aten.remainder.Tensor, a, b)


@rule("Pow")
def power(g: Builder, base: Value, exponent: Value) -> Value:
    """The result has the base's dtype, whatever the exponent's."""
    if base.dtype.is_floating_point and literal(exponent) is not exponent:
        return g(aten.pow.Tensor_Scalar, base, literal(exponent))
    dtype = base.dtype
    if exponent.dtype != dtype:
        whole = not (dtype.is_floating_point or exponent.dtype.is_floating_point)
        dtype = torch.int64 if whole else torch.float64
    return g(aten.pow.Tensor_Tensor, base.to(dtype), exponent.to(dtype)).to(base.dtype)


@rule("Clip")
def clip(
    g: Builder, x: Value, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    if g.opset < 11:  # the defaults are the limits of fp32
        wide = x.to(at_least_fp32(x.dtype))
        return g(aten.clamp.default, wide, min, max).to(x.dtype)
    if low is None and high is None:
        return x
    if x.known is None and not any(isinstance(literal(bound), Value) for bound in (low, high)):
        return g(aten.clamp.default, x, literal(low), literal(high))
    x = x if low is None else g(aten.maximum.default, x, low)
    return x if high is None else g(aten.minimum.default, x, high)


@rule("IsInf")
def is_infinite(g: Builder, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    if detect_negative and detect_positive:
        return g(aten.isinf.default, x)
    if detect_negative or detect_positive:
        return g(aten.eq.Scalar, x, math.inf if detect_positive else -math.inf)
    return g.full(x.shape, False, torch.bool)


@rule("Dropout")
def dropout(
    g: Builder,
    x: Value,
    rate: Any = None,
    training: Any = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Value]:
    """`seed` is ignored, here and below: a program's draws follow torch.manual_seed."""
    ratio = ratio if rate is None or training is None or not training.number() else rate.number()
    if training is not None and training.number() and ratio:
        return g(aten.native_dropout.default, x, ratio, True)
    return [x, g.full(x.shape, 1, torch.bool if g.opset >= 10 else x.dtype)]


@rule("RandomUniform", "RandomUniformLike")
def uniform(
    g: Builder, like: Any = None, *, low: float, high: float, seed: float = 0, **given: Any
) -> Value:
    return _drawn(g, aten.rand.default, like, **given) * (high - low) + low


@rule("RandomNormal", "RandomNormalLike")
def normal(
    g: Builder, like: Any = None, *, mean: float, scale: float, seed: float = 0, **given: Any
) -> Value:
    return _drawn(g, aten.randn.default, like, **given) * scale + mean


@rule("Bernoulli")
def bernoulli(g: Builder, p: Value, *, dtype: int = 0, seed: float = 0) -> Value:
    ones = g(aten.lt.Tensor, g(aten.rand.default, list(p.shape), dtype=at_least_fp32(p.dtype)), p)
    return ones.to(torch_dtype(dtype) if dtype else p.dtype)


def _drawn(g: Builder, op: Any, like: Any, shape: Sequence[int] = (), dtype: int = 0) -> Value:
    size = list(like.shape if like else shape)
    return g(op, size, dtype=torch_dtype(dtype) if dtype else like.dtype)


@rule("QuantizeLinear")
def quantize(g: Builder, x: Value, scale: Value, zero: Any = None, *, axis: int = 1) -> Value:
    dtype = zero.dtype if zero else torch.uint8
    steps = g(aten.round.default, x.to(scale.dtype) / _per_axis(scale, x, axis)).to(torch.float32)
    steps = steps + _per_axis(zero, x, axis).to(torch.float32) if zero else steps
    return g(aten.clamp.default, steps, torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@rule("DequantizeLinear")
def dequantize(g: Builder, x: Value, scale: Value, zero: Any = None, *, axis: int = 1) -> Value:
    steps = x.to(torch.int32) - _per_axis(zero, x, axis).to(torch.int32) if zero else x
    return (steps.to(torch.float32) * _per_axis(scale, x, axis).to(torch.float32)).to(scale.dtype)


def _per_axis(factor: Value, x: Value, axis: int) -> Value:
    return factor.reshape() if factor.shape in ((), (1,)) else factor.along(x.axis(axis), x.rank)
