"""What a kernel can tell a memory plan, so that the plan need not take all its results or none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.fx import Node

from stepgraph._ir.nodes import info, items, value_type
from stepgraph._ir.op import arguments, set_argument
from stepgraph._lowering.graph import LoweredGraph

aten = torch.ops.aten
# Given a call of its kernel, it emits other ways to some of the results, by their indices.
Shortcut = Callable[[LoweredGraph, Node], Mapping[int, Node]]
_S = TypeVar("_S", bound=Shortcut)
_SHORTCUTS: list[tuple[Any, Shortcut]] = []
_OPTIONAL: dict[Any, Mapping[int, str]] = {}


def shortcut(kernel: Any) -> Callable[[_S], _S]:
    """Decorator: a way from some of a kernel's results to others, within one rounding.

    Its calls start from their first arguments. A later shortcut is also offered the calls that an
    earlier one has emitted.
    """

    def register(function: _S) -> _S:
        _SHORTCUTS.append((kernel, function))
        return function

    return register


def optional_results(kernel: Any, flags: Mapping[int, str]) -> None:
    """The kernel writes each of these results only if the argument of that name is true."""
    _OPTIONAL[kernel] = flags


@shortcut(aten.native_dropout.default)
def _from_its_mask(graph: LoweredGraph, call: Node) -> dict[int, Node]:
    (x, p, train), results = arguments(call).values(), items(call)
    if len(results) < 2 or train is False:
        return {}
    scale = 1 / (1 - p) if p < 1 else 0.0
    masked = emit_after(graph, call, aten.native_dropout_backward.default, x, results[1], scale)
    return {0: masked} if value_type(masked) == value_type(results[0]) else {}


def emit_after(graph: LoweredGraph, last: Node, *args: Any, **kwargs: Any) -> Node:
    """A call that follows `last` and its results, and belongs to the same op of the program."""
    node = graph.emit(max([last, *items(last).values()]).next, *args, **kwargs)
    node.meta.update(info=info(last), origin=last.meta["origin"])
    return node


def take_shortcuts(graph: LoweredGraph) -> dict[Node, Node]:
    """For now all readers use them. Returns the result that each stands for, the latest last."""
    twins: dict[Node, Node] = {}
    for kernel, way in _SHORTCUTS:
        for call in graph.calls(kernel):
            for index, twin in way(graph, call).items():
                twins[twin] = items(call)[index]
                twins[twin].replace_all_uses_with(twin)
    return twins


def drop_unread_results(graph: LoweredGraph) -> None:
    for kernel, flags in _OPTIONAL.items():
        for call in graph.calls(kernel):
            for index, flag in flags.items():
                if index not in items(call) and arguments(call).get(flag):
                    set_argument(call, flag, False)
