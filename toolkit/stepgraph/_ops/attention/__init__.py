"""Attention by our own kernels on Hopper GPUs, and by torch's everywhere else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.types import HALF_DTYPES
from stepgraph._ops.kernels import hopper_obstacle, use_kernel

from . import cuda


@op(dropout="dropout_p", precision="half")
def fused_attention(
    context: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """`scaled_dot_product_attention` of `[batch, heads, positions, width]`.

    Several heads of the query may share one of key and value.
    """
    heads, options = [query, key, value], (mask, dropout_p, is_causal, scale)
    if _use_kernel(context, "fused_attention", heads, *options):
        return cuda.attend(heads, None, query.shape[1], *options)
    return _by_torch(heads, *options)


@op(dropout="dropout_p", precision="half")
def packed_attention(
    context: Context,
    packed: Tensor,
    included_bias: Tensor | None,
    heads: int,
    key_heads: int,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """fused_attention of `[batch, positions, columns]` that hold query, key and value in a row.

    `included_bias` is not added: `packed` holds it already, detached, and its gradient is summed
    here, where that of `packed` is written.
    """
    if included_bias is not None and included_bias.shape != packed.shape[-1:]:
        raise ValueError("its operands do not fit together")
    counts, options = [heads, key_heads, key_heads], (mask, dropout_p, is_causal, scale)
    whole = packed.unflatten(2, (sum(counts), -1)).transpose(1, 2)
    if _use_kernel(context, "packed_attention", whole.split(counts, 1), *options):
        return cuda.attend([whole], included_bias, heads, *options)
    if included_bias is not None:
        packed = _Including.apply(packed, included_bias)
    width = whole.shape[-1]
    parts = packed.split([count * width for count in counts], -1)
    return _by_torch([x.unflatten(2, (-1, width)).transpose(1, 2) for x in parts], *options)


def attention_obstacle(
    heads: Sequence[Any], mask: Any, dropout_p: float, scale: float | None
) -> str:
    """Why the kernels cannot take these tensors, or tensors of these types; empty if they can."""
    query, key, value = shapes = [tuple(x.shape) for x in heads]
    if any(x.dtype != heads[0].dtype or x.dtype not in HALF_DTYPES for x in heads):
        return "it is not in half precision"
    if any(len(shape) != 4 for shape in shapes):
        return "its operands do not have 4 dimensions"
    if not all(isinstance(size, int) and size for shape in shapes for size in shape[1::2]):
        return "the number or width of its heads varies"
    if key != value or query[::3] != key[::3] or query[1] % key[1]:
        return "query, key and value differ in shape"
    if query[3] % 8 or query[3] > cuda.WIDEST:
        return f"the heads' width is not a multiple of 8 up to {cuda.WIDEST}"
    if mask is not None and mask.dtype != torch.bool:
        return "the mask is not boolean"
    if not 0 <= dropout_p <= cuda.MOST_DROPOUT or not (scale is None or scale > 0):
        return "its dropout or scale is out of range"
    return ""


def _use_kernel(
    context: Context,
    name: str,
    heads: Sequence[Tensor],
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> bool:
    obstacle = attention_obstacle(heads, mask, dropout_p, scale)
    return use_kernel(context, name, heads[0].dtype, obstacle=obstacle or hopper_obstacle(context))


def _by_torch(
    heads: Sequence[Tensor],
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    query, key, value = heads
    grouped = bool(query.shape[-3] != key.shape[-3])
    if grouped and mask is not None:  # together they would get torch's slowest kernel
        sharing, grouped = query.shape[-3] // key.shape[-3], False
        key, value = (x.repeat_interleave(sharing, -3) for x in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
    )


class _Including(torch.autograd.Function):
    """`x + (bias - bias.detach())`, without a pass over x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        return cotangent, cotangent.sum((0, 1))
