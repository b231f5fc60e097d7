"""Mends Inductor's last graph where its code would give a wrong result."""

from __future__ import annotations

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from stepgraph._ir.nodes import is_item, is_view, operand
from stepgraph._ir.op import arguments

aten = torch.ops.aten
_AVERAGE_GRADIENTS = (aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)


class Corrections(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        _keep_old_values(graph)
        for node in graph.nodes:
            # Inductor divides a window that overhangs the padding by its whole size.
            if node.target in _AVERAGE_GRADIENTS and arguments(node)["ceil_mode"]:
                node.meta["should_fallback"] = True

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _keep_old_values(graph: Graph) -> None:
    """Put back the clone that Inductor drops where one input is assigned another's old value."""
    writes: dict[Node, Node] = {}
    for node in [n for n in graph.nodes if n.op == "call_function"]:
        target = operand(node) if node.target is aten.copy_.default else None
        for source in node.all_input_nodes:
            if source is not target and (write := writes.get(_base(source))):
                with graph.inserting_before(write), source.meta["val"].fake_mode:
                    old = graph.call_function(aten.clone.default, (source,))
                    old.meta["val"] = source.meta["val"].clone()
                node.replace_input_with(source, old)
        if target:
            writes.setdefault(_base(target), node)


def _base(node: Node) -> Node:
    while is_view(node) or (is_item(node) and is_view(operand(node))):
        node = operand(node)
    return node
