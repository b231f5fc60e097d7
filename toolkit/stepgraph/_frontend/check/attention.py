"""Attention for both sides of the check, in a form that gives them the same bits.

A model often drops a plain mask that its program has kept, and each form has its own kernel. In
half precision, a deep model would magnify that difference until only a closer look explains it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepgraph._compat.recording import in_a_transform
from stepgraph._ir.types import HALF_DTYPES


def checked_attention(
    attention: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    draws: bool,
    enable_gqa: bool = False,
    **options: Any,
) -> Tensor:
    """Each kernel draws in its own way, so without `draws` a factor stands in for the dropout."""
    call, rate = functools.partial(attention, **options), dropout_p * draws
    # In fp32, torch's only kernel for shared heads on a GPU keeps all scores for the backward.
    if enable_gqa and query.dim() > 2 and not query.is_nested:
        heads, enable_gqa = query.shape[-3], False
        key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
    is_plain = not (rate or query.is_nested or (is_causal and attn_mask is not None))
    result = None
    if is_plain and query.dtype in HALF_DTYPES and query.dim() == 4 and not in_a_transform():
        result = _with_a_mask(call, query, key, value, attn_mask, is_causal)
    if result is None:
        result = call(query, key, value, attn_mask, rate, is_causal, enable_gqa=enable_gqa)
    return result if draws or not dropout_p else result * (1 - dropout_p)


def _with_a_mask(
    call: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
) -> Tensor | None:
    if mask is None:
        mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
        mask = mask.tril() if is_causal else mask
    if not query.is_cuda:
        return call(query, key, value, mask)
    if not can_use_efficient_attention(SDPAParams(query, key, value, mask, 0.0, False, False)):
        return None
    return _Repeatable.apply(call, query, key, value, mask)


class _Repeatable(torch.autograd.Function):
    """The memory-efficient kernel, whose backward sums in a fixed order if torch is told to. The
    model's other ops might refuse that setting. Unlike cuDNN's, it is not built for each shape."""

    @staticmethod
    def forward(ctx: Any, call: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return call(*tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        tensors = [x.detach().requires_grad_(need) for x, need in pairs]
        with torch.enable_grad(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), ExitStack() as stack:
            result, wanted = ctx.call(*tensors), [x for x in tensors if x.requires_grad]
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
            found = iter(torch.autograd.grad(result, wanted, cotangent))
        return None, *(next(found) if x.requires_grad else None for x in tensors)
