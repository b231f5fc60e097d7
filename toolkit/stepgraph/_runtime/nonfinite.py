"""Finds the op that is the source of an inf or a NaN in a run's loss or gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.builtin import grad
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import grad_parts, info, is_item, literals, operand
from stepgraph._ir.op import op_name
from stepgraph._ir.ordering import ancestors, descendants, reachable
from stepgraph._ir.state.variables import Kind
from stepgraph._lowering.gathers import with_whole_members
from stepgraph._lowering.schedule import Blocks, Schedule

from .interpreter import Interpreter


@dataclass(frozen=True)
class Nonfinite:
    """Where an inf or a NaN begins. If an input holds it, `op` is "feed" or "state"."""

    op: str  # as `grad[sqrt]` in the backward
    module: str
    source: str
    name: str  # of the value, if it has one
    value: str  # "NaN" or "inf"

    def __str__(self) -> str:
        if self.op in ("feed", "state"):
            return f"the {self.op} {self.name!r} holds {self.value}"
        place = [self.module and f"in {self.module}", self.source and f"({self.source})"]
        return " ".join(filter(None, [self.op, *place, "makes", self.value]))


class _Watching(Interpreter):
    """Keeps two flags for each value, on the device: whether it has a NaN, and an inf."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        self.flags: dict[Node, Tensor] = {}

    def evaluate(self, node: Node, *rest: Any, **options: Any) -> Any:
        self.watch(node, value := super().evaluate(node, *rest, **options))
        return value

    def watch(self, node: Node, value: Any) -> None:
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            wide = value.float() if value.dtype.itemsize == 1 else value  # float8 has no isinf
            self.flags[node] = torch.stack([wide.isnan().any(), wide.isinf().any()])


def find_nonfinite(body: Body, inputs: Mapping[str, Tensor], context: Context) -> Nonfinite | None:
    """Runs the forward and the backward op by op, and assigns nothing."""
    outputs = body.table(Table.OUTPUTS)
    results = [outputs[name] for name in body.default_fetch()] + [*body.table(Table.RAW).values()]
    needed = ancestors(results)
    nodes = [node for node in body.graph.nodes if node in needed]
    read = {node: info(node).name for node in nodes if node.op == "placeholder"}
    calls = [node for node in nodes if node not in read]
    watching = _Watching(Schedule(Blocks.STEP, read, calls, {}, [], None, {}))
    inputs = with_whole_members(inputs, read.values(), context)
    for node, name in read.items():
        watching.watch(node, inputs[name])
    watching.run({name: inputs[name] for name in read.values()}, context)
    flags = torch.stack(list(watching.flags.values())).tolist() if watching.flags else []
    found = {
        node: "NaN" if nan else "inf"
        for node, (nan, inf) in zip(watching.flags, flags, strict=True)
        if nan or inf
    }

    def sources(node: Node) -> list[Node]:
        return [source for source in _operands(node) if source in found]

    masks = _masks(body, nodes, found, sources)
    from_inputs = descendants(node for node in masks if node.op == "placeholder")

    def suspects(node: Node) -> list[Node]:
        """An input's infinity may be a mask or bad data, so it is blamed last."""
        others = [source for source in sources(node) if source not in masks or node in masks]
        return others or [source for source in sources(node) if source in from_inputs]

    # An infinite loss is a fault whatever made it, but a model may well return masked logits.
    harmless = set() if body.loss else masks - from_inputs
    causes = reachable((found.keys() & results) - harmless, suspects)
    first = next((node for node in nodes if node in causes), None)
    return first and _described(body, first, found[first])


def _operands(node: Node) -> list[Node]:
    """The tensors that it is computed from. A gradient may also read its forward op's results."""
    maker = operand(node) if is_item(node) else node
    if maker.target is not grad:
        return maker.all_input_nodes
    forward, cotangents, _ = grad_parts(maker)
    results = [forward, *filter(is_item, forward.users)]
    return [*filter(None, cotangents), *forward.all_input_nodes, *results]


def _masks(
    body: Body, nodes: list[Node], found: Mapping[Node, str], sources: Callable[[Node], list[Node]]
) -> set[Node]:
    """The values whose infinities may be meant, as in an attention mask: they only pass on those
    of a literal, a feed or a buffer.
    """
    masks: set[Node] = set()
    for node in (node for node in nodes if found.get(node) == "inf"):
        if node.op == "placeholder":
            variable = body.variables.get(info(node).name)
            is_meant = not variable or variable.kind in (Kind.CONSTANT, Kind.BUFFER)
        elif earlier := sources(node):
            is_meant = masks.issuperset(earlier)
        else:
            is_meant = any(isinstance(x, float) and math.isinf(x) for x in literals(node))
        if is_meant:
            masks.add(node)
    return masks


def _described(body: Body, node: Node, value: str) -> Nonfinite:
    name = info(node).name
    if node.op == "placeholder":
        if name in body.feeds:
            return Nonfinite("feed", "", "", name, value)
        variable = body.variables[name]
        name = str(variable.source) if variable.kind is Kind.COPY else name
        return Nonfinite("state", name.rpartition(".")[0], "", name, value)
    maker = operand(node) if is_item(node) else node
    is_grad = maker.target is grad
    op = f"grad[{op_name(operand(maker).target)}]" if is_grad else op_name(maker.target)
    return Nonfinite(op, info(maker).module, info(maker).source, name, value)
