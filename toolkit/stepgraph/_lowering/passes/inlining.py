"""An elementwise kernel of ours is a pass over memory that its readers' generated code can save."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._compat.inductor import is_generated
from stepgraph._compat.tracing import make_fx
from stepgraph._ir.nodes import items
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import is_tensor, readers, strided_type

# Replaces a call of its kernel by ATen's ops, and says whether it could.
Spelling = Callable[[LoweredGraph, Node], bool]
_S = TypeVar("_S", bound=Spelling)
_SPELLINGS: dict[Any, Spelling] = {}


def spells_out(kernel: Any) -> Callable[[_S], _S]:
    """Decorator: how generated code computes the kernel's first result, by elementwise ops."""
    return lambda function: _SPELLINGS.setdefault(kernel, function)  # type: ignore[return-value]


@lowered_pass
class ComputeInReaders(LoweredPass):
    """Where only generated code reads an elementwise kernel's result, let that code compute it.

    A batch norm's result before a squeeze-and-excitation gate is then neither written nor kept.
    """

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for kernel, spell_out in _SPELLINGS.items():
            for call in graph.calls(kernel):
                y = call if is_tensor(call) else items(call).get(0)
                if y and all(is_generated(reader.target) for reader in readers(y)):
                    count += spell_out(graph, call)
        return f"{count} kernels are computed by their readers" if count else ""


def emit_elementwise(
    graph: LoweredGraph, before: Node, function: Callable[..., Tensor], *operands: Node
) -> Node:
    """The ops that `function` comes to. They must not depend on its operands' sizes."""
    examples = [torch.ones(1, dtype=strided_type(x).dtype, device="cpu") for x in operands]
    *steps, output = make_fx(function)(*examples).graph.nodes
    made = dict(zip(steps, operands, strict=False))
    for step in steps[len(operands) :]:
        args, kwargs = map_arg((step.args, step.kwargs), made.__getitem__)
        made[step] = graph.emit(before, step.target, *args, **kwargs)
    return made[output.args[0]]
