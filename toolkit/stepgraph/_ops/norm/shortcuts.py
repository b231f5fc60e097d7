"""A norm's results follow from its sum, so a memory plan need keep only one of them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from stepgraph._ir.nodes import items
from stepgraph._ir.op import arguments
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.memory.kernels import emit_after, optional_results, shortcut
from stepgraph._lowering.values import strided_type

from . import cuda as cuda  # these two define the kernels' ops
from . import modulated as modulated

aten = torch.ops.aten
_PLAIN = torch.ops.stepgraph.add_norm_forward.default
_MODULATED = torch.ops.stepgraph.modulated_norm_forward.default
_BEFORE_THE_SUM = "x bias mask keep_scale seed earlier_statistics earlier_weight earlier_shift"

optional_results(_PLAIN, {1: "wide", 2: "half", 5: "keeps"})
optional_results(_MODULATED, {3: "keeps"})


@shortcut(_PLAIN)
def _plain_from_the_sum(graph: LoweredGraph, call: Node) -> dict[int, Node]:
    return _from_the_sum(graph, call, (1, 2, 5), dict.fromkeys(_BEFORE_THE_SUM.split()))


@shortcut(_MODULATED)
def _modulated_from_the_sum(graph: LoweredGraph, call: Node) -> dict[int, Node]:
    vectors = [None, None, *arguments(call)["vectors"][2:]]
    return _from_the_sum(graph, call, (1, 3), {"x": None, "vectors": vectors, "branch_eps": None})


@shortcut(_PLAIN)
def _plain_from_the_normal(graph: LoweredGraph, call: Node) -> dict[int, Node]:
    return _from_the_normal(graph, call, 2, 5, arguments(call)["weight"], arguments(call)["shift"])


@shortcut(_MODULATED)
def _modulated_from_the_normal(graph: LoweredGraph, call: Node) -> dict[int, Node]:
    return _from_the_normal(graph, call, 1, 3, *arguments(call)["vectors"][2:])


def _from_the_sum(
    graph: LoweredGraph, call: Node, indices: tuple[int, ...], changes: dict[str, Any]
) -> dict[int, Node]:
    given, results = arguments(call), items(call)
    if given["x"] is None or 0 not in results:
        return {}
    given |= changes | {"residual": results[0]}
    again = emit_after(graph, call, call.target, *given.values())
    return {index: graph.result(again, index) for index in indices if index in results}


def _from_the_normal(
    graph: LoweredGraph, call: Node, result: int, normal: int, weight: Any, shift: Any
) -> dict[int, Node]:
    """The backward keeps the normalized sum, in the result's precision."""
    results = items(call)
    if not all(index in results and results[index].users for index in (result, normal)):
        return {}
    dtype = strided_type(results[result]).dtype
    y = emit_after(graph, call, aten._to_copy.default, results[normal], dtype=torch.float32)
    for op, vector in ((aten.mul.Tensor, weight), (aten.add.Tensor, shift)):
        y = y if vector is None else emit_after(graph, y, op, y, vector)
    return {result: emit_after(graph, y, aten._to_copy.default, y, dtype=dtype)}
