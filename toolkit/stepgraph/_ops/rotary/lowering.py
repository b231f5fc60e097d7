"""The rotary kernel in a lowered graph."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.nodes import operand
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import (
    is_kernel_of_ours,
    producer,
    sole_source,
    strided_type,
)

from . import cuda as cuda  # it defines the kernel's ops
from . import rotary

aten, ours = torch.ops.aten, torch.ops.stepgraph


@lowered_pass
class RotateInPlace(LoweredPass):
    """Rotate query and key where they lie, if nothing else reads them there. That saves the copy
    of the values, which lie beside them."""

    stage = Stage.LAUNCHES

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for segment in map(set, graph.segments()):
            for call in [node for node in segment if node.target is ours.rotary.default]:
                x, path = operand(call), sole_source(operand(call))
                if not path or (maker := producer(path[-1])) not in segment:
                    continue
                # A generated kernel would rather compute the value again than have it written.
                is_written = maker.target in (aten.mm.default, aten.addmm.default)
                is_dense = strided_type(x).is_contiguous(graph.context.dims)
                if is_dense and (is_written or is_kernel_of_ours(maker)):
                    call.replace_all_uses_with(x)
                    call.target = ours.rotary_in_place.default
                    count += 1
        return f"{count} rotations write where they read" if count else ""


@meaning(ours.rotary.default)
def _rotated(x: Tensor, cos: Tensor, sin: Tensor, heads: int, backward: bool) -> Tensor:
    # The transpose multiplies each half by the other half's sines.
    sin = -sin.roll(sin.shape[2] // 2, 2) if backward else sin
    return rotary(x, cos, sin, heads)


@meaning(ours.rotary_in_place.default)
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, heads: int, backward: bool) -> None:
    x.copy_(_rotated(x, cos, sin, heads, backward))
