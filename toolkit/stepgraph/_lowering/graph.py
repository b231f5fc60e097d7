"""A lowered graph, and the edits that its passes make."""

from __future__ import annotations

import copy
import itertools
import operator
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from stepgraph._ir.body import Budget
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import Info, info, is_item, items, operand

from .fakes import Fakes
from .values import base, is_barrier, is_tensor, strided_type, written_by


@dataclass(frozen=True, eq=False)
class Origin:
    """The op of the program that some nodes were lowered from."""

    op: str
    kernel: str = ""  # the implementation that serves it, and why others do not
    node: Node | None = None  # for an op of the forward, its node in the program


class LoweredGraph:
    """One kind of run, op by op in the order in which they will run.

    Placeholders read feeds and state, `copy_` assigns state, and the output lists the fetches. The
    other nodes call ops of torch's dispatcher, our kernels among them, or direct ops. Each has a
    `type` with strides, the `info` of the program's op that it comes from, and an `origin`.
    """

    def __init__(self, context: Context, fakes: Fakes, fetches: list[str]) -> None:
        self.graph, self.context, self.fakes, self.fetches = Graph(), context, fakes, fetches
        # For each input that is a plain stretch of a flat buffer: that buffer, and the offset.
        self.places: Mapping[Node, tuple[Node, int]] = {}
        self.history: list[str] = []
        self.budget: Budget | None = None
        self.feeds: Collection[str] = ()
        self.counted: Collection[str] = ()  # the sizes that come from the feeds' values
        self.uncaptured_dims = frozenset[str]()  # only the nodes marked "uncaptured" read these
        self.state_bytes: Mapping[str, int] = {}  # of all that the rank holds, read or not

    def copy(self) -> tuple[LoweredGraph, dict[Node, Node]]:
        """One to try an edit on, and its node for each of ours."""
        other, copies = copy.copy(self), dict[Node, Node]()
        other.graph, other.history = Graph(), list(self.history)
        for node in self.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            made = copies[node] = other.graph.create_node(
                node.op, node.target, args, kwargs, "copy"
            )
            made.meta.update(node.meta)
            typed(made, node.meta["type"])
        other.places = {copies[n]: (copies[flat], at) for n, (flat, at) in self.places.items()}
        return other, copies

    @property
    def nodes(self) -> list[Node]:
        return list(self.graph.nodes)

    @property
    def inputs(self) -> dict[str, Node]:
        return {info(node).name: node for node in self.graph.find_nodes(op="placeholder")}

    @property
    def fetched(self) -> list[Node]:
        """The value of each of the `fetches`."""
        return list(typing.cast(list[Node], self.graph.output_node().args[0]))

    def calls(self, target: Any) -> list[Node]:
        return self.graph.find_nodes(op="call_function", target=target)

    def nbytes(self, node: Node) -> int:
        """At the sizes that the graph was lowered for; 0 for what is not a tensor."""
        return strided_type(node).nbytes(self.context.dims) if is_tensor(node) else 0

    def written_bytes(self, nodes: Iterable[Node]) -> int:
        """Of the new tensors among their values."""
        return sum(self.nbytes(n) for n in nodes if n.op == "call_function" and base(n) is n)

    def segments(self) -> Iterator[list[Node]]:
        """The runs of calls between barriers, each of which is compiled as a whole."""
        calls = [node for node in self.graph.nodes if node.op == "call_function"]
        for barriers, nodes in itertools.groupby(calls, is_barrier):
            if not barriers:
                yield list(nodes)

    def emit(self, before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """A new call, just before a node whose origin it shares."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update(info=before.meta.get("info", Info()), origin=before.meta.get("origin"))
        return self.retype(node)

    def result(self, call: Node, index: int) -> Node:
        """One of a call's several results."""
        if index not in items(call):
            item = self.emit(call.next, operator.getitem, call, index)
            item.meta.update(info=info(call), origin=call.meta["origin"])
        return items(call)[index]

    def retype(self, node: Node) -> Node:
        """After a change to its arguments. The verifier does this too, once the pass has ended."""
        return typed(node, self.fakes.infer(node))

    def prune(self) -> None:
        """Erase what has no reader and no effect."""
        for node in reversed(self.graph.nodes):
            is_unread = not node.users and node.op not in ("placeholder", "output")
            if is_unread and not (is_barrier(node) or written_by(node)):
                self.graph.erase_node(node)

    def unpack_early(self) -> None:
        """Put each item next to its call, since only tensors can pass between segments."""
        for item in self.calls(operator.getitem):
            call, earlier = operand(item), item.prev
            while is_item(earlier) and operand(earlier) is call:
                earlier = earlier.prev
            if earlier is not call:
                call.append(item)


def typed(node: Node, type: Any) -> Node:
    node.meta.update(type=type, typed_as=(node.target, node.args, node.kwargs))
    return node


def has_changed(node: Node) -> bool:
    """Since it was last typed. Every edit of a node gives it new tuples of arguments."""
    then = node.meta.get("typed_as", (None, None, None))
    return any(map(operator.is_not, then, (node.target, node.args, node.kwargs)))
