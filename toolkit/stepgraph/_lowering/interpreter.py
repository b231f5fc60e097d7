"""Runs a lowered graph, or the calls of its compiled segments, one node at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op, resolve
from stepgraph._ir.nodes import info
from stepgraph._ir.op import Op


class GraphInterpreter:
    """Frees each value at its last use."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = {node: info(node).name for node in graph.find_nodes(op="placeholder")}
        self._nodes = [node for node in graph.nodes if node.op != "placeholder"]
        last_use = {used: node for node in self._nodes for used in node.all_input_nodes}
        self._dying: dict[Node, list[Node]] = {node: [] for node in self._nodes}
        for used, node in last_use.items():
            self._dying[node].append(used)

    def run(self, inputs: Mapping[str, Tensor], context: Context) -> list[Tensor]:
        """Returns the fetches, and assigns to the state among `inputs`."""
        values = self.bound(inputs)
        self.run_nodes(self._nodes[:-1], values, context)
        return self.results(values, context)

    def bound(
        self, inputs: Mapping[str, Tensor], nodes: Iterable[Node] | None = None
    ) -> dict[Node, Any]:
        """The values of these placeholders, by default of all."""
        return {n: inputs[self._inputs[n]] for n in (self._inputs if nodes is None else nodes)}

    def run_nodes(self, nodes: Iterable[Node], values: dict[Node, Any], context: Context) -> None:
        for node in nodes:
            args, kwargs = resolve(node, values.__getitem__, context)
            args = list(args)
            for dead in self._dying[node]:
                del values[dead]
            values[node] = self.call(node, args, kwargs, context)
            del args, kwargs
            if not node.users:
                del values[node]

    def results(self, values: Mapping[Node, Any], context: Context) -> list[Tensor]:
        return list(resolve(self._nodes[-1], values.__getitem__, context)[0][0])

    def call(self, node: Node, args: list[Any], kwargs: Any, context: Context) -> Any:
        """`args` may hold the last reference to a value, which emptying it frees."""
        if node.op == "get_attr":
            return node.meta["constant"]
        if isinstance(node.target, Op):
            return call_op(node.target, args, kwargs, context)
        if node.target is torch.ops.aten.mkldnn_rnn_layer.default:
            with torch.enable_grad():  # or it leaves out the workspace that its backward reads
                return node.target(*args, **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]
