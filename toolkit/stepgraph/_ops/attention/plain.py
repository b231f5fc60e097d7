"""The definition of attention: torch's own where that has the form, and spelled out elsewhere."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.types import at_least_fp32

from .call import Call
from .rows import by_rows


def attend(call: Call) -> Tensor:
    if call.rows:
        return by_rows(call, attend)
    if call.included_bias is not None:
        packed = _Including.apply(call.sources[0], call.included_bias)
        call = dataclasses.replace(call, sources=[packed])
    query, key, value = call.parts()
    mask, is_causal = _allowed(call), call.is_causal
    if is_causal and (mask is not None or call.changes_scores):
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
        past, is_causal = keys <= queries[:, None], False
        mask = past if mask is None else mask & past
    grouped = bool(call.heads != call.key_heads)
    if grouped and (mask is not None or call.changes_scores):  # or torch takes its slowest kernel
        sharing, grouped = call.heads // call.key_heads, False
        key, value = (x.repeat_interleave(sharing, -3) for x in (key, value))
    if call.changes_scores:
        return _spelled_out(call, query, key, value, mask)
    return F.scaled_dot_product_attention(
        query, key, value, mask, call.dropout_p, is_causal, scale=call.scale, enable_gqa=grouped
    )


def _allowed(call: Call) -> Tensor | None:
    if call.ranges is None or call.labels is None:
        return call.mask

    def term(ranges: Tensor, labels: Tensor) -> Tensor:
        labels = labels[:, :, None]
        return (ranges[0, ..., None] <= labels) & (labels <= ranges[1, ..., None])

    def alternative(ranges: Tensor, labels: Tensor) -> Tensor:
        return functools.reduce(torch.logical_and, map(term, ranges, labels))

    return functools.reduce(torch.logical_or, map(alternative, call.ranges, call.labels))


def _spelled_out(
    call: Call, query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None
) -> Tensor:
    """Also where torch's would do: its backward is wrong for a row that a huge bias fills."""
    dtype = at_least_fp32(query.dtype)
    scale = query.shape[-1] ** -0.5 if call.scale is None else call.scale
    scores = query.to(dtype) @ key.to(dtype).transpose(-1, -2) * scale
    if call.softcap is not None:
        scores = (scores / call.softcap).tanh() * call.softcap
    bias = call.repeated_bias()
    bias = None if bias is None else bias.to(dtype)
    if allowed is not None:
        replaced = "both" if call.fill is None else call.fill_replaces
        if replaced in ("product", "both"):
            scores = torch.where(allowed, scores, 0)
        if bias is not None and replaced in ("bias", "both"):
            bias = torch.where(allowed, bias, 0)
    scores = scores if bias is None else scores + bias
    if allowed is not None:
        scores = torch.where(
            allowed, scores, scores + (-torch.inf if call.fill is None else call.fill)
        )
    if call.sinks is not None:
        sinks = call.sinks.to(dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    weights = torch.where(blind, 0, torch.where(blind, 0, scores).softmax(-1))
    weights = weights if call.sinks is None else weights[..., :-1]
    return (F.dropout(weights, call.dropout_p) @ value.to(dtype)).to(query.dtype)


class _Including(torch.autograd.Function):
    """`x + (bias - bias.detach())`, without a pass over x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        return cotangent, cotangent.sum((0, 1))
