"""`torch.autograd.grad` inside the model, as in a gradient penalty: its result as ordinary nodes.

Autograd runs on fakes, one recorded op at a time, and the ops that it calls are recorded in turn.
They are part of the forward, so the program's one backward gives the second derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepgraph._compat.dispatch import TorchDispatchMode
from stepgraph._compat.recording import outside_transforms
from stepgraph._frontend.tracer.fakes import CPU, map_tensors, spelling, tensors_in
from stepgraph._frontend.tracer.python.questions import Question
from stepgraph._frontend.tracer.python.source import refusal
from stepgraph._frontend.tracer.recording import facts, gradient_targets, result_of
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.nodes import is_item, item_index, operand, reads_only_type
from stepgraph._ir.op import arguments, is_random, op_name
from stepgraph._ir.ordering import reachable
from stepgraph._ops.custom_gradient import custom_gradient

from .across_rows import filled, refilled

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

    from .selections import Selections

aten = torch.ops.aten
_NORMS_BACKWARDS = aten.native_layer_norm_backward.default, aten.native_batch_norm_backward.default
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
    given = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs
    if is_grads_batched:

        def of_one(*seeds: Tensor) -> dict[int, Tensor]:
            unused = allow_unused, False, materialize_grads
            found = grad(recorder, outputs, inputs, seeds, create_graph, *unused)
            return {index: x for index, x in enumerate(found) if x is not None}

        return tuple(map(torch.vmap(of_one)(*given).get, range(len(inputs))))
    with recorder.working():
        ends, starts = ([recorder.read(x) for x in side] for side in (outputs, inputs))
    path = reachable(ends, _differentiated_inputs) & reachable(starts, lambda node: node.users)
    cotangents: dict[Node, Cotangents] = {node: {} for node in path}
    rows = recorder.selections

    def outside_copies(cotangent: Tensor) -> Tensor:
        """The model's own code treats the copies in a selection as rows, but they do not count."""
        with rows.rewriting():
            return filled(rows, cotangent, 0)

    def add(node: Node, position: int, cotangent: Tensor) -> None:
        earlier = cotangents[node].get(position)
        cotangents[node][position] = cotangent if earlier is None else earlier + cotangent

    with torch.set_grad_enabled(create_graph):
        for node, y, seed in zip(ends, outputs, given or [None] * len(ends), strict=True):
            if node in path:
                add(node, 0, outside_copies(torch.ones_like(y) if seed is None else seed))
        for node in sorted(path, key=lambda node: -facts(node).position):
            constants = _statistics(node)
            wrt = [n for n in _differentiated_inputs(node) if n in path and n not in constants]
            if wrt and cotangents[node] and is_item(node):
                add(operand(node), item_index(node), cotangents[node][0])
            elif wrt and cotangents[node]:
                if custom := facts(node).backward:
                    pulled = [(n, outside_copies(x)) for n, x in custom(cotangents[node])]
                else:
                    pulled = _pulled_back(recorder, node, wrt, cotangents[node])
                if constants:
                    _refuse_gradients_of([found for _, found in pulled], recorder)
                for source, found in pulled:
                    if source in path:
                        add(source, 0, found)
        gradients = [cotangents.get(node, {}).get(0) for node in starts]
        with rows.rewriting():
            gradients = [None if g is None else refilled(rows, g) for g in gradients]
        if not (allow_unused or materialize_grads) and any(g is None for g in gradients):
            raise RuntimeError("the outputs do not depend on one of the differentiated tensors")
        return tuple(
            torch.zeros_like(x) if g is None and materialize_grads else g
            for x, g in zip(inputs, gradients, strict=True)
        )


def backward(recorder: Recorder, outputs: Any, *_: Any, inputs: Any = None, **options: Any) -> None:
    """Into the `.grad` of other tensors than the weights, as for an adversarial example."""
    outputs, inputs = map(tensors_in, (outputs, inputs))
    if not inputs or any(isinstance(x, torch.nn.Parameter) for x in inputs):
        with recorder.working():
            fix = "a program has one backward: take the derivative with torch.autograd.grad"
            raise refusal("calls backward itself", fix)
    seeds = options.get("gradient", options.get("grad_tensors"))
    found = grad(recorder, outputs, inputs, seeds, bool(options.get("create_graph")), True)
    for x, new in zip(inputs, found, strict=True):
        x.grad = new if x.grad is None else x.grad if new is None else x.grad + new


class Duals:
    """`torch.autograd.forward_ad`. A backward is linear in its seed; its own gives a tangent."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._made: list[tuple[Tensor, Tensor]] = []

    def make(self, primal: Tensor, tangent: Tensor) -> Tensor:
        dual = primal.clone().requires_grad_()
        self._made.append((dual, tangent))
        return dual

    def tangent_of(self, y: Tensor) -> Tensor | None:
        if not self._made or not y.is_floating_point():
            return None
        seed = torch.zeros_like(y).requires_grad_()
        duals, tangents = zip(*self._made, strict=True)
        found = grad(self._recorder, [y], duals, [seed], True, True)
        used = [(x, tangent) for x, tangent in zip(found, tangents, strict=True) if x is not None]
        ends, seeds = ([pair[side] for pair in used] for side in (0, 1))
        return grad(self._recorder, ends, [seed], seeds, torch.is_grad_enabled(), True)[0]

    def end_level(self, original: Callable[..., None], **options: Any) -> None:
        self._made.clear()
        original(**options)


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
    recorder: Recorder, node: Node, wrt: list[Node], cotangents: Mapping[int, Tensor]
) -> list[tuple[Node, Tensor]]:
    """The gradients of the inputs `wrt` of one node."""

    def tensor_of(source: Node) -> Tensor:
        with recorder.working(), outside_transforms():
            return recorder.fresh(result_of(source), source, facts(source).flows)

    if node.target is aten.native_dropout.default:  # with the mask that it drew
        keep = 1 - float(node.args[1])  # type: ignore[arg-type]
        mask = tensor_of(recorder.recording.item(node, 1))
        return [(wrt[0], cotangents[0] * mask / (keep or 1))]
    if node.target is custom_gradient:  # of a write that autograd does not record
        return [(wrt[0], cotangents[0])]
    if is_random(node):
        recorder.answers.is_first(Question.DRAWS_INSIDE)
        raise refusal(
            f"takes a derivative through {op_name(node.target)}, which draws inside",
            "write that part in plain torch ops, with any dropout outside it",
        )
    # The tensor of the model's that each fake stands for.
    fakes, known = recorder.fakes, dict[int, Tensor]()

    def fake_for(tensor: Tensor, requires_grad: bool = False) -> Tensor:
        with recorder.working(), outside_transforms():
            fake = fakes.like(tensor).requires_grad_(requires_grad)
        known[id(fake)] = tensor
        return fake

    inputs = {n: fake_for(tensor_of(n), n in wrt) for n in node.all_input_nodes}
    seeds = list(map(fake_for, cotangents.values()))
    args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
    # Only the plain form of attention has a second derivative.
    plain = sdpa_kernel(SDPBackend.MATH)
    with outside_transforms(), fakes.faking(), torch.enable_grad(), plain, _Log() as log:
        results = tensors_in(call_op(node.target, args, kwargs, Context(CPU)))
        seeded = [(results[i], s) for i, s in zip(cotangents, seeds, strict=True)]
        seeded = [(y, seed) for y, seed in seeded if y.requires_grad]
        ys, leaves = [y for y, _ in seeded], [inputs[n] for n in wrt]
        if not ys:
            return []
        # With a graph, autograd picks the formulas that can be differentiated again.
        options: dict[str, Any] = {"create_graph": True, "allow_unused": True}
        found = torch.autograd.grad(ys, leaves, [seed for _, seed in seeded], **options)
    # The node already leaves a selection's copies out, and so does its backward.
    rows = recorder.selections
    with rows.rewriting() if rows.involves([*known.values()]) else nullcontext():
        for op, args, kwargs, results in log.calls:
            args, kwargs = map_tensors(lambda x: known[id(x)], (args, kwargs))
            # Autograd detaches the results that it saves, and joins them to its graph again.
            made = args[0] if op is aten.detach.default else op(*args, **kwargs)
            known.update(zip(map(id, tensors_in(results)), tensors_in(made), strict=True))
        pairs = [(n, known[id(x)]) for n, x in zip(wrt, found, strict=True) if x is not None]
        return [(n, _zero_if_empty(rows, x, next(iter(cotangents.values())))) for n, x in pairs]


def _statistics(node: Node) -> set[Node]:
    """Those that it reads, if it is the backward of a layer, batch or instance norm."""
    given = arguments(node) if node.target in _NORMS_BACKWARDS else {}
    return {given[name] for name in ("mean", "rstd", "save_mean", "save_invstd") if name in given}


def _refuse_gradients_of(derivatives: Sequence[Tensor], recorder: Recorder) -> None:
    error = refusal(
        "trains on a second or forward-mode derivative through a norm, whose gradient torch gets "
        "wrong, since it holds the norm's mean and deviation constant",
        "write that norm with mean and var",
    )
    with recorder.working():
        recorder.no_gradient |= dict.fromkeys(map(recorder.read, derivatives), error)


def _zero_if_empty(rows: Selections, gradient: Tensor, cotangent: Tensor) -> Tensor:
    """The ops of an empty selection run on stand-ins, whose gradient must not leave it."""
    kept = {spelling(size) for size in gradient.shape}
    for dim in rows.dims(cotangent.shape):
        if spelling(size := cotangent.shape[dim]) not in kept:
            gradient = torch.where(rows.real(size) > 0, gradient, 0)
    return gradient
