"""Walks over a graph: what a node needs, what needs it, and a valid order."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch.fx import Node

from .errors import StepgraphError
from .nodes import describe

Neighbours = Callable[[Node], Iterable[Node]]


def inputs_of(node: Node) -> Iterable[Node]:
    return node.all_input_nodes


def reachable(starts: Iterable[Node], neighbours: Neighbours) -> set[Node]:
    """`starts`, and everything that `neighbours` leads to from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    return reachable(nodes, inputs_of)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    return reachable(nodes, lambda node: node.users)


def inputs_first(nodes: Iterable[Node], inputs: Neighbours = inputs_of) -> list[Node]:
    """`nodes` in their given order, except that each one's inputs are moved before it."""
    done: dict[Node, None] = {}
    for root in nodes:
        if all(map(done.__contains__, inputs(root))):  # nearly always
            done.setdefault(root)
            continue
        path = {root: iter(inputs(root))}
        while path:
            node = next(reversed(path))
            needed = next((n for n in path[node] if n not in done), None)
            if needed is None:
                done.setdefault(node)
                del path[node]
            elif needed in path:
                raise StepgraphError(
                    f"{describe(needed)} depends on its own result.",
                    "when a new node reads the node that it replaces, leave that one use alone, "
                    "as draft.replace does",
                )
            else:
                path[needed] = iter(inputs(needed))
    return list(done)
