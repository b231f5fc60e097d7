"""`torch.autograd.grad` inside the model, as in a gradient penalty: its result as ordinary nodes.

Autograd runs on fakes, one recorded op at a time, and the ops that it calls are recorded in turn.
They are part of the forward, so the program's one backward gives the second derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepgraph._compat.dispatch import TorchDispatchMode
from stepgraph._frontend.tracer.fakes import CPU, map_tensors, tensors_in
from stepgraph._frontend.tracer.python.source import refusal
from stepgraph._frontend.tracer.recording import facts, gradient_targets, result_of
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.nodes import is_item, item_index, operand, reads_only_type
from stepgraph._ir.op import is_random, op_name
from stepgraph._ir.ordering import reachable
from stepgraph._ops.custom_gradient import custom_gradient

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

aten = torch.ops.aten
Cotangents = dict[int, Tensor]  # by the position of the result


def grad(
    recorder: Recorder,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    if is_grads_batched:
        raise refusal("takes a batch of gradients at once", "take them one by one")
    given = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs
    with recorder.working():
        ends, starts = ([recorder.read(x) for x in side] for side in (outputs, inputs))
    path = reachable(ends, _differentiated_inputs) & reachable(starts, lambda node: node.users)
    cotangents: dict[Node, Cotangents] = {node: {} for node in path}

    def add(node: Node, position: int, cotangent: Tensor) -> None:
        earlier = cotangents[node].get(position)
        cotangents[node][position] = cotangent if earlier is None else earlier + cotangent

    with torch.set_grad_enabled(create_graph):
        for node, y, seed in zip(ends, outputs, given or [None] * len(ends), strict=True):
            if node in path:
                add(node, 0, torch.ones_like(y) if seed is None else seed)
        for node in sorted(path, key=lambda node: -facts(node).position):
            wrt = [n for n in _differentiated_inputs(node) if n in path]
            if wrt and cotangents[node] and is_item(node):
                add(operand(node), item_index(node), cotangents[node][0])
            elif wrt and cotangents[node]:
                pulled = _pulled_back(recorder, node, wrt, cotangents[node])
                for source, found in zip(wrt, pulled, strict=True):
                    if found is not None:
                        add(source, 0, found)
        gradients = [cotangents.get(node, {}).get(0) for node in starts]
        if not (allow_unused or materialize_grads) and any(g is None for g in gradients):
            raise RuntimeError("the outputs do not depend on one of the differentiated tensors")
        return tuple(
            torch.zeros_like(x) if g is None and materialize_grads else g
            for x, g in zip(inputs, gradients, strict=True)
        )


def _differentiated_inputs(node: Node) -> list[Node]:
    is_cut = not facts(node).tracked or reads_only_type(node.target)
    return [] if is_cut else gradient_targets(node)


class _Log(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        if tensors_in(results):
            self.calls.append((op, args, kwargs or {}, results))
        return results


def _pulled_back(
    recorder: Recorder, node: Node, wrt: list[Node], cotangents: Cotangents
) -> Sequence[Tensor | None]:
    """The gradients of the inputs `wrt` of one node."""

    def tensor_of(source: Node) -> Tensor:
        with recorder.working():
            return recorder.fresh(result_of(source), source, facts(source).flows)

    if node.target is aten.native_dropout.default:  # with the mask that it drew
        keep = 1 - float(node.args[1])  # type: ignore[arg-type]
        return [cotangents[0] * tensor_of(recorder.recording.item(node, 1)) / (keep or 1)]
    if node.target is custom_gradient or is_random(node):
        what = node.args[0] if node.target is custom_gradient else op_name(node.target)
        raise refusal(
            f"takes a derivative through {what}, which has a backward of its own or draws inside",
            "write that part in plain torch ops, with any dropout outside it",
        )
    # The tensor of the model's that each fake stands for.
    fakes, known = recorder.fakes, dict[int, Tensor]()

    def fake_for(tensor: Tensor, requires_grad: bool = False) -> Tensor:
        with recorder.working():
            fake = fakes.like(tensor).requires_grad_(requires_grad)
        known[id(fake)] = tensor
        return fake

    inputs = {n: fake_for(tensor_of(n), n in wrt) for n in node.all_input_nodes}
    seeds = list(map(fake_for, cotangents.values()))
    args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
    # Only the plain form of attention has a second derivative.
    with fakes.faking(), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), _Log() as log:
        results = tensors_in(call_op(node.target, args, kwargs, Context(CPU)))
        seeded = [(results[i], s) for i, s in zip(cotangents, seeds, strict=True)]
        seeded = [(y, seed) for y, seed in seeded if y.requires_grad]
        ys, leaves = [y for y, _ in seeded], [inputs[n] for n in wrt]
        if not ys:
            return [None] * len(wrt)
        # With a graph, autograd picks the formulas that can be differentiated again.
        options: dict[str, Any] = {"create_graph": True, "allow_unused": True}
        found = torch.autograd.grad(ys, leaves, [seed for _, seed in seeded], **options)
    for op, args, kwargs, results in log.calls:
        args, kwargs = map_tensors(lambda x: known[id(x)], (args, kwargs))
        # Autograd detaches the results that it saves, and joins them to its graph again.
        made = args[0] if op is aten.detach.default else op(*args, **kwargs)
        known.update(zip(map(id, tensors_in(results)), tensors_in(made), strict=True))
    return [None if x is None else known[id(x)] for x in found]
