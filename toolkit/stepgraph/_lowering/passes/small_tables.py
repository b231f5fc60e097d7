"""The gradient of an embedding whose table is tiny."""

from __future__ import annotations

import functools
import math

import torch
from torch.fx import Node

from stepgraph._ir.op import arguments
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import strided_type

aten = torch.ops.aten
_MOST_ELEMENTS, _MOST_ROWS = 2048, 64  # of the table
_FEWEST_LOOKUPS = 256  # for each of its rows


@lowered_pass
class SumSmallTables(LoweredPass):
    """Give each row of a tiny table a sum over all lookups, in which those of other rows are 0.

    A relative position's bias is looked up for every pair of tokens. Atomic additions to so few
    addresses wait for each other, and add in no fixed order.
    """

    def rewrite(self, graph: LoweredGraph) -> str:
        calls = graph.calls(aten.embedding_dense_backward.default)
        tables = [table for table in calls if _is_crowded(graph, table)]
        for table in tables:
            given, emit = arguments(table), functools.partial(graph.emit, table)
            (size, width), dtype = strided_type(table).shape, strided_type(table).dtype
            lookups = emit(aten.reshape.default, given["grad_output"], [1, -1, width])
            indices = emit(aten.reshape.default, given["indices"], [1, -1, 1])
            rows = emit(aten.arange.default, size, device=strided_type(table).device)
            rows = emit(aten.reshape.default, rows, [size, 1, 1])
            others = emit(aten.ne.Tensor, indices, rows)
            padding = emit(aten.eq.Scalar, rows, given["padding_idx"])
            others = emit(aten.logical_or.default, others, padding)
            zero = emit(aten.full.default, [], 0, dtype=dtype, device=strided_type(table).device)
            own = emit(aten.where.self, others, zero, lookups)
            table.replace_all_uses_with(emit(aten.sum.dim_IntList, own, [1]))
        return f"{len(tables)} small tables get their gradient as a sum" if tables else ""


def _is_crowded(graph: LoweredGraph, table: Node) -> bool:
    given, dims = arguments(table), graph.context.dims
    rows, width = strided_type(table).shape_at(dims)
    lookups = math.prod(strided_type(given["indices"]).shape_at(dims))
    is_small = rows <= _MOST_ROWS and 0 < rows * width <= _MOST_ELEMENTS
    return is_small and lookups >= _FEWEST_LOOKUPS * rows and not given["scale_grad_by_freq"]
