"""`sg.estimate_memory`: one rank's GPU memory, from the lowered program."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from stepgraph._ir.nodes import Role, info
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.memory import Allocation, allocations, at_peak
from stepgraph._lowering.passes.rematerialize import saved_values
from stepgraph._lowering.values import byte_text, readers
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._rewrite.program import Program

from .lowered import lower

_WORKSPACES = 2 * 32 << 20  # cuBLAS's on Hopper, for the caller's stream and the capture's
_LARGEST_SHOWN = 5
_STATE = {
    Kind.PARAMETER: "parameters",
    Kind.COPY: "their copies in other dtypes",
    Kind.STATE: "optimizer state",
    Kind.WINDOW: "merged gradients",
}


@dataclass(frozen=True)
class MemoryEstimate:
    """`parts` are what the peak consists of, in bytes. Print it to see where the peak is."""

    parts: Mapping[str, int]
    _remarks: tuple[str, ...]

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        rows = [
            f"{byte_text(nbytes):>14} {nbytes / self.peak_bytes:4.0%}  {name}"
            for name, nbytes in self.parts.items()
        ]
        return "\n".join([f"{byte_text(self.peak_bytes):>14} at the peak", *rows, *self._remarks])

    __repr__ = __str__


def estimate_memory(
    program: Program, feed: Mapping[str, Any] | None = None, *, ranks: int | None = None
) -> MemoryEstimate:
    """The most that one rank allocates on its GPU in a run with the sizes of `feed`.

    It needs no values, and no GPU: without one it takes the kernels that an H100 would run.
    """
    if torch.cuda.is_available():
        graph, gpu = lower(program, feed, ranks=ranks)._graph, torch.cuda.get_device_name()
        return _estimate(program, graph, gpu)
    with imagining_a_gpu():
        return _estimate(program, lower(program, feed, device="cpu", ranks=ranks)._graph, "an H100")


def _estimate(program: Program, graph: LoweredGraph, gpu: str) -> MemoryEstimate:
    parts, inputs = _state(graph), graph.inputs
    # A CUDA graph has a copy of its own.
    parts["feeds"] = 2 * sum(graph.nbytes(inputs[name]) for name in program.feeds if name in inputs)
    position, alive = at_peak(allocations(graph))
    saved = set(saved_values(graph))
    for each in alive:
        parts["activations" if each.value in saved else _kind_of(each)] += each.nbytes
    parts["libraries' workspaces"] = _WORKSPACES
    mesh, largest = graph.context.mesh, sorted(alive, key=lambda each: -each.nbytes)
    remarks = [f"for rank 0 of {mesh.world_size} on {gpu}, in {_place(graph, position)}"]
    remarks += [f"  {_described(each)}" for each in largest[:_LARGEST_SHOWN]]
    return MemoryEstimate({n: b for n, b in parts.most_common() if b}, tuple(remarks))


def _state(graph: LoweredGraph) -> Counter[str]:
    context, parts = graph.context, Counter[str]()

    def name_of(variable: Variable) -> str:
        if variable.source and context.variables[variable.source].quantization:
            return "quantized parameters"
        return _STATE.get(variable.kind, "buffers and constants")

    for name, buffer in context.buffers.items():
        count = context.layout(name, buffer.shard_axis).shard_size
        parts[name_of(context.members(name)[0])] += count * buffer.dtype.itemsize
    packed = {member for buffer in context.buffers.values() for member in buffer.members}
    for name, variable in context.variables.items():
        if variable.in_graph and name not in packed:
            parts[name_of(variable)] += variable.type.numel() * variable.type.dtype.itemsize
    return parts


def _kind_of(allocation: Allocation) -> str:
    late = (Role.GRADIENT, Role.UPDATE)
    is_gradient = any(info(reader).role in late for reader in readers(allocation.value))
    return "gradients" if is_gradient else "temporaries"


def _place(graph: LoweredGraph, position: int) -> str:
    node = graph.nodes[position]
    origin, about = node.meta.get("origin"), info(node)
    words = origin and origin.op, about.module, os.path.basename(about.source)
    return " ".join(filter(None, words)) or "its inputs"


def _described(allocation: Allocation) -> str:
    node = allocation.value
    module = f" in {info(node).module}" if info(node).module else ""
    return (
        f"{byte_text(allocation.nbytes)}: {node.meta['type']} of {node.meta['origin'].op}{module}"
    )
