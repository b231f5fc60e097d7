"""Small rewrites of needless work that Inductor would leave in."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import operand
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import (
    base,
    draws,
    is_kernel_of_ours,
    is_tensor,
    spelling,
    strided_type,
    written_by,
)

aten = torch.ops.aten


@lowered_pass
class ScatterIntoSums(LoweredPass):
    """Add an embedding's rows straight into the gradient that it shares with a tied layer.

    Otherwise they go into a table of zeros, which is then read again for the sum.
    """

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for table in graph.calls(aten.embedding_dense_backward.default):
            _, indices, _, _, by_frequency = table.args
            total, *more = table.users
            others = [term for term in total.args if term is not table]
            is_sum = total.target is aten.add.Tensor and not total.kwargs and len(others) == 1
            if more or by_frequency or not is_sum or not _adds_in_fp32(table, others[0]):
                continue
            rows = without_padding(graph, table, total)
            total.target, total.args = aten.index_put.default, (others[0], [indices], rows, True)
            count += 1
        return f"{count} embeddings add their rows to a tied layer's gradient" if count else ""


def without_padding(graph: LoweredGraph, table: Node, before: Node) -> Node:
    """The rows that an embedding's backward adds, with zeros for those of its padding token."""
    rows, indices, padding = operand(table), operand(table, 1), table.args[3]
    if padding == -1:
        return rows
    is_padding = graph.emit(before, aten.eq.Scalar, indices, padding)
    is_padding = graph.emit(before, aten.unsqueeze.default, is_padding, -1)
    return graph.emit(before, aten.masked_fill.Scalar, rows, is_padding, 0)


def _adds_in_fp32(table: Node, other: Any) -> bool:
    if not isinstance(other, Node):
        return False
    ours, theirs = strided_type(table), strided_type(other)
    return ours.dtype == theirs.dtype == torch.float32 and ours.shape == theirs.shape


@lowered_pass
class ShareScalars(LoweredPass):
    """Compute each scalar once. A constant is left to the generated kernels, which inline it."""

    def rewrite(self, graph: LoweredGraph) -> str:
        first: dict[Hashable, Node] = {}
        written = {owner for node in graph.nodes for owner in written_by(node)}
        count = 0
        for node in graph.nodes:
            if not (is_tensor(node) and strided_type(node).shape == ()) or draws(node):
                continue
            sources = node.all_input_nodes
            if not (is_generated(node.target) and written.isdisjoint(map(base, (node, *sources)))):
                continue
            is_fetched = any(user.op == "output" for user in node.users)
            if not is_fetched and (sources or all(map(is_kernel_of_ours, node.users))):
                shared = first.setdefault(spelling(node, id), node)
                if shared is not node:
                    node.replace_all_uses_with(shared)
                    count += 1
        return f"{count} scalars are not computed again" if count else ""
