"""Matrix products, convolutions, pools and norms as ONNX operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stepgraph._ir.types import HALF_DTYPES, TensorType

from .graph import Graph, Term
from .operators import element_count, expanded, filled, nan_flags, nan_where, transpose
from .pointwise import RULES, Rule, as_terms, computable, rule


@rule("mm", "bmm", "mv", "dot", "matmul")
def matmul(g: Graph, out: TensorType, a: Term, b: Term) -> Term:
    left, right = as_terms(g, computable(out.dtype), a, b)
    if a.rank > b.rank and _has_moved_batch(g, left):
        return g("Squeeze", g("MatMul", g("Unsqueeze", left, [0]), right), [0])
    if b.rank > a.rank and _has_moved_batch(g, right):
        return g("Squeeze", g("MatMul", left, g("Unsqueeze", right, [0])), [0])
    return g("MatMul", left, right)


def _has_moved_batch(g: Graph, x: Term) -> bool:
    """ONNX Runtime crashes on such a Transpose, a Cast and then a MatMul of unequal ranks.

    Its CPU provider adds that Cast itself for half precision.
    """
    maker, converts = g.makers.get(x.name), x.dtype in HALF_DTYPES
    while maker and maker.operator == "Cast":
        maker, converts = g.makers.get(maker.inputs[0]), True
    order = maker.attributes["perm"] if maker and maker.operator == "Transpose" else []
    return converts and len(order) > 2 and order[0] == 1


@rule("linear")
def linear(g: Graph, out: TensorType, x: Term, weight: Term, bias: Term | None) -> Term:
    if x.rank == weight.rank == 2 and x.dtype.is_floating_point:
        return g("Gemm", x, weight, *([bias] if bias else []), transB=1)
    turned = Term(g, transpose(g, None, weight).name, weight.dtype, weight.shape[::-1])
    product = matmul(g, out, x, turned)
    return product + bias if bias else product


@rule("addmm", "baddbmm")
def add_product(
    g: Graph, out: TensorType, bias: Term, a: Term, b: Term, *, beta: Any = 1, alpha: Any = 1
) -> Term:
    product = matmul(g, out, a, b) if alpha == 1 else matmul(g, out, a, b) * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


def per_axis(values: Sequence[int] | int, rank: int) -> list[int]:
    """torch lets one number stand for all the spatial axes."""
    given = [values] if isinstance(values, int) else list(values)
    return given * rank if len(given) == 1 else given


@rule("convolution")
def convolution(g: Graph, out: TensorType, x: Term, weight: Term, bias: Any, *how: Any) -> Term:
    strides, padding, dilations, transposed, extra, groups = how
    rank = weight.rank - 2
    attributes = {
        "strides": per_axis(strides, rank),
        "pads": per_axis(padding, rank) * 2,
        "dilations": per_axis(dilations, rank),
        **({"output_padding": per_axis(extra, rank)} if transposed else {}),
    }
    operator = "ConvTranspose" if transposed else "Conv"
    return g(operator, x, weight, *([bias] if bias else []), group=groups, **attributes)


def _pooling(rank: int, kernel: Any, strides: Any, padding: Any) -> dict[str, Any]:
    window = {"kernel_shape": per_axis(kernel, rank), "strides": per_axis(strides or kernel, rank)}
    return window | {"pads": per_axis(padding, rank) * 2}


def _max_pool(rank: int) -> Rule:
    def run(g: Graph, out: Any, x: Term, *how: Any) -> list[Term]:
        *window, dilations, ceil_mode = how
        if (
            ceil_mode
        ):  # earlier opsets count a window that starts in the padding, and torch does not
            g.opset = max(g.opset, 22)
        attributes = _pooling(rank, *window) | {"dilations": per_axis(dilations, rank)}
        batched = x if x.rank == rank + 2 else g("Unsqueeze", x, [0])

        def pooled(x: Term) -> list[Term]:
            dtypes = [None, torch.int64]
            return g.several("MaxPool", dtypes, x, ceil_mode=int(ceil_mode), **attributes)

        found, index = pooled(batched)
        if x.dtype.is_floating_point:
            nans, nan_index = pooled(nan_flags(g, batched))
            found = nan_where(g, nans, found)
            index = g("Where", g("Greater", nans, 0), nan_index, index)
        # ONNX counts through the whole tensor, and torch within one plane.
        results = [found, g("Mod", index, element_count(x.shape[-rank:]))]
        return results if batched is x else [g("Squeeze", result, [0]) for result in results]

    return run


def _average_pool(rank: int) -> Rule:
    def run(g: Graph, out: TensorType, x: Term, *how: Any) -> Any:
        *window, ceil_mode, include_padding, divisor = how
        if ceil_mode or divisor or x.rank != rank + 2:
            return NotImplemented
        attributes = _pooling(rank, *window)
        return g("AveragePool", x, count_include_pad=int(include_padding), **attributes)

    return run


for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"] = _max_pool(_rank)
    RULES[f"avg_pool{_rank}d"] = _average_pool(_rank)


@rule("native_layer_norm")
def layer_norm(g: Graph, out: Any, x: Term, shape: Any, scale: Any, bias: Any, eps: float) -> Any:
    if x.dtype == torch.float64 or any(part and part.dtype != x.dtype for part in (scale, bias)):
        return NotImplemented  # its statistics are fp32 at most
    operands = (x, scale or expanded(g, g.term(1, x.dtype), shape), *([bias] if bias else []))
    dtypes = [None, torch.float32, torch.float32]
    return g.several("LayerNormalization", dtypes, *operands, axis=-len(shape), epsilon=eps)


@rule("_native_batch_norm_legit_no_training")
def batch_norm(g: Graph, out: Any, x: Term, *rest: Any) -> Any:
    *state, _, eps = rest
    if x.dtype == torch.float64 or None in state:
        return NotImplemented
    dtype = x.dtype if all(part.dtype == x.dtype for part in state) else torch.float32
    result = g("BatchNormalization", *(part.to(dtype) for part in (x, *state)), epsilon=eps)
    return [result, *(filled()(g, unused) for unused in out[1:])]
