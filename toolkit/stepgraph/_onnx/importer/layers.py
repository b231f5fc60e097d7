"""Rules for matrix products and norms."""

from __future__ import annotations

import math
from typing import Any

import torch

from stepgraph._ir.types import at_least_fp32
from stepgraph._onnx.types import torch_dtype

from .movement import padded
from .table import rule
from .values import Builder, Value

aten = torch.ops.aten


@rule("MatMul")
def matmul(g: Builder, a: Value, b: Value) -> Value:
    g.broadcast(a.shape[:-2], b.shape[:-2])
    return g(aten.matmul.default, a, b)


@rule("Gemm")
def gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Any = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    a = g(aten.transpose.int, a, -1, -2) if transA and a.rank > 1 else a
    c = c if beta else None
    if (
        transB
        and alpha == 1
        and (c is None or (beta == 1 and c.rank == 1 and c.shape == b.shape[:1]))
    ):
        return g(aten.linear.default, a, b, c)
    result = g(aten.matmul.default, a, b.permute(1, 0) if transB else b)
    result = result if alpha == 1 else result * alpha
    return (result + (c if beta == 1 else c * beta) if c else result).to(a.dtype)


@rule("Einsum")
def einsum(g: Builder, *operands: Value, equation: str) -> Value:
    return g(aten.einsum.default, equation.replace(" ", ""), list(operands)).to(operands[0].dtype)


@rule("Attention")
def attention(
    g: Builder,
    *inputs: Any,
    is_causal: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
) -> Any:
    """The forms that torch's fused attention has. Caches and the like follow ONNX's definition."""
    (q, k, v), mask = inputs[:3], (*inputs, None)[3]
    if any(inputs[4:]) or any(g.outputs[1:]) or v.dtype != q.dtype:
        return NotImplemented
    if mask and (is_causal or mask.rank < 2 or mask.dtype not in (torch.bool, q.dtype)):
        return NotImplemented
    if mask and not g.holds(mask.shape[-1] == k.shape[-2]):  # a short mask is padded
        return NotImplemented
    if q.rank == 3:
        counts = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (x.reshape(*x.shape[:2], n, -1).permute(0, 2, 1, 3) for x, n in counts)
    how = {"scale": scale, "enable_gqa": not g.same(q.shape[1], k.shape[1])}
    y = g(aten.scaled_dot_product_attention.default, q, k, v, mask, 0.0, bool(is_causal), **how)
    return y.permute(0, 2, 1, 3).reshape(y.shape[0], y.shape[2], -1) if inputs[0].rank == 3 else y


def _moments(g: Builder, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, with their axes kept."""
    mean = g(aten.mean.dim, x, axes, True)
    centered = x - mean
    return mean, g(aten.mean.dim, centered * centered, axes, True)


@rule("BatchNormalization")
def batch_norm(
    g: Builder, x: Value, *state: Value, epsilon: float, momentum: float, training_mode: int = 0
) -> list[Value]:
    wide = at_least_fp32(x.dtype) if any(s.dtype != x.dtype for s in state) else x.dtype
    scale, bias, mean, variance = (value.to(wide) for value in state)
    if not training_mode:
        if any(g.outputs[1:]):
            raise NotImplementedError("it trains in the manner of opsets before 14")
        op = aten._native_batch_norm_legit_no_training.default
        return g(op, x, scale, bias, mean, variance, 1 - momentum, epsilon)[:1]
    # Unlike torch's, the running variance is the biased one, and momentum weights the old value.
    new = _moments(g, x.to(wide), [0, *range(2, x.rank)])
    normal = (x.to(wide) - new[0]) * g(aten.rsqrt.default, new[1] + epsilon)
    running = (
        (old.to(wide) * momentum + now.reshape(-1) * (1 - momentum)).to(old.dtype)
        for old, now in zip(state[2:], new, strict=True)
    )
    return [(normal * scale.along(1, x.rank) + bias.along(1, x.rank)).to(x.dtype), *running]


@rule("LayerNormalization")
def layer_norm(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Any = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> list[Value]:
    shape = x.shape[x.axis(axis) :]
    if all(isinstance(n, int) for n in shape) and all(
        part is None or (part.rank == len(shape) and part.shape == shape) for part in (scale, bias)
    ):
        result = g(aten.layer_norm.default, x, list(shape), scale, bias, epsilon)
    else:  # ONNX lets the scale and the bias broadcast
        result = g(aten.layer_norm.default, x, list(shape), None, None, epsilon) * scale
        result = result + bias if bias else result
    if not any(g.outputs[1:]):
        return [result]
    mean, variance = _moments(g, x.to(torch_dtype(stash_type)), list(range(-len(shape), 0)))
    return [result, mean, g(aten.rsqrt.default, variance + epsilon)]


@rule("RMSNormalization")
def rms_norm(
    g: Builder, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int
) -> Value:
    shape = list(x.shape[x.axis(axis) :])
    if scale.dtype == x.dtype and list(scale.shape) == shape:
        return g(aten.rms_norm.default, x, shape, scale, epsilon)
    return g(aten.rms_norm.default, x, shape, None, epsilon).to(scale.dtype) * scale


@rule("InstanceNormalization")
def instance_norm(g: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return g(aten.group_norm.default, x, g.fixed(x.shape[1]), scale, bias, epsilon)


@rule("GroupNormalization")
def group_norm(
    g: Builder, x: Value, *affine: Value, num_groups: int, epsilon: float, stash_type: int = 1
) -> Value:
    if g.opset < 21:  # a scale and a bias for each group, not for each channel
        spread = [num_groups, x.shape[1] // num_groups]
        affine = tuple(g(aten.expand.default, a.along(0, 2), spread).reshape(-1) for a in affine)
    return g(aten.group_norm.default, x, num_groups, *affine, epsilon)


@rule("LRN")
def local_response_norm(
    g: Builder, x: Value, *, size: int, alpha: float, beta: float, bias: float
) -> Value:
    """An even window reaches further up the channels than down; torch's does the opposite."""
    wide = x.to(at_least_fp32(x.dtype))
    squares = (wide * wide).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    squares = padded(squares, [((size - 1) // 2, size // 2), (0, 0)])
    mean = g(aten.avg_pool2d.default, squares, [size, 1], [1, 1]).reshape(*x.shape)
    return (wide / g(aten.pow.Tensor_Scalar, mean * alpha + bias, beta)).to(x.dtype)


@rule("GridSample")
def grid_sample(
    g: Builder, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int
) -> Value:
    kind = ("linear", "nearest", "cubic").index(mode.removeprefix("bi"))
    edge = ("zeros", "border", "reflection").index(padding_mode)
    if x.rank != 4 and (x.rank != 5 or "cubic" in mode):
        raise NotImplementedError(f"it samples {x.rank - 2} dimensions in the mode {mode!r}")
    wide = torch.promote_types(at_least_fp32(x.dtype), grid.dtype)
    how = (kind, edge, bool(align_corners))
    return g(aten.grid_sampler.default, x.to(wide), grid.to(wide), *how).to(x.dtype)
