"""Runs a schedule op by op, under autograd. This is the reference back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from stepgraph._compat.overloads import is_torch_op
from stepgraph._ir.builtin import grad
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import describe, grad_parts, value_inputs
from stepgraph._ir.tape import Tape
from stepgraph._lowering.schedule import Schedule

from .transients import Recipe, recipe_for, recomputed_inputs, saving_recipes, transient_values

_Tapes = dict[Node, Tape]


class Interpreter:
    """Frees each value after its last use, so that it needs no more memory than eager PyTorch."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._grads = {grad_parts(node)[0]: node for node in schedule.nodes if node.target is grad}
        self._results, self._transient = set(schedule.results), transient_values(schedule.nodes)
        last_use = {node: node for node in schedule.nodes}
        last_use |= {used: node for node in schedule.nodes for used in value_inputs(node)}
        self._dead_after: dict[Node, list[Node]] = {node: [] for node in schedule.nodes}
        for used, node in last_use.items():
            if used not in self._results:
                self._dead_after[node].append(used)

    def run(self, inputs: Mapping[str, Tensor], context: Context) -> dict[str, Tensor]:
        """Returns the fetches, and assigns to the state among `inputs` once all nodes have run."""
        schedule, tapes, recipes = self.schedule, _Tapes(), dict[Node, Recipe]()
        borrowed = {StorageWeakRef(tensor.untyped_storage()) for tensor in inputs.values()}

        def owned(value: Any) -> Any:
            # A result that is a view of a feed or of state would change when they do.
            return value.clone() if StorageWeakRef(value.untyped_storage()) in borrowed else value

        values: dict[Node, Any] = {node: inputs[name] for node, name in schedule.inputs.items()}
        results = {node: owned(values[node]) for node in schedule.inputs if node in self._results}
        for node in schedule.nodes:
            if node in self._transient:
                recipes[node] = recipe_for(node, values, recipes, context)
            lent = recomputed_inputs(self._grads[node], values) if node in self._grads else {}
            try:
                with saving_recipes(node, values, recipes | lent if lent else recipes):
                    values[node] = self.evaluate(node, values, tapes, context)
            except (IndexError, ValueError, RuntimeError) as error:
                blame_the_data(node, error)
                raise
            if node in self._results:
                results[node] = owned(values[node])
            for dead in self._dead_after[node]:
                del values[dead]
        _commit(schedule, results, inputs)
        return {name: results[node] for name, node in schedule.fetches.items()}

    def evaluate(self, node: Node, values: dict[Node, Any], tapes: _Tapes, context: Context) -> Any:
        if node.target is grad:
            forward, cotangents, _ = grad_parts(node)
            return tapes.pop(forward).backward([values[c] if c else None for c in cotangents])
        if node not in self._grads:
            return self.call(node, values.__getitem__, context)
        wrt = grad_parts(self._grads[node])[2]
        tape = tapes[node] = Tape()

        def run(attached: list[Tensor]) -> Any:
            given = dict(zip(wrt, attached, strict=True))
            return self.call(node, lambda n: given[n] if n in given else values[n], context)

        return tape.record(run, [values[n] for n in wrt])

    def call(self, node: Node, value_of: Callable[[Node], Any], context: Context) -> Any:
        return call(node, value_of, context)


def blame_the_data(node: Node, error: Exception) -> None:
    """ATen refuses bad values with a bare RuntimeError too; its subclasses mean other trouble."""
    from_aten = type(error) is RuntimeError and is_torch_op(node.target)
    if from_aten or not isinstance(error, RuntimeError):
        cause = f"{describe(node)} failed: {error}"
        raise StepgraphError(cause, "check the values in the feeds") from error


def _commit(
    schedule: Schedule, results: Mapping[Node, Tensor], state: Mapping[str, Tensor]
) -> None:
    for write in schedule.writes:
        value, variable = results[write.value], state[write.name]
        if write.guarded and schedule.skipped:
            otherwise = results[write.otherwise] if write.otherwise else variable
            value = torch.where(results[schedule.skipped], otherwise, value)
        variable.copy_(value)
