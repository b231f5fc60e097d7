from __future__ import annotations

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph._ir.body import SKIP, WEIGHT, Phase, Table, in_update
from stepgraph._ir.nodes import Info, Role, annotate, tensor_type
from stepgraph._ir.ordering import ancestors, descendants
from stepgraph._ir.types import TensorType
from stepgraph._ir.variables import UPDATE_COUNT, Kind, Variable
from stepgraph._ops.optim.gradients import accumulate, scale
from stepgraph._rewrite.calls import explaining_calls
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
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
    _provides: ClassVar[str] = "a merge"

    def __post_init__(self) -> None:
        check_count(self, "steps")
        check_flags(self, "avg")

    def rewrite(self, draft: Draft) -> None:
        gradients, signals = draft.gradients, draft._tables[Table.SIGNALS]
        if self.steps == 1:
            return
        _run_earlier_passes_every_time(draft)
        draft._body.every = self.steps
        weight, per_rank = signals.get(WEIGHT), not draft._body.reduced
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
                with draft._emitting(Info(Role.GRADIENT)):
                    gradient = draft.emit(scale, gradient, weight)
            variable = draft._shaped_like(name, f"{name}@merged", Kind.WINDOW, per_rank=per_rank)
            merged = _add_up(draft, variable, gradient)
            draft._set_gradient(name, draft.emit(scale, merged, mean) if self.avg else merged)


def _add_up(draft: Draft, variable: Variable, value: Node | int) -> Node:
    """Add `value` to a new variable on every run, and clear it after each update."""
    draft._declare(variable)
    with draft._emitting(Info(Role.GRADIENT, name=variable.name)):
        total = draft.emit(accumulate, value, draft.read(variable.name))
    draft._assign(Table.WRITES, variable.name, total)
    zeros = draft.emit(aten.zeros.default, variable.type.shape, dtype=tensor_type(total).dtype)
    draft._assign(Table.ALWAYS, variable.name, zeros)
    return total


def _run_earlier_passes_every_time(draft: Draft) -> None:
    """Move what gradient passes have put in the update so far into the step."""
    tables = draft._tables
    skipped = tables[Table.SIGNALS].get(SKIP)
    stays = descendants([skipped]) if skipped else set()
    moved = {
        (table, name): value
        for table in (Table.UPDATES, Table.ALWAYS)
        for name, value in tables[table].items()
        if value not in stays and name != UPDATE_COUNT
    }
    weight = [tables[Table.SIGNALS][WEIGHT]] if WEIGHT in tables[Table.SIGNALS] else []
    for node in ancestors([*draft.gradients.values(), *moved.values(), *weight]):
        if in_update(node):
            annotate(node, role=Role.GRADIENT)
    for (table, name), value in moved.items():
        del tables[table][name]
        tables[Table.WRITES][name] = value
        if table is Table.UPDATES and draft._variable(name).kind is not Kind.COPY:
            # A skip drops the whole window, so this state goes back to what the window began with.
            kept = draft.add_state(f"{name}@kept", like=name)
            restored = draft.emit(aten.where.self, draft.skipped, kept, value)
            draft._assign(Table.ALWAYS, name, restored)
            draft._assign(Table.ALWAYS, f"{name}@kept", restored)
