"""An op that writes, as the op that returns the new value, followed by a write."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepgraph._compat.dispatch import by_name
from stepgraph._compat.overloads import (
    OpOverload,
    is_mutable,
    parameters,
    qualified_name,
    result_count,
    written_arguments,
)
from stepgraph._compat.recording import is_fake
from stepgraph._frontend.tracer.fakes import same_shape, tensors_in
from stepgraph._frontend.tracer.memory import Value
from stepgraph._frontend.tracer.python.source import refusal
from stepgraph._ir.op import op_name

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

_PLACEMENT = ("dtype", "layout", "device", "pin_memory")


def run_functionally(recorder: Recorder, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    functional = _functional_form(op)
    if functional is None:
        raise refusal(
            f"calls {op}, which writes into an argument and has no form that does not",
            "use ops that return new tensors",
        )
    if torch.Tag.inplace_view in op.tags:
        return _change_view(recorder, op, functional, *args)
    given = by_name(op, args, kwargs)
    written = [given[name] for name in written_arguments(op)]
    outs = {p.name for p in parameters(op) if p.is_out}
    if not outs and not op_name(op).endswith("_") and not op_name(op).startswith("__i"):
        args, kwargs = _split(functional, given)
    else:
        missing = parameters(functional)[len(args) :]
        needed = {p.name for p in missing if not p.has_default_value()} - kwargs.keys()
        kwargs = {n: x for n, x in given.items() if n in needed or n in kwargs.keys() - outs}
    results, targets = tensors_in(functional(*args, **kwargs)), tensors_in(written)
    # A functional form returns the op's own results first, if it has any besides its arguments.
    own = results[: len(results) - len(targets)]
    for target, new in zip(targets, results[len(own) :], strict=True):
        if target.shape != new.shape and not same_shape(target.shape, new.shape):
            raise refusal(
                f"has {op_name(op)} resize a tensor from {list(target.shape)} to {list(new.shape)}",
                "use the op's result, not out= or the in-place form",
            )
        recorder.write(target, new)
    returned = own or written
    return None if not result_count(op) else returned[0] if len(returned) == 1 else tuple(returned)


def _split(op: OpOverload, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    every = parameters(op)
    args = tuple(given[p.name] for p in every if not p.kwarg_only)
    return args, {p.name: given[p.name] for p in every if p.kwarg_only and p.name in given}


def _change_view(
    recorder: Recorder, op: OpOverload, functional: OpOverload, x: Tensor, *args: Any
) -> Tensor:
    """`unsqueeze_` and its kin make the same Python object stand for a view of what it was."""
    old = recorder.value(x)
    if not is_fake(x) or any(value is old for value in recorder.state.values()):
        raise refusal(f"calls {op_name(op)} on its state", "use the form without the underscore")
    old.tensor = recorder.bind(recorder.fakes.like(x), old)
    old.tensor.requires_grad = x.requires_grad
    view = functional(old.tensor, *args)
    new = recorder.value(view)
    recorder.fakes.give_layout(x, view)
    x.requires_grad = view.requires_grad
    return recorder.bind(x, Value(x, new.node, new.parent, new.view))


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    name = qualified_name(op).partition("::")[2]
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    library = getattr(torch.ops, op.namespace)
    for packet in filter(None, (getattr(library, n, None) for n in (f"{stem}_functional", stem))):
        for overload in (getattr(packet, each) for each in packet.overloads()):
            if not is_mutable(overload) and _parameters(overload) == _parameters(op):
                return overload
    return None


def _parameters(op: OpOverload) -> list[str]:
    kept = (p for p in parameters(op) if not p.is_out)
    return [str(p.type) for p in kept if not (p.kwarg_only and p.name in _PLACEMENT)]
