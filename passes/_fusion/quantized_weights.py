"""Lets one `dequantize_rows` give a layer's weight as the matmul takes it: cast, and merged."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph.ir import Draft, absorbing, arguments, is_precision_cast, operand, tensor_type
from stepgraph.ops import cast, dequantize_rows

aten = torch.ops.aten


def dequantize_last(draft: Draft) -> None:
    if draft.calls(dequantize_rows):
        draft.apply_rule(cast, _absorb_cast)
        draft.apply_rule(aten.cat.default, _join_codes)


def _absorb_cast(draft: Draft, node: Node) -> Node | None:
    """It computes in fp32 anyway, so the result is rounded just as before."""
    matrix = operand(node)
    is_exact = matrix.target is dequantize_rows and tensor_type(matrix).dtype == torch.float32
    if not (is_exact and is_precision_cast(node)):
        return None
    return draft.emit(dequantize_rows, *matrix.args[:-1], tensor_type(node).dtype)


def _join_codes(draft: Draft, node: Node) -> Node | None:
    parts, dim = arguments(node).values()
    alike = (p.target is dequantize_rows and p.args[1:] == parts[0].args[1:] for p in parts)
    if dim or not all(alike):
        return None
    rows = draft.emit(aten.cat.default, list(map(operand, parts)))
    return absorbing(draft.emit(dequantize_rows, rows, *parts[0].args[1:]), parts)
