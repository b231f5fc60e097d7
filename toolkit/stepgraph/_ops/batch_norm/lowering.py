"""A batch norm's elementwise part, in a lowered graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.nodes import items
from stepgraph._ir.op import arguments, set_argument
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.passes.inlining import spells_out
from stepgraph._lowering.values import strided_type
from stepgraph._ops.dropout import pack_mask

from . import cuda as cuda  # it defines the kernel's op

aten = torch.ops.aten
APPLY = torch.ops.stepgraph.batch_norm_apply.default
_Y, _ALIVE = 0, 1  # among its results


@spells_out(APPLY)
def _spell_out(graph: LoweredGraph, call: Node) -> bool:
    emit, given, results = functools.partial(graph.emit, call), arguments(call), items(call)
    if given["residual"] or given["pool"]:
        return False  # the backward would need more than x to compute y again
    mean, scale = (emit(aten.select.int, given["saved"], 0, row) for row in (0, 2))
    y = emit(aten.mul.Tensor, emit(aten.sub.Tensor, given["x"], mean), scale)
    y = emit(aten.add.Tensor, y, given["bias"])
    if given["silu"] or given["relu"]:
        y = emit(aten.silu.default if given["silu"] else aten.relu.default, y)
    if given["relu"] and _ALIVE in results:
        for backward in list(results[_ALIVE].users):
            _apply_relus_slope(graph, backward, y)
    for index, result in results.items():
        dtype = strided_type(result).dtype
        if index == _Y:
            made = emit(aten._to_copy.default, y, dtype=dtype)
        else:
            made = emit(aten.new_empty.default, given["x"], [0], dtype=dtype)
        result.replace_all_uses_with(made)
    return True


def _apply_relus_slope(graph: LoweredGraph, backward: Node, y: Node) -> None:
    """The kernel would take it from the bits that the forward no longer writes."""
    dead = graph.emit(backward, aten.le.Scalar, y, 0)
    cotangents = arguments(backward)["cotangents"]
    masked = [graph.emit(backward, aten.masked_fill.Scalar, each, dead, 0) for each in cotangents]
    set_argument(backward, "cotangents", masked)


@meaning(APPLY)
def _apply(
    x: Tensor,
    residual: Tensor | None,
    saved: Tensor,
    bias: Tensor,
    silu: bool,
    relu: bool,
    pool: Sequence[int],
) -> list[Tensor]:
    y = (x - saved[0]) * saved[2] + bias
    y = F.silu(y) if silu else y if residual is None else y + residual
    picked, position = x.new_empty(0), x.new_empty(0, dtype=torch.uint8)
    if pool:
        size, stride, padding = pool
        found = aten.max_pool2d_with_indices(y.permute(0, 3, 1, 2), size, stride, padding)
        y, pixels = (each.permute(0, 2, 3, 1).contiguous() for each in found)
        picked = x.flatten(1, 2).gather(1, pixels.flatten(1, 2)).view(y.shape)
        top, left = (torch.arange(n, device=x.device) * stride - padding for n in y.shape[1:3])
        row, column = pixels // x.shape[2], pixels % x.shape[2]
        position = ((row - top[:, None, None]) * size + column - left[:, None]).to(torch.uint8)
    alive = pack_mask(~(y <= 0)) if relu else position.new_empty(0)
    return [(y.relu() if relu else y).contiguous(), alive, picked, position]
