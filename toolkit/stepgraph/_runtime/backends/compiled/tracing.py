"""Traces a whole run, backward included, into one graph of low-level ATen ops."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from stepgraph._ir.context import Context
from stepgraph._ir.nodes import value_type
from stepgraph._ir.op import Op
from stepgraph._ir.symbolic import FakeWorld
from stepgraph._runtime.interpreter import Interpreter
from stepgraph._runtime.schedule import Schedule

_results: contextvars.ContextVar[Callable[[], list[Tensor]]] = contextvars.ContextVar("results")


@torch.library.custom_op("stepgraph::direct", mutates_args=())
def direct(inputs: Sequence[Tensor], position: int) -> list[Tensor]:
    """Stands in a trace for the direct op at `position` in the schedule."""
    raise NotImplementedError("traces are cut here, and the real op runs instead")


direct.register_fake(lambda inputs, position: _results.get()())


class _Tracer(Interpreter):
    def __init__(self, schedule: Schedule, world: FakeWorld) -> None:
        super().__init__(schedule)
        self._world = world
        self._position = {node: index for index, node in enumerate(schedule.nodes)}

    def call(self, node: Node, value_of: Callable[[Node], Any], context: Context) -> Any:
        if not (isinstance(node.target, Op) and node.target.direct):
            return super().call(node, value_of, context)
        found = value_type(node)
        types = found if isinstance(found, tuple) else (found,)
        _results.set(lambda: [self._world.tensor(type, context.device) for type in types if type])
        results = direct([value_of(n) for n in node.all_input_nodes], self._position[node])
        return results if isinstance(found, tuple) else results[0]


def trace(
    schedule: Schedule,
    inputs: Mapping[str, Tensor],
    symbols: Sequence[str],
    world: FakeWorld,
    context: Context,
) -> GraphModule:
    """A graph that takes the sizes `symbols`, then the fake `inputs`, and returns the fetches.

    It neither communicates nor changes state: all tensors are fake.
    """
    tracer = _Tracer(schedule, world)

    def run(*arguments: Any) -> list[Tensor]:
        sizes, tensors = arguments[: len(symbols)], arguments[len(symbols) :]
        dims = world.dims | dict(zip(symbols, sizes, strict=True))
        named = dict(zip(inputs, tensors, strict=True))
        return list(tracer.run(named, dataclasses.replace(context, dims=dims)).values())

    with world.mode, enable_python_dispatcher():
        return make_fx(run)(*(world.dims[name] for name in symbols), *inputs.values())
