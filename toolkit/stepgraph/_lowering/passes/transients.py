from __future__ import annotations

from torch.fx import Node

from stepgraph._ir.nodes import Role, info
from stepgraph._ir.op import OPS
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import base, byte_text, is_alias

from .rematerialize import recompute, saved_bytes


@lowered_pass
class ForgetTransients(LoweredPass):
    """The backward computes the results of transient ops again, and what is made of those alone.

    So a quantized weight is written out for each of its matmuls, and freed after it.
    """

    stage = Stage.MEMORY

    def rewrite(self, graph: LoweredGraph) -> str:
        names, found = {name for name, op in OPS.items() if op.transient}, set[Node]()
        for node in graph.nodes:
            if node.op == "call_function" and info(node).role is Role.FORWARD:
                sources = set(map(base, node.all_input_nodes))
                is_transient = node.meta["origin"].op in names or (sources and sources <= found)
                found |= {node} if is_transient and not is_alias(node) else set()
        if not found:
            return ""
        before = saved_bytes(graph)
        recompute(graph, found)
        graph.prune()
        saving = before - saved_bytes(graph)
        return f"the backward keeps {byte_text(saving)} less" if saving else ""
