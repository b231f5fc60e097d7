"""Until this pass, a sharded weight passes for an input that is always there."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import describe, info
from stepgraph._lowering.gathers import Unit, finish_gather, forms_of, sharded_members, start_gather
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import byte_text, is_barrier, stretch, strided_type, written_by


@lowered_pass
class ReadGatheredWeights(LoweredPass):
    """Make each op wait for the latest gather of its weights, and read them there.

    What is computed from weights alone is computed anew after each gather. So nothing holds a
    gathered weight beyond its last reader, and the backward keeps none of the forward's.
    """

    stage = Stage.TRANSFERS
    optional = False

    def rewrite(self, graph: LoweredGraph) -> str:
        if not sharded_members(graph.context, graph.inputs):
            return ""
        _Binding(graph).run()
        starts = graph.calls(start_gather)
        return f"{len(starts)} gathers of {byte_text(sum(map(graph.nbytes, starts)))}"


def gathered_forms(graph: LoweredGraph) -> dict[Node, tuple[Unit, ...]]:
    """The sharded weights and what is made from them alone, each with the units that it is of."""
    inputs = graph.inputs
    weights = {inputs[n]: at.unit for n, at in sharded_members(graph.context, inputs).items()}
    weights |= {inputs[unit.name]: unit for unit in weights.values() if unit.name in inputs}
    written = {each for n in graph.nodes if (own := written_by(n)) for each in (n, *own)}
    return forms_of(weights, graph.nodes, written.union(filter(is_barrier, graph.nodes)))


class _Binding:
    def __init__(self, graph: LoweredGraph) -> None:
        self._graph, inputs = graph, graph.inputs
        self._places = {inputs[n]: at for n, at in sharded_members(graph.context, inputs).items()}
        self._forms = gathered_forms(graph)
        self._weights = {node for node in self._forms if node.op == "placeholder"}
        self._latest: dict[Unit, Node] = {}  # the start of each one's gather
        self._under_way: list[Node] = []
        self._made: dict[tuple[Node, ...], Node] = {}  # by the value, and the gathers behind it

    def run(self) -> None:
        graph = self._graph
        for node in graph.nodes:
            if node.target is start_gather:
                self._latest[Unit(*list[Any](node.args[1:]))] = node
                self._under_way.append(node)
            elif node not in self._forms:
                for source in node.all_input_nodes:
                    if source in self._forms:
                        node.replace_input_with(source, self._form(source, node))
            # Also those that nothing reads at these sizes: another rank may have needed them.
            overwritten = node.meta.get("overwrites", ())
            for start in list(self._under_way):
                if node.op == "output" or start.args[1] in overwritten:
                    self._finish(start, node)
        for node in reversed(self._forms):
            graph.graph.erase_node(node)
        graph.places = {n: at for n, at in graph.places.items() if n not in self._weights}

    def _form(self, value: Node, reader: Node) -> Node:
        """`value` as the latest gathers give it. It is made just before its first reader."""
        if value not in self._forms:
            return value
        if not self._latest.keys() >= set(self._forms[value]):
            cause = f"{describe(reader)} reads {describe(value)} before that has been gathered."
            raise StepgraphError(cause, "leave the readers of a weight within their layer")
        starts = [self._latest[unit] for unit in self._forms[value]]
        if (key := (value, *starts)) not in self._made:
            if value in self._weights:
                made = self._view(value, self._finish(starts[0], reader), reader)
            else:
                args, kwargs = map_arg((value.args, value.kwargs), lambda n: self._form(n, reader))
                with self._graph.graph.inserting_before(reader):
                    made = self._graph.graph.create_node(value.op, value.target, args, kwargs)
                about = dataclasses.replace(info(value), role=info(reader).role)
                made.meta.update(info=about, origin=value.meta.get("origin"))
                self._graph.retype(made)
            self._made[key] = made
        return self._made[key]

    def _finish(self, start: Node, reader: Node) -> Node:
        """Transfers end in the order in which they began."""
        while not start.users:
            oldest = self._under_way.pop(0)
            self._graph.emit(reader, finish_gather, oldest).meta["origin"] = oldest.meta["origin"]
        return next(iter(start.users))

    def _view(self, weight: Node, whole: Node, reader: Node) -> Node:
        if weight not in self._places:
            return whole
        shape, name = strided_type(weight).shape, info(weight).name
        order = self._graph.context.variables[name].order or range(len(shape))
        stored = [shape[dim] for dim in order]
        view = self._graph.emit(reader, stretch, whole, self._places[weight].offset, stored)
        view.meta["info"] = dataclasses.replace(info(reader), name=name)
        if (back := [order.index(dim) for dim in range(len(shape))]) == sorted(back):
            return view
        return self._graph.emit(reader, torch.ops.aten.permute.default, view, back)
