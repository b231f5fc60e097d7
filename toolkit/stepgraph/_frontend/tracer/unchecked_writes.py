"""Refuses a write through `.data` that changes a tensor which autograd has saved.

Autograd notices any other such write and fails. After this one it computes the backward from the
new contents, which a functional program cannot do.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._compat.overloads import OpOverload
from stepgraph._compat.recording import memory_of
from stepgraph._ir.nodes import is_item, operand
from stepgraph._ir.op import op_name

from .fakes import Fakes, tensors_in
from .memory import UncheckedWrite
from .python.source import refusal
from .recording import facts, result_of


def check(write: UncheckedWrite, differentiated: set[Node], fakes: Fakes) -> None:
    for node in write.overwritten:
        producer = operand(node) if is_item(node) else node
        for call in (producer, *node.users):
            earlier = call in differentiated and facts(call).position < write.position
            if earlier and isinstance(call.target, OpOverload) and _saves(call, node, fakes):
                raise refusal(
                    f"writes through .data into a tensor that {op_name(call.target)} has saved "
                    "for its backward, which changes the gradients behind autograd's back",
                    "write before the tensor is used, or use a clone of it",
                    write.line,
                )


def _saves(call: Node, node: Node, fakes: Fakes) -> bool:
    """Whether autograd saves `node`, an input or a result of `call`."""
    inputs = {
        n: fakes.tensor(result_of(n).dtype, result_of(n).shape).requires_grad_(facts(n).flows)
        for n in call.all_input_nodes
    }
    args, kwargs = map_arg((call.args, call.kwargs), inputs.__getitem__)
    saved: list[Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: saved[0])
    with fakes.faking(), torch.enable_grad(), hooks:
        results = tensors_in(call.target(*args, **kwargs))  # type: ignore[operator]
    memories = {memory_of(tensor) for tensor in saved}
    candidates = [inputs[node]] if node in inputs else results
    return any(memory_of(tensor) in memories for tensor in candidates)
