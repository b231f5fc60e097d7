"""Which values of a lowered graph take memory, and when."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.dispatch import apply
from stepgraph._ir.nodes import items, value_type
from stepgraph._ir.op import Op, arguments
from stepgraph._ir.sizes import Dims, Size
from stepgraph._ir.types import TensorType
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.passes.rematerialize import saved_values
from stepgraph._lowering.previews import Preview, previews
from stepgraph._lowering.segments import segments_of
from stepgraph._lowering.values import (
    StridedType,
    base,
    is_alias,
    is_barrier,
    is_tensor,
    producer,
    readers,
    strided_type,
)

WORKSPACES = 2 * 32 << 20  # cuBLAS's on Hopper, for the caller's stream and the capture's
_SCRATCH: dict[Any, Callable[..., int]] = {}
_F = TypeVar("_F", bound=Callable[..., int])


def scratch(kernel: Any) -> Callable[[_F], _F]:
    """Decorator: the bytes that a kernel takes beside its results, and only while it runs.

    The function gets those of the kernel's arguments that it names, on the meta device.
    """
    return lambda function: _SCRATCH.setdefault(kernel, function)  # type: ignore[return-value]


@dataclass(frozen=True)
class Allocation:
    value: Node
    nbytes: int
    first: int  # the positions of the nodes during which it lives
    last: int
    is_scratch: bool = False


def feed_bytes(graph: LoweredGraph) -> int:
    """A CUDA graph has a copy of its own."""
    fed = (node for name, node in graph.inputs.items() if name in graph.feeds)
    return 2 * sum(map(graph.nbytes, fed))


def profile_of(graph: LoweredGraph) -> NDArray[np.int64]:
    """All the bytes that are in use during each node."""
    changes = np.zeros(len(graph.graph.nodes) + 1, dtype=np.int64)
    changes[0] = sum(graph.state_bytes.values()) + feed_bytes(graph) + WORKSPACES
    for each in allocations(graph):
        changes[each.first] += each.nbytes
        changes[each.last + 1] -= each.nbytes
    return np.cumsum(changes[:-1])


def on_meta(arguments: Any, dims: Dims) -> Any:
    """With a tensor for each node of either level, and a number for each size."""

    def example(x: Any) -> Any:
        if isinstance(x, Node):
            return map_aggregate(value_type(x), example)  # type: ignore[type-var]
        if isinstance(x, TensorType):
            return torch.empty(x.shape_at(dims), dtype=x.dtype, device="meta")
        return x.evaluate(dims) if isinstance(x, Size) else x

    return map_aggregate(arguments, example)


def allocations(graph: LoweredGraph) -> list[Allocation]:
    """Those of a run, which leaves out its inputs."""
    position, direct = {node: index for index, node in enumerate(graph.nodes)}, previews(graph)
    inlined = inlined_values(graph)
    holders = inlined | {node for node, told in direct.items() if told.keeps_inputs}
    last: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        # What a fused op or a bucket reads must last as long as that does.
        until = last.get(node, position[node]) if node in holders else position[node]
        for owner in map(base, node.all_input_nodes) if not is_alias(node) else ():
            last[owner] = max(last.get(owner, 0), until)
    found = [
        Allocation(node, nbytes, position[producer(node)], last.get(node, position[node]))
        for node in graph.nodes
        if node.op == "call_function" and base(node) is node and node not in inlined
        if (nbytes := _nbytes(graph, node, direct))
    ]
    for kernel, function in _SCRATCH.items():
        for node in graph.calls(kernel):
            nbytes = apply(function, on_meta(arguments(node), graph.context.dims))
            found.append(Allocation(node, nbytes, position[node], position[node], is_scratch=True))
    return found


def inlined_values(graph: LoweredGraph) -> set[Node]:
    """Values that exist only inside generated kernels, and the calls that give them."""
    kept, found = set(saved_values(graph)), set[Node]()
    for segment in segments_of(graph):
        kept.update(segment.outputs)
        for node in (n for n in segment.own if is_generated(producer(n).target) and n not in kept):
            is_fused = all(is_generated(producer(reader).target) for reader in readers(node))
            if is_fused and not _is_reduced(graph, node):
                found.add(node)
    return {node for node in found if found.issuperset(items(node).values())}


def _is_reduced(graph: LoweredGraph, node: Node) -> bool:
    """Such a value is written at once, which frees what it is reduced from."""

    def count(value: Node) -> int:
        return graph.nbytes(value) // strided_type(value).dtype.itemsize if is_tensor(value) else 0

    made = (n for n in producer(node).all_input_nodes if base(n).op != "placeholder")
    return is_tensor(node) and count(node) < max(map(count, made), default=0)


def _nbytes(graph: LoweredGraph, node: Node, direct: Mapping[Node, Preview]) -> int:
    if producer(node) in direct and isinstance(producer(node).target, Op):
        return direct[node].nbytes if node in direct else 0
    found = value_type(node)
    if not isinstance(found, tuple) or is_generated(node.target) or is_barrier(node):
        return graph.nbytes(node)
    unread = (type for index, type in enumerate(found) if index not in items(node))
    return sum(t.nbytes(graph.context.dims) for t in unread if isinstance(t, StridedType))
