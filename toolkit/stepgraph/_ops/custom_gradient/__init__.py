"""The op that keeps a custom autograd Function: values, and a backward written down as literals.

The Function's forward is ordinary nodes. Its backward is a list of steps `(op, args, keywords)`, in
which "%3" stands for a register. The registers are the saved tensors, then the gradients of the
values, then the result of each step in turn. So a program needs neither the model's code nor a new
kind of literal, and whatever rewrites dtypes or sizes in arguments reaches the backward too.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from stepgraph._ir.builtin import cast
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.op import op
from stepgraph._ir.types import TensorType

# The steps and gradients of a backward that hands its one gradient on as it is.
STRAIGHT_THROUGH: tuple[list[Any], list[str]] = ([], ["%0"])

_OWN_OPS = {"cast": cast, "getitem": operator.getitem}


def step_name(target: Any) -> str | None:
    """How a step spells this op; None if a step cannot call it."""
    if not isinstance(target, OpOverload):
        return next((name for name, own in _OWN_OPS.items() if own is target), None)
    schema = target._schema
    is_pure = not schema.is_mutable and torch.Tag.nondeterministic_seeded not in target.tags
    computes = schema.returns and all("Tensor" in str(r.type) for r in schema.returns)
    reads_file = any(argument.name == "filename" for argument in schema.arguments)
    allowed = target.namespace == "aten" and is_pure and computes and not reads_file
    return target.__name__ if allowed else None


def _step_op(name: str) -> Any:
    packet, _, overload = str(name).partition(".")
    found = _OWN_OPS.get(name) or getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if step_name(found) != name:
        cause = f"A custom backward calls {name!r}, which is not a functional ATen op."
        raise StepgraphError(cause, "export the program again")
    return found


def _types(
    name: str, values: Sequence[TensorType], inputs: Any, saved: Any, steps: Any, gradients: Any
) -> tuple[TensorType, ...]:
    for step in steps:
        _step_op(step[0])
    return tuple(values)


@op(infer=_types)
def custom_gradient(
    context: Context,
    name: str,
    values: Sequence[Tensor],
    inputs: Sequence[Tensor],
    saved: Sequence[Tensor],
    steps: Sequence[Any],
    gradients: Sequence[str],
) -> tuple[Tensor, ...]:
    """`values` as they are. In the backward, each of `inputs` gets its register in `gradients`."""
    if not any(x.requires_grad for x in inputs):
        return tuple(value.detach() for value in values)
    results: tuple[Tensor, ...] = _Replay.apply((context, values, saved, steps, gradients), *inputs)
    return results


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.context, values, saved, ctx.steps, ctx.gradients = recipe
        ctx.save_for_backward(*(tensor.detach() for tensor in saved))
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        registers: list[Any] = [*ctx.saved_tensors, *cotangents]
        wanted = [
            register if needed else None
            for register, needed in zip(ctx.gradients, ctx.needs_input_grad[1:], strict=True)
        ]
        live = _needed(ctx.steps, wanted, len(registers))
        for name, args, keywords in ctx.steps:
            result = None
            if len(registers) in live:
                args, keywords = _filled((args, keywords), registers.__getitem__)
                result = call_op(_step_op(name), args, dict(keywords), ctx.context)
            registers.append(result)
        return None, *_filled(wanted, registers.__getitem__)


def _needed(steps: Sequence[Any], wanted: Sequence[str | None], first: int) -> set[int]:
    """The registers that the wanted ones are computed from. Step 0 fills register `first`."""
    live: set[int] = set()
    _filled(wanted, live.add)
    for register, step in reversed(list(enumerate(steps, first))):
        if register in live:
            _filled(step, live.add)
    return live


def _filled(argument: Any, lookup: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_filled(item, lookup) for item in argument]
    is_register = isinstance(argument, str) and argument.startswith("%")
    return lookup(int(argument[1:])) if is_register else argument
