"""Which implementation of an op serves a call, and why the others do not."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from .context import Context

DEFINITION = "plain torch"  # what reports call the definition, where it serves a call itself
KERNEL = "CUDA kernel"
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# While fake tensors on the CPU stand in for those of a device that is not there: its type.
STAND_IN_FOR = contextvars.ContextVar("stand_in_for", default="")

Call = Mapping[str, Any]  # an op's arguments by name, defaults included, and `context`


@functools.cache
def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def apply(function: Callable[..., Any], call: Call) -> Any:
    """Give `function` those of the call's arguments that it names, so that it need not list all.

    One that takes `**keywords` gets them all.
    """
    if any(p.kind is p.VAR_KEYWORD for p in parameters_of(function).values()):
        return function(**call)
    return function(**{name: call[name] for name in parameters_of(function) if name in call})


@dataclass(frozen=True)
class Implementation:
    """A faster way to compute what an op's definition does. See `Op.implementation`."""

    function: Callable[..., Any]
    name: str
    device: str
    dtypes: Collection[torch.dtype]
    unsupported: Callable[..., str | None] | None
    slower: Callable[..., str | None] | None
    priority: int

    def unsupported_reason(self, call: Call) -> str:
        """Why it cannot serve the call; empty if it can."""
        if (device := STAND_IN_FOR.get() or call["context"].device.type) != self.device:
            return f"on the {device.upper()}"
        if others := [dtype for dtype in _float_dtypes(call) if dtype not in self.dtypes]:
            return f"no {self.name} for {others[0]}"
        return (self.unsupported and apply(self.unsupported, call)) or ""

    def refusal(self, call: Call) -> str:
        """Why it cannot serve the call, or should not; empty if it serves."""
        return self.unsupported_reason(call) or (self.slower and apply(self.slower, call)) or ""


@dataclass(frozen=True)
class Choice:
    """It prints as `CUDA kernel`, or as `plain torch (the width 12 is not a multiple of 8)`."""

    implementation: Implementation | None  # None for the definition
    refusals: tuple[str, ...]  # of the implementations that were asked first

    def __str__(self) -> str:
        name = self.implementation.name if self.implementation else DEFINITION
        return f"{name} ({'; '.join(dict.fromkeys(self.refusals))})" if self.refusals else name

    def record(self, context: Context, op: str) -> None:
        """Calls of one op may be served in different ways, and a report shows each way once."""
        earlier = context.kernels[op].split(" | ") if op in context.kernels else []
        context.kernels[op] = " | ".join(dict.fromkeys([*earlier, str(self)]))


def choose(implementations: Iterable[Implementation], call: Call) -> Choice:
    refusals: list[str] = []
    for implementation in implementations:
        if not (refusal := implementation.refusal(call)):
            return Choice(implementation, tuple(refusals))
        refusals.append(refusal)
    return Choice(None, tuple(refusals))


def _float_dtypes(call: Call) -> list[torch.dtype]:
    """Those of its tensors, and those that it names."""
    found: list[Any] = []
    map_aggregate(tuple(call.values()), lambda x: found.append(getattr(x, "dtype", x)))
    return [
        x for x in found if isinstance(x, torch.dtype) and (x.is_floating_point or x.is_complex)
    ]
