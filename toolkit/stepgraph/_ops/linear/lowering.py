"""The kernel of `bias_activation`, in a lowered graph."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.nodes import operand
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.passes.inlining import emit_elementwise, spells_out
from stepgraph._lowering.values import strided_type

from . import ACTIVATIONS
from . import cuda as cuda  # it defines the kernel's op

ACTIVATION = torch.ops.stepgraph.bias_activation_forward.default


@meaning(ACTIVATION)
def _activated(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x + bias).contiguous()


@spells_out(ACTIVATION)
def _spell_out(graph: LoweredGraph, call: Node) -> bool:
    def activated(x: Tensor, bias: Tensor) -> Tensor:
        return _activated(x.float(), bias, str(call.args[2])).to(x.dtype)

    if not strided_type(operand(call)).is_contiguous(graph.context.dims):
        return False  # the result would lie otherwise than the kernel's
    call.replace_all_uses_with(emit_elementwise(graph, call, activated, *call.all_input_nodes))
    return True
