from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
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
    StepgraphError,
    Table,
    TensorType,
    Variable,
    ancestors,
    annotate,
    descendants,
    gradient_name,
    in_update,
    tensor_type,
)
from stepgraph.ops import accumulate, scale
from stepgraph.passes._autodiff.weighting import count_signal, part_name
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count, check_flags

aten = torch.ops.aten
MERGED_WEIGHT = "@merged_weight"


@explaining_calls
@dataclass(frozen=True)
class GradientMerge(Pass):
    """Accumulate the gradients of several runs in fp32. Later passes act once, on the last run.

    Passes that came before this one go on acting on every run. `Executor.flush` applies a partial
    window, as the mean of the runs that it has.

    Args:
        steps: How many runs make one update.
        avg: Take their mean, weighted if Backward has a weight, and not their sum.

    Example:
        >>> exe = sg.Executor(forward.apply(P.Backward(), P.GradientMerge(2), P.Sgd(0.1)))
        >>> losses = [exe.run(batch)["loss"] for _ in range(4)]
        >>> exe.scope["@step"].item()
        2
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
        counts = list(_counts(signals))
        parts = [_parts(draft, mean) for mean in range(1, len(counts))] if self.avg else []
        _run_earlier_passes_every_time(draft)
        draft.body.every = self.steps
        with draft.emitting(Role.GRADIENT):
            for name, part in (entry for mean in parts for entry in mean.items()):
                gradients[name] = draft.emit(aten.sub.Tensor, gradients[name], part)
        merged, total = self._merge(draft, gradients, counts[0] if counts else signals.get(WEIGHT))
        if WEIGHT in signals and total:
            signals[WEIGHT] = total
        for mean, own in enumerate(parts, 1):
            for name, more in self._merge(draft, own, counts[mean], mean)[0].items():
                merged[name] = draft.emit(aten.add.Tensor, merged[name], more)
        gradients.update(merged)
        _merge_reached(draft)

    def _merge(
        self, draft: Draft, gradients: Mapping[str, Node], weight: Node | None, mean: int = 0
    ) -> tuple[dict[str, Node], Node | None]:
        """The merged gradients of one of the loss's means, and the sum of the weights."""
        total, merged = None, {}

        def declare(sums: Variable) -> None:
            draft.declare(sums if draft.body.reduced else sums.as_partial())

        if self.avg or weight:
            # Counted on the device, so that a flush divides by the runs that there really were.
            scalar = TensorType(torch.float32, ())
            count = f"{MERGED_WEIGHT}{mean or ''}"
            declare(Variable(count, scalar, Kind.WINDOW))
            total = _add_up(draft, count, weight or 1)
        if self.avg:
            # A rank that counted nothing has a zero sum, and must not poison the other ranks.
            some = draft.emit(aten.clamp_min.default, total, torch.finfo(torch.float32).tiny)
            inverse = annotate(draft.emit(aten.reciprocal.default, some), name="@mean")
        for name, gradient in gradients.items():
            if weight and self.avg:
                with draft.emitting(Role.GRADIENT):
                    gradient = draft.emit(scale, gradient, weight)
            sums = part_name(name, mean) if mean else f"{name}@merged"
            if not mean:
                declare(draft.variable_like(name, sums, Kind.WINDOW))
            summed = _add_up(draft, sums, gradient)
            merged[name] = draft.emit(scale, summed, inverse) if self.avg else summed
        return merged, total


def _merge_reached(draft: Draft) -> None:
    """A parameter has a gradient if any run of the window gave it one."""
    if reached := draft.table(Table.REACHED):
        with draft.emitting(Role.GRADIENT):
            ones = draft.cast(next(iter(reached.values())), torch.float32)
        runs = Variable("@reached", tensor_type(ones), Kind.WINDOW)
        draft.declare(runs if draft.body.reduced else runs.as_partial())
        ever = draft.emit(aten.gt.Scalar, _add_up(draft, runs.name, ones), 0)
        reached.update(dict.fromkeys(reached, ever))


def _counts(signals: Mapping[str, Node]) -> Iterator[Node]:
    """Those of the loss's means, if Backward has weighted the ranks by them."""
    names = map(count_signal, itertools.count())
    return (signals[name] for name in itertools.takewhile(signals.__contains__, names))


def _parts(draft: Draft, mean: int) -> dict[str, Node]:
    """What one of the loss's further means adds to each gradient."""
    names = {name: gradient_name(part_name(name, mean)) for name in draft.gradients}
    parts = {name: draft.outputs[part] for name, part in names.items() if part in draft.outputs}
    cause = "The loss has means over several counts, which it must add up apart"
    otherwise = ", or name one count with weight="
    if not parts:
        raise StepgraphError(f"{cause}.", f"pass Backward(weight='auto', merged=True){otherwise}")
    if any(map(in_update, draft.gradients.values())):
        fix = f"move GradientMerge before the other gradient passes{otherwise}"
        raise StepgraphError(f"{cause}, but an earlier pass works on their sum.", fix)
    return parts


def _add_up(draft: Draft, name: str, value: Node | int) -> Node:
    """Add `value` to a variable on every run, and clear that after each update."""
    with draft.emitting(Info(Role.GRADIENT, name=name)):
        total = draft.emit(accumulate, value, draft.read(name))
    draft.assign(name, total, table=Table.WRITES)
    zeros = draft.emit(aten.zeros.default, tensor_type(total).shape, dtype=tensor_type(total).dtype)
    draft.assign(name, zeros, table=Table.ALWAYS)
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
    reached = draft.table(Table.REACHED).values()
    for node in ancestors([*draft.gradients.values(), *moved.values(), *weight, *reached]):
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
