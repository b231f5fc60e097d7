from __future__ import annotations

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    SKIP,
    UPDATE_COUNT,
    WEIGHT,
    Draft,
    Info,
    Kind,
    Pass,
    Phase,
    Role,
    Table,
    TensorType,
    Variable,
    ancestors,
    annotate,
    descendants,
    in_update,
    tensor_type,
)
from stepgraph.ops import accumulate, scale
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count, check_flags

aten = torch.ops.aten
MERGED_WEIGHT = "@merged_weight"


@explaining_calls
@dataclass(frozen=True)
class GradientMerge(Pass):
    """Add up the gradients of `steps` runs in fp32. Later passes act once, on the last of them.

    With `avg` they get the mean, weighted if Backward names a weight; otherwise the sum. Passes
    that came before this one go on acting on every run.
    """

    steps: int
    _: KW_ONLY
    avg: bool = True

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.GRADIENT
    requires: ClassVar[tuple[str, ...]] = ("gradients",)
    provides: ClassVar[str] = "a merge"

    def __post_init__(self) -> None:
        check_count(self, "steps")
        check_flags(self, "avg")

    def rewrite(self, draft: Draft) -> None:
        gradients, signals = draft.gradients, draft.table(Table.SIGNALS)
        if self.steps == 1:
            return
        _run_earlier_passes_every_time(draft)
        draft.body.every = self.steps
        weight, per_rank = signals.get(WEIGHT), not draft.body.reduced
        if self.avg or weight:
            # Counted on the device, so that a flush divides by the runs that there really were.
            count = Variable(MERGED_WEIGHT, TensorType(torch.float32, ()), Kind.WINDOW)
            total = _add_up(draft, dataclasses.replace(count, per_rank=per_rank), weight or 1)
            if weight:
                signals[WEIGHT] = total
            if self.avg:
                # A rank that counted nothing has a zero sum, and must not poison the other ranks.
                some = draft.emit(aten.clamp_min.default, total, torch.finfo(torch.float32).tiny)
                mean = annotate(draft.emit(aten.reciprocal.default, some), name="@mean")
        for name, gradient in gradients.items():
            if weight and self.avg:
                with draft.emitting(Role.GRADIENT):
                    gradient = draft.emit(scale, gradient, weight)
            variable = draft.variable_like(name, f"{name}@merged", Kind.WINDOW, per_rank=per_rank)
            merged = _add_up(draft, variable, gradient)
            gradients[name] = draft.emit(scale, merged, mean) if self.avg else merged


def _add_up(draft: Draft, variable: Variable, value: Node | int) -> Node:
    """Add `value` to a new variable on every run, and clear it after each update."""
    draft.declare(variable)
    with draft.emitting(Info(Role.GRADIENT, name=variable.name)):
        total = draft.emit(accumulate, value, draft.read(variable.name))
    draft.assign(variable.name, total, table=Table.WRITES)
    zeros = draft.emit(aten.zeros.default, variable.type.shape, dtype=tensor_type(total).dtype)
    draft.assign(variable.name, zeros, table=Table.ALWAYS)
    return total


def _run_earlier_passes_every_time(draft: Draft) -> None:
    """Move what gradient passes have put in the update so far into the step."""
    skipped = draft.table(Table.SIGNALS).get(SKIP)
    stays = descendants([skipped]) if skipped else set()
    moved = {
        (table, name): value
        for table in (Table.UPDATES, Table.ALWAYS)
        for name, value in draft.table(table).items()
        if value not in stays and name != UPDATE_COUNT
    }
    weight = [draft.table(Table.SIGNALS)[WEIGHT]] if WEIGHT in draft.table(Table.SIGNALS) else []
    for node in ancestors([*draft.gradients.values(), *moved.values(), *weight]):
        if in_update(node):
            annotate(node, role=Role.GRADIENT)
    for (table, name), value in moved.items():
        del draft.table(table)[name]
        draft.table(Table.WRITES)[name] = value
        if table is Table.UPDATES and draft.variable(name).kind is not Kind.COPY:
            # A skip drops the whole window, so this state goes back to what the window began with.
            kept = draft.add_state(f"{name}@kept", like=name)
            restored = draft.emit(aten.where.self, draft.skipped, kept, value)
            draft.assign(name, restored, table=Table.ALWAYS)
            draft.assign(f"{name}@kept", restored, table=Table.ALWAYS)
