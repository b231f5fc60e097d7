"""Rewrites of a trace that let our own kernels do the same work in fewer launches or bytes.

Each needs to see all of a result's readers, which no op can by itself.
"""

from __future__ import annotations

import operator
import typing
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from stepgraph._ir.nodes import is_item, is_view, item_index, items, operand
from stepgraph._ir.op import arguments, set_argument
from stepgraph._ir.ordering import reachable
from stepgraph._ops.dropout import SEEDS

from .savings import is_alias

aten, ours = torch.ops.aten, torch.ops.stepgraph
_NORM = ours.add_norm_forward.default
_TOTAL, _WIDE, _STATISTICS, _DRAWN = 0, 1, 3, 4  # among its results


def draw_in_norms(graph: Graph) -> None:
    """Let the norm that is the first to read a dropout mask draw it, while it waits for memory."""
    for draw in graph.find_nodes(op="call_function", target=ours.draw_mask.default):
        norm = min(draw.users)
        if norm.target is _NORM and arguments(norm)["mask"] is draw:
            _set(norm, mask=None, seed=draw.args[0], threshold=draw.args[2])
            results = norm.meta["val"]
            norm.meta["val"] = (*results[:_DRAWN], draw.meta["val"])
            draw.replace_all_uses_with(_result(norm, _DRAWN))
            graph.erase_node(draw)


def chain_norms(graph: Graph) -> None:
    """Where one norm's fp32 result is only the next one's residual, as in BERT, leave it unwritten.
    The next derives it from the sum and the statistics, which the backward needs anyway."""
    for norm in graph.find_nodes(op="call_function", target=_NORM):
        path = _sole_source(operand(norm))
        if not (path and is_item(path[-1]) and item_index(path[-1]) == _WIDE):
            continue
        earlier = operand(path[-1])
        if earlier.target is not _NORM or not all(map(is_alias, path[:-1])):
            continue
        given = arguments(earlier)
        has_sum = given["x"] and earlier.meta["val"][_TOTAL].dtype == torch.float32
        if has_sum and norm.args.count(path[0]) == 1:
            _set(
                norm,
                residual=_result(earlier, _TOTAL),
                earlier_statistics=_result(earlier, _STATISTICS),
                earlier_weight=given["weight"],
                earlier_shift=given["shift"],
            )
            _set(earlier, wide=False)
            for node in path:
                graph.erase_node(node)


def draw_seeds_together(segment: Graph) -> None:
    """One launch draws the seeds of all dropouts."""
    draws = segment.find_nodes(op="call_function", target=aten.randint.default)
    seeds = [node for node in draws if node.args == (SEEDS, []) and node.kwargs == draws[0].kwargs]
    if len(seeds) < 2:
        return
    with segment.inserting_before(seeds[0]):
        together = segment.call_function(
            aten.randint.default, (SEEDS, [len(seeds)]), seeds[0].kwargs
        )
    for index, seed in enumerate(seeds):
        seed.target, seed.args, seed.kwargs = aten.select.int, (together, 0, index), {}


def finish_sums_together(segment: Graph) -> None:
    """One launch, at the end, finishes the column sums that the segment only casts or hands on."""
    output = segment.output_node()
    late: dict[Node, set[Node]] = {}
    for call in segment.find_nodes(op="call_function", target=ours.column_sums.default):
        readers = reachable(call.users, lambda node: node.users) - {output}
        if all(is_item(n) or is_view(n) or n.target is aten._to_copy.default for n in readers):
            late[call] = readers
    if len(late) < 2:
        return
    columns = zip(*(typing.cast(list[list[Any]], call.args) for call in late), strict=True)
    with segment.inserting_before(output):
        joined = tuple([value for (value,) in column] for column in columns)
        together = segment.call_function(ours.column_sums.default, joined)
    for index, (call, readers) in enumerate(late.items()):
        for item in list(call.users):
            item.args = (together, index)
        for reader in sorted(readers):
            output.prepend(reader)
        segment.erase_node(call)


def turn_in_place(segment: Graph, values: Mapping[Node, Any]) -> None:
    """Rotate query and key where they lie, if nothing else reads them there."""
    makers = (aten.mm.default, aten.addmm.default, ours.attention_backward.default)
    for call in segment.find_nodes(op="call_function", target=ours.rotary.default):
        x, path = operand(call), _sole_source(operand(call))
        maker = path and (operand(path[-1]) if is_item(path[-1]) else path[-1])
        if maker and maker.target in makers and values[x].is_contiguous():
            call.replace_all_uses_with(x)
            call.target = ours.rotary_in_place.default


def _sole_source(node: Node) -> list[Node]:
    """From `node` back through views to what they show; empty if any has a second reader."""
    path = [node]
    while is_view(path[-1]):
        path.append(operand(path[-1]))
    return path if all(len(step.users) == 1 for step in path) else []


def _set(node: Node, **values: Any) -> None:
    for name, value in values.items():
        set_argument(node, name, value)


def _result(call: Node, index: int) -> Node:
    if index not in items(call):
        with call.graph.inserting_after(call):
            item = call.graph.call_function(operator.getitem, (call, index))
        item.meta["val"] = call.meta["val"][index]
    return items(call)[index]
