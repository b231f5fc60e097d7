"""Rewrites of a trace that save work which Inductor would leave in."""

from __future__ import annotations

import itertools
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from stepgraph._ir.nodes import is_item, is_view, operand
from stepgraph._ir.ordering import reachable

aten = torch.ops.aten
_SMALL = 4096  # elements: copying so few takes no longer than the launch


def scatter_into_sums(graph: Graph) -> None:
    """Add an embedding's rows straight into the gradient that it shares with a tied layer.

    Otherwise they go into a table of zeros, which is then read again for the sum.
    """
    for table in graph.find_nodes(op="call_function", target=aten.embedding_dense_backward.default):
        rows, indices, _, padding, by_frequency = table.args
        total, *more = table.users
        others = [term for term in total.args if term is not table]
        is_sum = total.target is aten.add.Tensor and not total.kwargs and len(others) == 1
        if more or by_frequency or not is_sum or not _adds_in_fp32(table, others[0]):
            continue
        with graph.inserting_before(total):
            if padding >= 0:
                is_padding = emit_traced(graph, aten.eq.Scalar, indices, padding)
                is_padding = emit_traced(graph, aten.unsqueeze.default, is_padding, -1)
                rows = emit_traced(graph, aten.masked_fill.Scalar, rows, is_padding, 0)
        total.target, total.args = aten.index_put.default, (others[0], [indices], rows, True)
        graph.erase_node(table)


def _adds_in_fp32(table: Node, other: Any) -> bool:
    if not isinstance(other, Node):
        return False
    ours, theirs = table.meta["val"], other.meta["val"]
    return ours.dtype == theirs.dtype == torch.float32 and str(ours.shape) == str(theirs.shape)


def emit_traced(graph: Graph, target: Any, *args: Any) -> Node:
    """A new call, with the fake result that each node of a trace carries."""
    node = graph.call_function(target, args)
    with args[0].meta["val"].fake_mode:
        node.meta["val"] = target(*torch.fx.node.map_arg(args, lambda n: n.meta["val"]))
    return node


def read_joins_in_place(graph: Graph, places: Mapping[Node, tuple[Node, int]]) -> None:
    """Make a view of weights that are concatenated and already lie end to end, such as those of Q,
    K and V. `places` has each input's flat buffer, and its offset there."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for join in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts = [_undetached(part) for part in typing.cast(list[Node], join.args[0])]
        if join.args[1:] not in ((), (0,)) or join.kwargs or not all(p in places for p in parts):
            continue
        (flat, start), counts = places[parts[0]], [part.meta["val"].numel() for part in parts]
        *offsets, end = itertools.accumulate(counts, initial=start)
        if [places[part] for part in parts] != [(flat, offset) for offset in offsets]:
            continue
        # Unlike a copy, a view changes with the state.
        assigned = any(user.target is aten.copy_.default for part in parts for user in part.users)
        update = min((position[n] for n in flat.users if n in position), default=len(position) - 1)
        if not assigned and all(position[reader] < update for reader in _readers(join)):
            with graph.inserting_before(join):
                stretch = emit_traced(graph, aten.slice.Tensor, flat, 0, start, end)
                view = emit_traced(graph, aten.view.default, stretch, list(join.meta["val"].shape))
            join.replace_all_uses_with(view)
            graph.erase_node(join)


def is_alias(node: Node) -> bool:
    """What autograd leaves in a trace where it detaches."""
    return node.target in (aten.detach.default, aten.alias.default)


def _undetached(node: Node) -> Node:
    while is_alias(node):
        node = operand(node)
    return node


def _readers(node: Node) -> set[Node]:
    """It, its views, and all that reads one of them."""

    def through_views(of: Node) -> Iterable[Node]:
        return of.users if of is node or is_item(of) or is_view(of) else ()

    return reachable([node], through_views)


def share_scalars(graph: Graph) -> None:
    """Fill each constant scalar once: a kernel of ours that reads one cannot have it inlined."""
    first: dict[str, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.full.default):
        if not node.args[0] and all(map(_is_our_kernel, node.users)):
            shared = first.setdefault(repr((node.args, node.kwargs)), node)
            if shared is not node:
                node.replace_all_uses_with(shared)
                graph.erase_node(node)


def gather_small_assignments(graph: Graph, values: Mapping[Node, Any]) -> None:
    """Assign the small results of our kernels, such as batch norms' statistics, in one launch at
    the end of a segment. Nothing in a trace reads state after its assignment."""
    groups: dict[torch.dtype, list[Node]] = {}
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        state, source = operand(node), operand(node, 1)
        count = values[state].numel()
        is_small = state.op == "placeholder" and isinstance(count, int) and 0 < count <= _SMALL
        if is_small and not node.users and _comes_from_our_kernel(source):
            groups.setdefault(values[state].dtype, []).append(node)
    for nodes in groups.values():
        states, sources = zip(*(node.args for node in nodes), strict=True)
        graph.call_function(aten._foreach_copy_.default, (list(states), list(sources)))
        for node in nodes:
            graph.erase_node(node)


def _comes_from_our_kernel(node: Node) -> bool:
    while is_item(node) or is_alias(node):
        node = operand(node)
    return _is_our_kernel(node)


def _is_our_kernel(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "stepgraph"
