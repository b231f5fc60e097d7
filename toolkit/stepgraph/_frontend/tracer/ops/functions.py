"""Keeps a custom autograd Function: its forward as ordinary nodes, its backward as steps."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._compat.custom_gradients import Function
from stepgraph._frontend.tracer.fakes import Result
from stepgraph._frontend.tracer.python.source import current_line, refusal
from stepgraph._frontend.tracer.recording import carries_gradient, facts, has_gradients, result_of
from stepgraph._ir.builtin import cast
from stepgraph._ir.nodes import Info, is_item, operand
from stepgraph._ir.op import op_name
from stepgraph._ir.ordering import inputs_first
from stepgraph._ops.custom_gradient import custom_gradient
from stepgraph._ops.steps import step_name

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder


HOOK_FIX = "change the gradient in an autograd Function, which is kept, or in a pass"


class _Context:
    """Stands in for autograd's `ctx`."""

    def __init__(self, args: Sequence[Any]) -> None:
        # Which inputs need a gradient is decided later, by Backward.
        self.needs_input_grad = tuple(map(_differentiable, args))
        self.saved_tensors: tuple[Any, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._without_gradient: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._without_gradient = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Programs have no forward-mode derivatives."""

    def set_materialize_grads(self, value: bool) -> None:
        """An output that nothing uses always gets a gradient of zeros."""


def apply(recorder: Recorder, function: Function, *args: Any, **kwargs: Any) -> Any:
    with recorder.working():
        if kwargs or function.setup_context:
            ctx_slot = () if function.setup_context else (None,)
            bound = inspect.signature(function.forward).bind(*ctx_slot, *args, **kwargs)
            if function.setup_context:
                bound.apply_defaults()
            args = bound.args[len(ctx_slot) :]
        before = {i: recorder.read(x) for i, x in enumerate(args) if _differentiable(x)}
    ctx = _Context(args)
    with torch.no_grad():
        if function.setup_context:
            result = function.forward(*args)
            function.setup_context(ctx, args, result)
        else:
            result = function.forward(ctx, *args)
    outputs = list(result) if isinstance(result, tuple) else [result]
    inputs = {i: node for i, node in before.items() if facts(node).tracked and facts(node).flows}
    if torch.is_grad_enabled() and inputs:
        outputs = _attach(recorder, function, ctx, args, inputs, outputs)
    else:
        with recorder.working():
            outputs = [_cut(recorder, x, ctx) for x in outputs]
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def register_hook(recorder: Recorder, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    """The hook becomes the backward of a Function, through which all later ops read the tensor."""

    def refuse(what: str, fix: str = HOOK_FIX) -> NoReturn:
        with recorder.working():
            raise refusal(what, fix, line)

    def backward(ctx: Any, gradient: Tensor) -> Any:
        if (changed := hook(gradient)) is None:
            fix = "take it out, and fetch a module's gradient by its name"
            refuse("has a hook that only looks at a gradient, and a program runs no Python", fix)
        return changed

    with recorder.working():
        node, value, line = recorder.read(tensor), recorder.value(tensor), current_line()
    is_hooked = is_item(node) and operand(node).target is custom_gradient
    if node.op == "placeholder" or is_hooked or any(map(carries_gradient, node.users)):
        refuse("registers a hook on a gradient of a parameter, or of a tensor that is in use")
    hooked = apply(recorder, Function("a hook", lambda _, x: x, None, backward), tensor)
    with recorder.working():
        value.node = recorder.read(hooked)
    return SimpleNamespace(remove=lambda: refuse("removes a hook on a gradient"))


def _differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and has_gradients(value.dtype)


def _among(tensor: Any, tensors: Sequence[Any]) -> bool:
    return any(tensor is other for other in tensors)


def _cut(recorder: Recorder, output: Any, ctx: _Context) -> Any:
    """An output through which no gradient flows, even if it is one of the inputs."""
    is_new = _differentiable(output) and not _among(output, ctx._dirty)
    return recorder.alias(output, tracked=False) if is_new else output


def _attach(
    recorder: Recorder,
    function: Function,
    ctx: _Context,
    args: Sequence[Any],
    inputs: dict[int, Node],
    outputs: list[Any],
) -> list[Any]:
    recording = recorder.recording
    live = [i for i, x in enumerate(outputs) if _differentiable(x)]
    live = [i for i in live if not _among(outputs[i], ctx._without_gradient)]
    with recorder.working():
        values = [recording.detached(recorder.read(outputs[i])) for i in live]
        attached = [_cut(recorder, x, ctx) for x in outputs]
    if not live:
        return attached
    start = recording.mark()
    with recorder.memory.writing_only_new_tensors(f"{function.name}, whose backward"):
        cotangents, gradients = _trace_backward(recorder, function, ctx, args, outputs, live)
    gradients = {i: node for i, node in gradients.items() if i in inputs}
    if not gradients:
        return attached
    with recorder.working():
        saved, steps, registers = _as_steps(function, start, cotangents, list(gradients.values()))
        saved = [recording.detached(node) for node in saved]
        operands = (function.name, values, [inputs[i] for i in gradients], saved, steps, registers)
        node = recording.add(custom_gradient, operands, {}, [result_of(v) for v in values], True)
        requires_grad = any(args[i].requires_grad for i in gradients)
        for index, position in enumerate(live):
            output, new = outputs[position], recording.item(node, index)
            if _among(output, ctx._dirty):
                recorder.memory.write(recorder.value(output), new, tracked=True)
            else:
                layout = Result(output.dtype, tuple(output.shape), output.stride())
                attached[position] = recorder.fresh(layout, new, requires_grad)
        facts(node).backward = functools.partial(
            _call_backward, function, ctx, inputs, outputs, {i: attached[i] for i in live}
        )
        # Eager's backward would see a later write, or fail because of it.
        for tensor in (*ctx.saved_tensors, *vars(ctx).values()):
            if isinstance(tensor, Tensor):
                lock = f"that {function.name} has saved for its backward"
                recorder.value(tensor).base.locked = lock
    return attached


def _call_backward(
    function: Function,
    ctx: _Context,
    inputs: Mapping[int, Node],
    outputs: list[Any],
    live: Mapping[int, Tensor],
    cotangents: Mapping[int, Tensor],
) -> list[tuple[Node, Tensor]]:
    """For a derivative inside the model. The results that it has saved carry a gradient too."""
    attached, ctx = {id(outputs[i]): made for i, made in live.items()}, copy.copy(ctx)
    ctx.saved_tensors = tuple(attached.get(id(x), x) for x in ctx.saved_tensors)
    vars(ctx).update({name: attached.get(id(x), x) for name, x in vars(ctx).items()})
    seeded = {list(live)[index]: x for index, x in cotangents.items()}
    zeros = (torch.zeros_like(x) if isinstance(x, Tensor) else None for x in outputs)
    found = function.backward(ctx, *(seeded.get(i, zero) for i, zero in enumerate(zeros)))
    found = found if isinstance(found, tuple | list) else (found,)
    return [(node, found[i]) for i, node in inputs.items() if found[i] is not None]


def _trace_backward(
    recorder: Recorder,
    function: Function,
    ctx: _Context,
    args: Sequence[Any],
    outputs: list[Any],
    live: list[int],
) -> tuple[list[Node], dict[int, Node]]:
    """Placeholders for the gradients of the outputs `live`; the inputs' gradients by position."""
    given = [
        torch.zeros(x.shape, dtype=x.dtype) if isinstance(x, Tensor) else None for x in outputs
    ]
    cotangents = []
    with recorder.working():
        for position in live:
            like = recorder.fakes.tensor(outputs[position].dtype, outputs[position].shape)
            cotangents.append(recorder.recording.input(f"the gradient of {function.name}", like))
            given[position] = recorder.fresh(result_of(cotangents[-1]), cotangents[-1])
    try:
        with torch.no_grad():
            found = function.backward(ctx, *given)
    except NotImplementedError:
        if any(x.requires_grad for x in args if isinstance(x, Tensor)):
            raise
        return cotangents, {}
    found = found if isinstance(found, tuple | list) else (found,)
    if len(found) < len(args):
        raise refusal(
            f"uses {function.name}, whose backward gives {len(found)} gradients "
            f"for {len(args)} inputs",
            "return one for each input, None where there is none",
        )
    with recorder.working():
        pairs = enumerate(found[: len(args)])
        return cotangents, {i: recorder.read(x) for i, x in pairs if isinstance(x, Tensor)}


def _as_steps(
    function: Function, start: int, cotangents: list[Node], gradients: list[Node]
) -> tuple[list[Node], list[Any], list[str]]:
    """The nodes recorded since `start` as steps, with the earlier nodes that they read."""

    def is_step(node: Node) -> bool:
        return node.op == "call_function" and facts(node).position > start

    needed = inputs_first(gradients, lambda node: node.all_input_nodes if is_step(node) else ())
    saved = [node for node in needed if not is_step(node) and node not in cotangents]
    registers = {node: f"%{index}" for index, node in enumerate([*saved, *cotangents])}
    steps: list[Any] = []

    def add(node: Node, name: str, args: Any, kwargs: Any) -> None:
        args, keywords = map_arg((list(args), list(map(list, kwargs.items()))), registers.get)
        registers[node] = f"%{len(saved) + len(cotangents) + len(steps)}"
        steps.append([name, args, keywords])

    for node in needed:
        if is_step(node):
            add(node, _spelled(function, node.target, facts(node).info), node.args, node.kwargs)
        elif result_of(node).dtype.is_floating_point and node not in gradients:
            add(node, cast.name, (node, result_of(node).dtype), {})  # Amp may have retyped it
    return saved, steps, [registers[node] for node in gradients]


def _spelled(function: Function, op: Any, about: Info) -> str:
    name = step_name(op)
    if name is None:
        raise refusal(
            f"uses {function.name}, whose backward calls {op_name(op)}; only ATen ops that draw "
            "no random numbers can be kept there",
            "draw in the forward and save the result, or write the backward in other ops",
            about.source,
        )
    return name
