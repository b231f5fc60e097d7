"""A program's tables as mappings that a pass can assign to."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping

from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.builtin import bind
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import annotate, info, operand
from stepgraph._ir.state.variables import gradient_name


class Entries(MutableMapping[str, Node]):
    """One Table, backed by its bind nodes, so that it follows any edit of the graph."""

    def __init__(self, body: Body, table: Table) -> None:
        self._graph, self._table, self._binds = body.graph, table, body.binds(table)

    def __getitem__(self, name: str) -> Node:
        return operand(self._binds[name])

    def __setitem__(self, name: str, node: Node) -> None:
        if not isinstance(node, Node):
            raise StepgraphError(
                f"{self._table.value}[{name!r}] must be a node, not {type(node).__name__}.",
                "make the value with draft.emit",
            )
        if name not in self._binds:
            self._binds[name] = self._graph.call_function(bind, (node, self._table.value, name))
            return
        self._binds[name].update_arg(0, node)
        if self._table is Table.GRADIENTS and "info" in node.meta and not info(node).site:
            annotate(node, name=gradient_name(name))

    def __delitem__(self, name: str) -> None:
        self._graph.erase_node(self._binds.pop(name))

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._binds))

    def __len__(self) -> int:
        return len(self._binds)
