"""Cuts a trace at its collectives and direct ops, into segments that Inductor compiles.

Within one graph Inductor would move each wait up to its collective, hoist recomputed ops and copy
flat buffers. Cutting also makes every back end issue the same collectives in the same order.
"""

from __future__ import annotations

import operator
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from stepgraph._ir.nodes import is_view, items, operand
from stepgraph._ir.ordering import inputs_first
from stepgraph._ir.sizes import Dim, Size
from stepgraph._ir.streams import SWITCH
from stepgraph._ir.symbolic import FakeWorld

from . import launches
from .savings import gather_small_assignments, scatter_into_sums, share_scalars

aten = torch.ops.aten


@dataclass
class Instruction:
    """One call in a lowered run. Values live in numbered slots; the inputs fill the first ones."""

    kind: Literal["segment", "direct", "exchange", "switch"]
    what: Any  # a segment's number, a direct op's place in the schedule, or the call's options
    inputs: Sequence[int | Size]
    outputs: Sequence[int | None]
    # The strides that a segment was compiled for, by input position, where they could differ.
    strides: dict[int, tuple[Dim, ...]] = field(default_factory=dict)
    frees: list[int] = field(default_factory=list)


@dataclass
class Cut:
    instructions: list[Instruction]
    segments: list[tuple[GraphModule, list[Any]]]  # distinct ones, each with fake inputs
    fetches: list[int]
    slots: int


def cut(traced: GraphModule, symbols: Sequence[str], world: FakeWorld) -> Cut:
    graph = traced.graph
    graph.eliminate_dead_code(lambda n: n.op != "call_function" or _is_cut(n) or _mutates(n))
    scatter_into_sums(graph)
    share_scalars(graph)
    launches.draw_in_norms(graph)
    launches.chain_norms(graph)
    _assign_early(graph)
    cutter = _Cutter(traced, symbols, world)
    pending: list[Node] = []
    for node in graph.nodes:
        if _is_cut(node) or node.op == "output":
            cutter.add_segment(pending, node)
            pending = []
            if _is_cut(node):
                cutter.add_call(node)
        elif node.op == "call_function" and node not in cutter.slots:
            pending.append(node)
    fetches = [cutter.slots[node] for node in _listed(graph.output_node())]
    last_use = {slot: i for i in cutter.instructions for slot in (*i.outputs, *i.inputs)}
    for slot, instruction in last_use.items():
        if isinstance(slot, int) and slot not in fetches:
            instruction.frees.append(slot)
    return Cut(cutter.instructions, list(cutter.segments.values()), fetches, len(cutter.slots))


class _Cutter:
    def __init__(self, traced: GraphModule, symbols: Sequence[str], world: FakeWorld) -> None:
        self._traced, self._world = traced, world
        placeholders = traced.graph.find_nodes(op="placeholder")
        self._symbols = placeholders[: len(symbols)]
        self.slots = {node: slot for slot, node in enumerate(placeholders[len(symbols) :])}
        self.instructions: list[Instruction] = []
        self.segments: dict[str, tuple[GraphModule, list[Any]]] = {}

    def add_call(self, node: Node) -> None:
        if node.target is SWITCH:
            self.instructions.append(Instruction("switch", node.args, [], []))
            return
        if node.target is torch.ops.stepgraph.exchange.default:
            source, result = self.slots[operand(node)], self._new_slot(node)
            self.instructions.append(Instruction("exchange", node.args[1:], [source], [result]))
            return
        picked = {index: self._new_slot(item) for index, item in items(node).items()}
        outputs = [picked.get(index) for index in range(len(node.meta["val"]))]
        inputs = [self.slots[argument] for argument in _listed(node)]
        self.instructions.append(Instruction("direct", node.args[1], inputs, outputs))

    def add_segment(self, pending: list[Node], end: Node) -> None:
        """Only whole tensors pass between segments: views and sizes are made where needed."""
        own = [node for node in pending if not _is_free(node)]
        asked = [n for n in end.all_input_nodes if n not in self.slots and _is_free(n)]

        def made_here(node: Node) -> list[Node]:
            inputs = (n for n in node.all_input_nodes if n not in self.slots and not _is_size(n))
            return [n for n in inputs if _is_free(n)]

        nodes = inputs_first([*own, *asked], made_here)
        if not nodes:
            return
        members = set(own)
        outputs = [n for n in own if _needed_elsewhere(n, members.__contains__)] + asked
        inside = set(nodes)
        sources = (n for node in nodes for n in node.all_input_nodes if n not in inside)
        by_value: dict[Any, Node] = {}
        same = {n: by_value.setdefault(self._identity(n), n) for n in (*self._symbols, *sources)}
        inputs = list(by_value.values())

        graph = Graph()
        copies = {node: graph.placeholder(f"input{i}") for i, node in enumerate(inputs)}
        copies |= {node: copies[first] for node, first in same.items()}
        for node in nodes:
            # Inductor chooses other strides than the trace had, which a strict view may not fit.
            target = aten.reshape.default if node.target in _STRICT_VIEWS else node.target
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, target, args, kwargs)
        values = {copy: node.meta.get("val") for node, copy in copies.items()}
        gather_small_assignments(graph, values)
        graph.output(tuple(copies[node] for node in outputs))
        launches.draw_seeds_together(graph)
        launches.finish_sums_together(graph)
        launches.turn_in_place(graph, values)
        module, fakes = GraphModule(self._traced, graph), [self._fresh(node) for node in inputs]
        key = repr((module.code, [_layout(fake) for fake in fakes]))
        self.segments.setdefault(key, (module, fakes))
        strides = {
            position: self._world.freeze(node.meta["val"].stride())
            for position, node in enumerate(inputs)
            if node.op != "placeholder" and not _is_size(node)
        }
        arguments = [self._size(node) if _is_size(node) else self.slots[node] for node in inputs]
        results = [self._new_slot(node) for node in outputs]
        number = list(self.segments).index(key)
        self.instructions.append(Instruction("segment", number, arguments, results, strides))

    def _identity(self, node: Node) -> Any:
        return self._size(node) if _is_size(node) else node

    def _size(self, node: Node) -> Size:
        return Size(str(self._world.freeze(node.meta["val"])))

    def _new_slot(self, node: Node) -> int:
        return self.slots.setdefault(node, len(self.slots))

    def _fresh(self, node: Node) -> Any:
        value = node.meta["val"]
        if not isinstance(value, Tensor):
            return value
        with self._world.mode:
            return value.new_empty_strided(value.shape, value.stride())


_STRICT_VIEWS = (aten.view.default, aten._unsafe_view.default)


def _listed(node: Node) -> list[Node]:
    """The nodes in its first argument, which is a list."""
    return typing.cast(list[Node], node.args[0])


def _is_cut(node: Node) -> bool:
    ours = torch.ops.stepgraph
    return node.target in (ours.direct.default, ours.exchange.default, SWITCH)


def _mutates(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | int)


def _is_free(node: Node) -> bool:
    """Whether it costs nothing to compute again: a view, a size or a constant."""
    if node.target is operator.getitem:
        return _is_free(operand(node))
    if is_view(node):
        return True
    numbers = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
    return node.op == "get_attr" or isinstance(node.meta.get("val"), numbers)


def _needed_elsewhere(node: Node, is_member: Callable[[Node], bool]) -> bool:
    return any(
        _needed_elsewhere(user, is_member) if _is_free(user) else not is_member(user)
        for user in node.users
        if not _is_size(user)
    )


def _layout(fake: Any) -> Any:
    return (
        (fake.dtype, fake.shape, fake.stride(), fake.device) if isinstance(fake, Tensor) else fake
    )


def _assign_early(graph: Graph) -> None:
    """Move each assignment of state up to the last use of the old value.

    It then joins the kernel that computes the new value, rather than being a copy at the very end.
    """
    last_touch: dict[int, Node] = {}
    position: dict[Node, float] = {}
    for index, node in enumerate(list(graph.nodes)):
        position[node] = index
        state = node.args[0] if node.target is aten.copy_.default else None
        if isinstance(state, Node) and state.op == "placeholder":
            needs = [node.args[1], last_touch.get(_storage(state), state)]
            latest = max(needs, key=position.__getitem__)
            while latest.next.op == "placeholder" or latest.next.target is operator.getitem:
                latest = latest.next
            if latest.next is not node:
                latest.append(node)
                position[node] = position[latest]
        for used in node.all_input_nodes:
            if isinstance(used.meta.get("val"), Tensor):
                last_touch[_storage(used)] = node


def _storage(node: Node) -> int:
    return node.meta["val"].untyped_storage()._cdata
