"""A graph as a flat list of records, for sending it to another process or writing it down."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._compat.overloads import OpOverload


@dataclass(frozen=True)
class Ref:
    """The value of the record at `index`."""

    index: int


@dataclass(frozen=True)
class TorchOp:
    """An op of torch's dispatcher, by its name: `aten.add.Tensor`."""

    name: str

    def resolve(self) -> Any:
        namespace, packet, overload = self.name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


@dataclass(frozen=True)
class Record:
    op: str
    target: Any
    args: Any
    kwargs: Any
    meta: dict[str, Any]


def to_records(graph: Graph) -> list[Record]:
    index: dict[Any, Any] = {node: Ref(position) for position, node in enumerate(graph.nodes)}
    return [
        Record(
            node.op,
            TorchOp(str(node.target)) if isinstance(node.target, OpOverload) else node.target,
            *map_arg((node.args, node.kwargs), index.__getitem__),
            dict(node.meta),
        )
        for node in graph.nodes
    ]


def from_records(records: Sequence[Record]) -> Graph:
    graph, nodes = Graph(), list[Node]()

    def lookup(argument: Any) -> Any:
        return nodes[argument.index] if isinstance(argument, Ref) else argument

    for record in records:
        target = record.target.resolve() if isinstance(record.target, TorchOp) else record.target
        args, kwargs = map_aggregate((record.args, record.kwargs), lookup)
        nodes.append(graph.create_node(record.op, target, args, kwargs))
        nodes[-1].meta = dict(record.meta)
    return graph
