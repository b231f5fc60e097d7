"""Turns a program's checks into one flag each, which the host reads after the run."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.body import SEED, Body, Table
from stepgraph._ir.dispatch import parameters_of
from stepgraph._ir.nodes import Role, describe
from stepgraph._ir.op import Op, Precondition, arguments
from stepgraph._ir.verifier import verified
from stepgraph._rewrite.draft import Draft

PASSED = "@passed"  # an output: whether each entry of Table.CHECKS holds


def with_checks(body: Body, device: torch.device) -> Body:
    """A failed check also makes the gradients NaN, so that every rank skips the update."""
    on_gpu = device.type == "cuda"  # on a CPU, an op's definition refuses such data itself
    if not body.binds(Table.CHECKS) and not (on_gpu and any(map(_precondition, body.graph.nodes))):
        return body
    draft = Draft(body)
    for node in list(draft.step.nodes) if on_gpu else ():
        if precondition := _precondition(node):
            given = {name: arguments(node)[name] for name in parameters_of(precondition.holds)}
            with draft.before(node):
                message = f"{describe(node)} failed: {precondition.otherwise}."
                draft.check(draft.emit(precondition.holds, **given), message)
    with draft.emitting(Role.FORWARD):
        flags = list(draft.table(Table.CHECKS).values())
        draft.outputs[PASSED] = passed = draft.emit(torch.ops.aten.stack.default, flags)
    if seed := draft.table(Table.SIGNALS).get(SEED):
        with draft.before(seed):
            draft.replace(seed, draft.emit(_nan_unless, passed, seed))
    return verified(draft.body)


def _precondition(node: torch.fx.Node) -> Precondition | None:
    return node.target.precondition if isinstance(node.target, Op) else None


def _nan_unless(passed: Tensor, seed: Tensor) -> Tensor:
    return seed.where(passed.all(), torch.nan)
