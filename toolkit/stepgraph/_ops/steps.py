"""A function of tensors, written down as literals that can be an op's argument.

It is a list of steps `(op, args, keywords)`, in which "%3" stands for a register. The first
registers hold its inputs, and each step fills the next. So a program needs neither the code that it
was traced from nor a new kind of literal, and whatever rewrites dtypes or sizes in arguments
reaches the steps too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepgraph._compat.overloads import is_torch_op, only_computes_tensors, parameters
from stepgraph._ir.builtin import cast
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.evaluation import call_op

from .orthogonalize import orthogonalize

Steps = Sequence[Any]

_OWN_OPS = {"cast": cast, "getitem": operator.getitem, "orthogonalize": orthogonalize}


def step_name(target: Any) -> str | None:
    """How a step spells this op; None if a step cannot call it."""
    if not is_torch_op(target):
        return next((name for name, own in _OWN_OPS.items() if own is target), None)
    is_pure = only_computes_tensors(target) and torch.Tag.nondeterministic_seeded not in target.tags
    reads_file = any(parameter.name == "filename" for parameter in parameters(target))
    allowed = target.namespace == "aten" and is_pure and not reads_file
    return target.__name__ if allowed else None


def check_steps(steps: Steps) -> None:
    for step in steps:
        _step_op(step[0])


def run_steps(
    steps: Steps,
    inputs: Sequence[Any],
    wanted: Sequence[str | None],
    context: Context,
    call: Callable[..., Any] = call_op,
) -> list[Any]:
    """The values of the registers `wanted`. Steps that they do not need are left out."""
    registers = list(inputs)
    live = _needed(steps, wanted, len(registers))
    for name, args, keywords in steps:
        result = None
        if len(registers) in live:
            args, keywords = _filled((args, keywords), registers.__getitem__)
            result = call(_step_op(name), args, dict(keywords), context)
        registers.append(result)
    return _filled(wanted, registers.__getitem__)


def _step_op(name: str) -> Any:
    packet, _, overload = str(name).partition(".")
    found = _OWN_OPS.get(name) or getattr(getattr(torch.ops.aten, packet, None), overload, None)
    if step_name(found) != name:
        cause = f"A stored function calls {name!r}, which is not a functional ATen op."
        raise StepgraphError(cause, "export the program again")
    return found


def _needed(steps: Steps, wanted: Sequence[str | None], first: int) -> set[int]:
    """The registers that the wanted ones are computed from. Step 0 fills register `first`."""
    live: set[int] = set()
    _filled(wanted, live.add)
    for register, step in reversed(list(enumerate(steps, first))):
        if register in live:
            _filled(step, live.add)
    return live


def _filled(argument: Any, lookup: Callable[[int], Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_filled(item, lookup) for item in argument]
    is_register = isinstance(argument, str) and argument.startswith("%")
    return lookup(int(argument[1:])) if is_register else argument
