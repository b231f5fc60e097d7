"""A lowered graph as text."""

from __future__ import annotations

import os

from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import info, is_item, value_type
from stepgraph._ir.op import Op, op_name
from stepgraph._ir.printer import Names, wrapped

from .graph import LoweredGraph
from .passes.rematerialize import saved_values
from .previews import Preview, previews
from .segments import segments_of
from .values import (
    EXCHANGE,
    boundary,
    byte_text,
    is_alias,
    is_barrier,
    is_kernel_of_ours,
    written_by,
)


def lowered_text(graph: LoweredGraph) -> str:
    inputs = graph.inputs
    fetched = dict(zip(graph.fetches, graph.fetched, strict=True))
    names = Names({**fetched, **inputs})
    body = _statements(graph, names)
    saved = saved_values(graph)
    mesh, sizes = graph.context.mesh, graph.context.dims
    setting = [str(graph.context.device), f"rank {mesh.world_rank} of {mesh.world_size}"]
    lines = wrapped("for", [*setting, *(f"{name} = {size}" for name, size in sizes.items())])
    lines += wrapped("input", [names.typed(node) for node in inputs.values() if node.users])
    if saved:
        total = f"{byte_text(sum(map(graph.nbytes, saved)))} in {names.typed(saved[0])}"
        lines += wrapped("saved", [total, *map(names.typed, saved[1:])])
    return "\n".join([*lines, *body, *wrapped("fetch", names.bindings(fetched))])


def _statements(graph: LoweredGraph, names: Names) -> list[str]:
    numbers: dict[object, int] = {}
    headings: dict[Node, str] = {}
    for segment in segments_of(graph):
        heading = "calls alone:"
        if segment.is_compiled:
            again = ", again" if segment.key in numbers else ""
            heading = f"segment {numbers.setdefault(segment.key, len(numbers) + 1)}{again}:"
        headings |= dict.fromkeys(segment.own, heading)
    lines, origin, direct = list[str](), None, previews(graph)
    runs = {run[0]: run for run in graph.segments()}
    for node in graph.nodes:
        if node in runs and (title := next(filter(None, map(headings.get, runs[node])), None)):
            lines.append(title)
            origin = None
        if node.op in ("placeholder", "output") or is_item(node) or node.target is boundary:
            continue
        if is_barrier(node):
            told = direct.get(node, Preview())
            lines.append(_statement(node, names) + (f": {told.kernel}" if told.kernel else ""))
            lines += [f"  # {each}" for each in told.collectives if node.target is not EXCHANGE]
            continue
        if node.meta.get("origin") is not origin and (origin := node.meta.get("origin")):
            about = info(node)
            place = filter(None, (about.module, os.path.basename(about.source)))
            kernel = f": {origin.kernel}" if origin.kernel else ""
            lines.append(f"  # {' '.join([origin.op, *place])}{kernel}")
        lines.append(f"  {_statement(node, names)}")
    return lines


def _statement(node: Node, names: Names) -> str:
    if node.op == "get_attr":
        return f"{names.typed(node)} = constant"
    has_result = value_type(node) is not None and (node.users or not written_by(node))
    left = f"{names.results(node)} = " if has_result else ""
    return f"{left}{op_name(node.target)}({names.arguments(node)})  # {kernel_of(node)}"


def kernel_of(node: Node) -> str:
    """What runs for the node, on the compiled back end."""
    if node.target is EXCHANGE:
        return "collective"
    if isinstance(node.target, Op):
        return "direct"
    if is_alias(node):
        return "view"
    if is_kernel_of_ours(node):
        return "kernel"
    return "generated" if is_generated(node.target) else "library"
