"""`torch.cond`: the program computes both sides, and keeps the results of one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._compat.dispatch import tree_map
from stepgraph._frontend.tracer.fakes import Result
from stepgraph._frontend.tracer.python.source import refusal
from stepgraph._frontend.tracer.recording import (
    Recording,
    carries_gradient,
    facts,
    gradient_targets,
)

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

aten = torch.ops.aten
Side = Callable[..., Any]


def cond(recorder: Recorder | None, pred: Any, true_fn: Side, false_fn: Side, operands: Any) -> Any:
    """Without a recorder the model really runs, and takes one side."""
    if recorder is None or not isinstance(pred, Tensor):
        return (true_fn if pred else false_fn)(*operands)
    flag = pred.reshape(()).bool()

    def either(a: Any, b: Any) -> Any:
        are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
        if are_tensors and a.dtype == b.dtype and a.shape == b.shape:
            return torch.where(flag, a, b)
        if are_tensors or a is not b:
            raise refusal(
                "calls torch.cond with sides that give numbers, or other shapes or dtypes",
                "return tensors of one shape and dtype from both",
            )
        return a

    sides = ((flag, true_fn), (~flag, false_fn))
    return tree_map(either, *(_side(recorder, *side, operands) for side in sides))


def _side(recorder: Recorder, taken: Tensor, side: Side, operands: Sequence[Any]) -> Any:
    """A side that is not taken may give NaN, so its gradients and its checks must not get out."""
    recording, earlier = recorder.recording, set(recorder.checks)
    first, start = len(recording.nodes), recording.mark()
    with recorder.memory.writing_only_new_tensors("torch.cond, one side of which"):
        results = side(*operands)
    with recorder.working():
        flag = recorder.read(taken)
        for gate in gated(recording, recording.nodes[first:], flag):
            facts(gate).position = start + 0.75
        for key in [key for key in recorder.checks if key not in earlier]:
            holds, message = recorder.checks[key]
            recorder.checks[key] = recording.emit(aten.ge.Tensor, holds, flag), message
    return results


def gated(recording: Recording, side: Iterable[Node], taken: Node) -> Iterable[Node]:
    """Lets gradients leave these nodes only if the flag is set. Returns the nodes that it adds."""
    inside, gates = dict.fromkeys(side), dict[Node, Node]()
    for node in filter(carries_gradient, inside):
        for x in gradient_targets(node):
            if x not in inside and isinstance(facts(x).result, Result):
                if x not in gates:
                    gates[x] = recording.emit(aten.where.self, taken, x, recording.detached(x))
                node.replace_input_with(x, gates[x])
    return gates.values()
