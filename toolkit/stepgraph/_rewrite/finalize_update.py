"""The bookkeeping that every update gets, whichever pass wrote it: the skip and the counters."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

from stepgraph._compat.graphs import is_erased
from stepgraph._ir.body import SKIP, Table
from stepgraph._ir.builtin import any_nonfinite, cast, keep_finite
from stepgraph._ir.nodes import Info, Role, info, is_float, is_item, operand
from stepgraph._ir.op import Op
from stepgraph._ir.state.variables import GRAD_NORM, SKIPPED, UPDATE_COUNT, Kind, Variable
from stepgraph._ir.types import TensorType

from .draft import Draft, norm_arguments

aten = torch.ops.aten


def finalize_update(draft: Draft) -> None:
    """Bring the bookkeeping up to date with what a pass has just done."""
    table, body = draft.table, draft.body
    if not table(Table.GRADIENTS) or not (table(Table.UPDATES) or SKIP in table(Table.SIGNALS)):
        return
    # Passes ask whether the update is skipped before later passes have finished the gradients.
    skipped = draft.skipped
    if skipped.target is any_nonfinite:
        skipped.args = norm_arguments(draft)
    wants_counters = body.trains() or UPDATE_COUNT in body.variables
    if wants_counters and SKIPPED not in body.variables:
        with draft.emitting(Role.UPDATE):
            _add_counters(draft)
        _guard_buffers(draft)
    if body.trains() and GRAD_NORM not in body.variables:
        with draft.emitting(Role.UPDATE):
            draft.gradient_norm()


def keep_overflows(draft: Draft, before: Mapping[str, Node]) -> None:
    """Pass on each gradient's non-finite elements. Our own ops do; a clamp or a sign does not.

    The loss scale would then never fall, and updates would be made from overflowed gradients.
    """
    gradients = draft.table(Table.GRADIENTS)
    for name, new in gradients.items():
        old, maker = before.get(name, new), operand(new) if is_item(new) else new
        is_ours = isinstance(maker.target, Op) and maker.target is not cast
        if old is new or is_erased(old) or is_ours or draft.type_of(new) != draft.type_of(old):
            continue
        with draft.emitting(Info(info(new).role if "info" in new.meta else Role.UPDATE)):
            finite = draft.emit(aten.isfinite.default, old)
            gradients[name] = draft.emit(aten.where.self, finite, new, old)


def _guard_buffers(draft: Draft) -> None:
    """A run writes its buffers before a skip is decided, so they need a guard of their own."""
    loss, writes = draft.outputs.get(draft.body.loss or ""), draft.table(Table.WRITES)
    for name, value in writes.items():
        if loss and is_float(value) and draft.variable(name).kind in (Kind.BUFFER, Kind.PARAMETER):
            with draft.emitting(Role.GRADIENT):
                draft.assign(name, draft.emit(keep_finite, value, draft.placeholder(name), loss))


def _add_counters(draft: Draft) -> None:
    draft.assign(UPDATE_COUNT, draft.emit(aten.add.Tensor, draft.updates_applied, 1))
    draft.declare(Variable(SKIPPED, TensorType(torch.bool, ()), Kind.REPORT))
    draft.assign(SKIPPED, draft.skipped, table=Table.ALWAYS)
