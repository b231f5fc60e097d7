"""The loss on validation data, from a program that only reads the trainer's scope."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NoReturn

import torch
from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.nodes import describe, info, items, operand, tensor_type
from stepgraph._ir.op import dropout_argument, is_random, set_argument
from stepgraph._ir.ordering import ancestors
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import DATA
from stepgraph._ir.progress import progress
from stepgraph._ir.state.variables import Kind
from stepgraph._ir.verifier import verified
from stepgraph._rewrite.program import Program
from stepgraph._runtime.executor import Executor

from ..data import Data
from ..terminal import note

aten = torch.ops.aten


class Validation:
    def __init__(self, path: Path, batch_size: int | None, program: Program) -> None:
        """`program` is the training step, or a forward program that was exported in eval mode."""
        self._program = Program(for_evaluation(program._baseline))
        self._data = Data(path, self._program, batch_size)
        size, rows = self._data.batch_size, self._data.rows
        self._batches = [slice(start, start + size) for start in range(0, rows, size)]
        if (rest := rows % size) and not self._data.takes(rest):
            self._batches.pop()
            note(f"note: validation leaves out its last {rest} rows, which make no usable batch")

    def start(self, trainer: Executor, backend: str) -> None:
        if foreign := [repr(n) for n in self._program.parameters if n not in trainer.scope]:
            cause = f"The validation program has {listing(foreign)}, which the trained one lacks."
            raise StepgraphError(cause, "export both from one model")
        self._exe = Executor(
            self._program, device=trainer.device, backend=backend, scope=trainer.scope
        )

    def loss(self) -> float:
        """The mean over the rows. Collective."""
        exe, batches = self._exe, self._batches
        sums = torch.zeros(2, dtype=torch.float64, device=exe.device)
        starts = range(0, len(batches), exe.data_size)
        gpus = [exe.device] if exe.device.type == "cuda" else []
        # Training draws the same masks with and without validation.
        with torch.random.fork_rng(gpus), progress("validating", len(starts)) as update:
            for done, start in enumerate(starts, 1):
                index = start + exe.data_rank  # all ranks make as many runs, even if in vain
                rows = batches[index % len(batches)]
                (loss,) = exe.run(self._data.batch(rows)).values()
                if index < len(batches):
                    count = len(range(self._data.rows)[rows])
                    sums[0] += loss.sum() * count
                    sums[1] += count
                update(completed=done)
        total, count = all_reduce(sums, exe._mesh, DATA).tolist()
        return float(total / count)


def for_evaluation(baseline: Body) -> Body:
    """Only the loss, with dropout off and batch norm on its running statistics."""
    body, statistics = baseline.copy(), set[Node]()
    loss = _loss_name(body)
    for node in list(body.graph.nodes):
        if name := dropout_argument(node):
            set_argument(node, name, 0.0)
        elif node.target is aten._native_batch_norm_legit_functional.default:
            statistics |= ancestors([operand(node, 3), operand(node, 4)])
            for index, item in items(node).items():
                if index >= 3:  # the new statistics, which a second call of the layer reads
                    item.replace_all_uses_with(operand(node, index))
            node.target = aten._native_batch_norm_legit_no_training.default
            node.args = (*node.args[:5], *node.args[6:])
    needed = ancestors([body.binds(Table.OUTPUTS)[loss]])
    for node in body.graph.nodes:
        if node in needed and node.op == "call_function" and is_random(node):
            _refuse(f"it draws random numbers in {describe(node)}")
    read = {name for name, node in body.placeholders().items() if node in needed}
    for name in sorted(body.assigned() - {info(node).name for node in statistics}):
        variable = body.variables[name]
        if variable.kind is Kind.BUFFER and variable.type.dtype.is_floating_point:
            _refuse(f"it changes the buffer {name!r}")
    of_model = (Kind.PARAMETER, Kind.BUFFER)
    variables = {n: v for n, v in body.variables.items() if n in read or v.kind in of_model}
    body = body.copy(node for node in body.graph.nodes if node in needed)
    return verified(dataclasses.replace(body, variables=variables, loss=loss, every=1))


def _loss_name(body: Body) -> str:
    scalars = [name for name, node in body.model_outputs().items() if not tensor_type(node).shape]
    if found := body.loss or (scalars[0] if len(scalars) == 1 else "loss" * ("loss" in scalars)):
        return found
    cause = "The validation program has no scalar output named 'loss'."
    raise StepgraphError(cause, "return one from the model, or add one with the pass Loss")


def _refuse(why: str) -> NoReturn:
    raise StepgraphError(
        f"What the program computes in eval mode cannot be told from it: {why}.",
        "export the model after model.eval(), and name that file with --validation-program",
    )
