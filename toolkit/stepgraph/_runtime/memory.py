"""`sg.estimate_memory`: one rank's GPU memory, from the lowered program."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from stepgraph._ir.nodes import Role, info
from stepgraph._ir.parallel.mesh import DATA
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._lowering.gathers import start_gather
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.memory import WORKSPACES, Allocation, allocations, feed_bytes, profile_of
from stepgraph._lowering.passes.rematerialize import saved_values
from stepgraph._lowering.values import byte_text, readers
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._rewrite.program import Program

from .lowered import lower

_LARGEST_SHOWN = 5
_QUANTIZED, _GATHERED = "quantized parameters", "gathered weights"
_STATE = {
    Kind.PARAMETER: "parameters",
    Kind.COPY: "their copies in other dtypes",
    Kind.STATE: "optimizer state",
    Kind.WINDOW: "merged gradients",
}


@dataclass(frozen=True)
class MemoryEstimate:
    """What one rank's GPU memory consists of at its peak. Print it to see where the peak is.

    Attributes:
        parts: The bytes of the parameters, the optimizer's state, the activations, the gradients
            and so on. They add up to `peak_bytes`, which is what `torch.cuda.max_memory_allocated`
            would say of a compiled run.

    Example:
        >>> estimate = sg.estimate_memory(program)
        >>> sum(estimate.parts.values()) == estimate.peak_bytes
        True
    """

    parts: Mapping[str, int]
    _remarks: tuple[str, ...]
    _savings: Mapping[str, int]  # about what each change to the program would save

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    def ways_to_fit(self, nbytes: int) -> list[str]:
        """The changes, other than recomputing, that would each bring the peak to about `nbytes`.

        If none would alone, they are all those that save something.
        """
        excess = self.peak_bytes - nbytes
        ways = {f"{way}, which saves about {byte_text(n)}": n for way, n in self._savings.items()}
        ways[_fewer_rows(self.parts, excess)] = _of_the_batch(self.parts)
        enough = [way for way, saving in ways.items() if saving > excess]
        return enough or sorted(ways, key=ways.__getitem__, reverse=True)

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
    """Work out the most that one rank allocates on its GPU in a run, and what that consists of.

    It needs no values, and no GPU: without one it takes the kernels that an H100 would run.

    Args:
        program: Any program.
        feed: A batch whose sizes are used; by default the example.
        ranks: How many ranks train together; by default the fewest that the program needs.

    Example:
        >>> sg.estimate_memory(program, ranks=8).peak_bytes < 2**30
        True
    """
    if torch.cuda.is_available():
        graph, gpu = lower(program, feed, ranks=ranks)._graph, torch.cuda.get_device_name()
        return _estimate(graph, gpu)
    with imagining_a_gpu():
        return _estimate(lower(program, feed, device="cpu", ranks=ranks)._graph, "an H100")


def _estimate(graph: LoweredGraph, gpu: str) -> MemoryEstimate:
    parts, position = _state(graph), int(profile_of(graph).argmax())
    parts["feeds"] = feed_bytes(graph)
    alive = [each for each in allocations(graph) if each.first <= position <= each.last]
    saved = set(saved_values(graph))
    for each in alive:
        parts[_kind_of(each, saved)] += each.nbytes
    parts["libraries' workspaces"] = WORKSPACES
    mesh, largest = graph.context.mesh, sorted(alive, key=lambda each: -each.nbytes)
    remarks = [f"for rank 0 of {mesh.world_size} on {gpu}, in {_place(graph, position)}"]
    remarks += [f"  {_described(each)}" for each in largest[:_LARGEST_SHOWN]]
    shown = {name: nbytes for name, nbytes in parts.most_common() if nbytes}
    return MemoryEstimate(shown, tuple(remarks), _savings(graph, parts))


def _savings(graph: LoweredGraph, parts: Counter[str]) -> dict[str, int]:
    variables, buffers = graph.context.variables.values(), graph.context.buffers.values()
    frozen = [v for v in variables if v.kind is Kind.PARAMETER and not v.trainable]
    matrices = (v.type for v in frozen if len(v.type.shape) == 2 and not v.quantization)
    savings, state = dict[str, int](), sum(graph.state_bytes.values())
    if not any(buffer.encoding for buffer in buffers):
        savings["give the optimizer state='int8'"] = parts[_STATE[Kind.STATE]] * 3 // 4
    if not parts[_QUANTIZED]:
        saving = sum(type.numel() * (type.dtype.itemsize - 0.53) for type in matrices)
        savings["apply P.QuantizeFrozen()"] = int(min(saving, parts[_STATE[Kind.PARAMETER]]))
    if (ranks := graph.context.mesh.size(DATA)) == 1 or parts[_GATHERED]:
        savings[f"pass shard_parameters=True on {2 * ranks} ranks"] = state // 2
    else:
        weights = parts[_STATE[Kind.COPY]] + sum(
            v.type.numel() * v.type.dtype.itemsize for v in frozen
        )
        savings["pass shard_parameters=True"] = weights - weights // ranks
    return {way: saving for way, saving in savings.items() if saving > state // 50}


def _of_the_batch(parts: Mapping[str, int]) -> int:
    return parts.get("activations", 0) + parts.get("feeds", 0)


def _fewer_rows(parts: Mapping[str, int], excess: int) -> str:
    left = _of_the_batch(parts) - excess
    how = (
        f" of at most {left / _of_the_batch(parts):.0%} of this size"
        if excess > 0 and left > 0
        else ""
    )
    return f"feed smaller batches{how} and merge their gradients"


def _state(graph: LoweredGraph) -> Counter[str]:
    context, parts = graph.context, Counter[str]()

    def name_of(variable: Variable) -> str:
        if variable.source and context.variables[variable.source].quantization:
            return _QUANTIZED
        return _STATE.get(variable.kind, "buffers and constants")

    for name, nbytes in graph.state_bytes.items():
        variable = context.members(name)[0] if name in context.buffers else context.variables[name]
        parts[name_of(variable)] += nbytes
    return parts


def _kind_of(allocation: Allocation, saved: Collection[Node]) -> str:
    if allocation.is_scratch:
        return "temporaries"
    if allocation.value.target is start_gather:
        return _GATHERED
    if allocation.value in saved:
        return "activations"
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
    what = "scratch" if allocation.is_scratch else node.meta["type"]
    return f"{byte_text(allocation.nbytes)}: {what} of {node.meta['origin'].op}{module}"
