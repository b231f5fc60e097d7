"""Which way gradients flow through the forward, as autograd tells for each op."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from stepgraph.ir import (
    Draft,
    StepgraphError,
    TensorType,
    ancestors,
    is_computation,
    items,
    value_type,
)

Paths = dict[Node, list[list[Node]]]


def is_scalar(node: Node) -> bool:
    found = value_type(node)
    return isinstance(found, TensorType) and all(size == 1 for size in found.shape)


def results(node: Node) -> list[Node | None]:
    """The node that stands for each of an op's results."""
    types = value_type(node)
    return [items(node).get(i) for i in range(len(types))] if isinstance(types, tuple) else [node]


def gradient_paths(
    draft: Draft, starts: Iterable[Node], ends: Iterable[Node], *, refusing: bool = True
) -> Paths:
    """The ops between `starts` and `ends`, in order. For each of an op's results, the inputs that
    its gradient reaches on the way to a start.

    An op that autograd refuses is an error if `refusing`, and else lets no gradient through.
    """
    relevant, active = ancestors(ends), set(starts)
    paths: Paths = {}
    for node in draft.step.nodes:
        wrt = [n for n in node.all_input_nodes if n in active]
        if wrt and node in relevant and is_computation(node):
            try:
                positions = draft.body.inference.dependencies(node, wrt)
            except StepgraphError:
                if refusing:
                    raise
                continue
            paths[node] = [[wrt[i] for i in sorted(found)] for found in positions]
            active.update(
                r for r, found in zip(results(node), positions, strict=True) if r and found
            )
    return paths
