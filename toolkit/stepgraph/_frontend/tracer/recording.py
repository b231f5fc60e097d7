"""The graph that a trace leaves. Its sizes are still torch's symbols, and it has no variables."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepgraph._ir.nodes import Info

from .fakes import Fakes, Result
from .python.source import current_line

aten = torch.ops.aten


@dataclass
class Facts:
    """What is known of one recorded node."""

    result: Any  # a Result, or a sequence of them
    info: Info
    tracked: bool = True  # it ran with gradients enabled
    # In the graph as it stands, a gradient could flow from it to a parameter or a feed.
    flows: bool = False
    # Of a custom Function: from its results' gradients, by position, those of the nodes it reads.
    backward: Callable[[Mapping[int, torch.Tensor]], list[tuple[Node, torch.Tensor]]] | None = None
    position: float = 0  # orders the nodes, inputs first


def facts(node: Node) -> Facts:
    found: Facts = node.meta["facts"]
    return found


def result_of(node: Node) -> Result:
    found: Result = facts(node).result
    return found


def carries_gradient(node: Node) -> bool:
    return facts(node).tracked and facts(node).flows


def gradient_targets(node: Node) -> list[Node]:
    """The inputs to which the node passes a gradient on."""
    return [n for n in node.all_input_nodes if facts(n).flows] if facts(node).flows else []


def is_leaf(node: Node) -> bool:
    """Whether it only marks a leaf; a program leaves such nodes out."""
    return node.target is aten.alias.default


def has_gradients(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class Recording:
    def __init__(self, fakes: Fakes) -> None:
        self.fakes, self._graph = fakes, Graph()  # it stays empty: `position` orders the nodes
        self.where = Info()  # the module and the regions that the model is in
        self.nodes: list[Node] = []  # all but the inputs, as they came
        self._detached: dict[Node, Node] = {}
        self._count = 0

    @contextmanager
    def within(self, **region: Any) -> Iterator[None]:
        outer, self.where = self.where, dataclasses.replace(self.where, **region)
        try:
            yield
        finally:
            self.where = outer

    def mark(self) -> int:
        """Nodes recorded from now on have a greater position."""
        self._count += 1
        return self._count

    def input(self, name: str, like: torch.Tensor, *, flows: bool = False) -> Node:
        result = Result(like.dtype, tuple(like.shape), like.stride())
        return self._node("placeholder", name, (), {}, Facts(result, Info(name=name), True, flows))

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any, tracked: bool) -> Node:
        """Record a call whose result is known. Values that leave `no_grad` here are detached."""
        if tracked:
            args, kwargs = map_arg((args, kwargs), self.outside_no_grad)
        about = Facts(result, dataclasses.replace(self.where, source=current_line()), tracked)
        node = self._node("call_function", op, args, kwargs, about)
        stops = isinstance(result, Result) and not has_gradients(result.dtype)
        about.flows = not stops and any(facts(n).flows for n in node.all_input_nodes)
        return node

    def item(self, node: Node, index: int) -> Node:
        whole = facts(node)
        result = whole.result[index]
        about = Facts(
            result, whole.info, whole.tracked, whole.flows and has_gradients(result.dtype)
        )
        return self._node("call_function", operator.getitem, (node, index), {}, about)

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Record a call that the model did not make itself, as if gradients were enabled."""

        def fake(node: Node) -> torch.Tensor:
            return self.fakes.tensor(result_of(node).dtype, result_of(node).shape)

        result = self.fakes.run(op, map_arg(args, fake), dict(map_arg(kwargs, fake)))
        return self.add(op, args, kwargs, result, True)

    def detached(self, node: Node) -> Node:
        if not facts(node).flows:
            return node
        if node not in self._detached:
            info = dataclasses.replace(facts(node).info, name="")
            about = Facts(facts(node).result, info)
            self._detached[node] = self._node(
                "call_function", aten.detach.default, (node,), {}, about
            )
            about.position = facts(node).position + 0.5
        return self._detached[node]

    def leaf(self, node: Node) -> Node:
        """After `requires_grad_()`: the same value, by which the model may take a derivative."""
        made = self.add(aten.alias.default, (node,), {}, result_of(node), True)
        facts(made).flows = True
        return made

    def outside_no_grad(self, node: Node) -> Node:
        return node if facts(node).tracked else self.detached(node)

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any, about: Facts) -> Node:
        about.position = self._count = self._count + 1
        node = Node(self._graph, f"n{self._count}", kind, target, tuple(args), kwargs)
        node.meta["facts"] = about
        if kind != "placeholder":
            self.nodes.append(node)
        return node
