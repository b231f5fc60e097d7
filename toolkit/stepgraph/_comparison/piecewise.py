"""Ops whose temporaries in float64 would dwarf their results, computed a piece at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import (
    operand,
    tensor_type,
    value_type,
)
from stepgraph._ir.op import Op
from stepgraph._ops.optim import plain
from stepgraph._ops.optim.rules import RULES

MOST_SCORES = 2**26  # that attention holds at once, in float64
_ELEMENTWISE_UPDATES = [rule.op for rule in RULES if not rule.adapts]
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


def is_large_update(node: Node) -> bool:
    if node.target not in _ELEMENTWISE_UPDATES:
        return False
    parameter = tensor_type(operand(node, 1))
    return parameter.dtype == torch.float64 and parameter.numel() > plain.CHUNK


def updated_in_chunks(
    node: Node, stored: Callable[[Node], Tensor], context: Context
) -> list[Tensor]:
    """`stored` gives each input, perhaps in a narrower dtype."""
    parameter, types = tensor_type(operand(node, 1)), value_type(node)
    assert isinstance(types, tuple)
    shape = parameter.shape_at({})
    results = [torch.empty(shape, dtype=parameter.dtype, device=context.device) for _ in types]

    def part(rows: slice, source: Node) -> Tensor:
        type, value = tensor_type(source), stored(source)
        return (value[rows] if type.shape == parameter.shape else value).to(type.dtype)

    step = max(1, plain.CHUNK * shape[0] // parameter.numel())
    for rows in (slice(start, start + step) for start in range(0, shape[0], step)):
        found = call(node, functools.partial(part, rows), context)
        for result, piece in zip(results, found, strict=True):
            result[rows] = piece
    return results


def may_attend(node: Node) -> bool:
    return node.target is _ATTENTION or (isinstance(node.target, Op) and bool(node.target.dropout))


class HeadsInTurn(TorchFunctionMode):
    """In float64 torch's attention has no kernel, and would hold the scores of all heads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func in (_ATTENTION, F.scaled_dot_product_attention)
        if not (is_attention and args[0].dtype == torch.float64 and args[0].dim() == 4):
            return func(*args, **kwargs or {})
        names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
        options = dict(zip(names, args, strict=False)) | (kwargs or {})
        tensors = [options.pop(name, None) for name in names[:4]]
        (rows, heads, queries, _), keys = tensors[0].shape, tensors[1].shape[-2]
        step = max(1, MOST_SCORES // max(1, rows * queries * keys))
        if step >= heads or options.get("dropout_p"):
            return func(*args, **kwargs or {})

        def attend(group: Tensor, *tensors: Tensor | None) -> Tensor:
            def part(x: Tensor | None) -> Any:
                has_heads = x is not None and x.dim() > 2 and x.shape[-3] > 1
                return x.index_select(-3, group * x.shape[-3] // heads) if has_heads else x  # type: ignore[union-attr]

            return F.scaled_dot_product_attention(*map(part, tensors), **options)

        groups = torch.arange(heads, device=tensors[0].device).split(step)
        return torch.cat([checkpoint(attend, g, *tensors, use_reentrant=False) for g in groups], 1)
