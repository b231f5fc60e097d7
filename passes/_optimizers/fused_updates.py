"""Replaces the updates of single parameters by ops on the buckets that FuseOptimizer has made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import (
    GRAD_NORM,
    SKIPPED,
    Draft,
    Table,
    annotate,
    arguments,
    dtype_name,
    in_update,
    info,
    table_of,
)
from stepgraph.ops import (
    FUSED,
    Group,
    Settings,
    clip_factor,
    flat_norm,
    flat_update,
    member,
    state_of,
)

from .buckets import BucketPlan
from .own_counts import gathered, is_own
from .updates import Formula, Update

aten = torch.ops.aten


@dataclass(frozen=True)
class _Operands:
    """One bucket's gradients and state."""

    plan: BucketPlan
    gradients: Node
    master: Node
    moments: list[Node]
    copy: Node | None


def fuse_updates(
    draft: Draft,
    updates: Mapping[str, Update],
    buckets: Sequence[tuple[BucketPlan, Node]],
    factor: Node | None,
    max_norm: float | None,
) -> tuple[Node, Node]:
    """Returns the norm of the gradients times `factor`, and whether the update is skipped."""
    kinds: dict[Any, list[_Operands]] = {}
    for plan, gradients in buckets:
        declared = _declare(draft, plan, gradients, updates[plan.members[0]])
        kinds.setdefault(plan.treatment.kind, []).append(declared)
    kept = _keep_old_values(draft, updates)
    after = {"after": kept} if kept else {}
    first = next(iter(updates.values()))
    if len(kinds) == 1 and first.rule:
        norm, skipped = _kernel(draft, updates, kinds.popitem()[1], factor, max_norm, after)
    else:
        norm = draft.emit(flat_norm, [gradients for _, gradients in buckets], factor)
        # It is NaN after an overflow, so that each kernel's own norm makes it skip too.
        clip = draft.emit(clip_factor, norm, max_norm)
        skipped = draft.emit(aten.isnan.default, clip)
        factor = draft.emit(aten.mul.Tensor, factor, clip) if factor else clip
        for alike in kinds.values():
            if updates[alike[0].plan.members[0]].rule:
                _kernel(draft, updates, alike, factor, None, after)
            else:
                for bucket in alike:
                    _formula(draft, updates, bucket, factor, skipped, after)
    for plan, _ in buckets:
        for index, name in enumerate(plan.members):
            _retire(draft, name, updates[name], plan.name, index)
    return annotate(norm, name=GRAD_NORM), annotate(skipped, name=SKIPPED)


def stores(node: Node, name: str) -> bool:
    return table_of(node) is Table.UPDATES and str(node.args[2]) == name


def _declare(draft: Draft, plan: BucketPlan, gradients: Node, update: Update) -> _Operands:
    dtype = plan.treatment.copy_dtype
    master, *moments = (
        plan.declare(
            draft,
            suffix,
            sharded=bool(suffix) or not plan.treatment.whole_master,
            encoding=encoding,
        )
        for suffix, encoding in zip_longest(update.suffixes, plan.treatment.encodings)
    )
    copy = None
    if dtype is not None:
        copy = plan.declare(draft, f"@{dtype_name(dtype)}", sharded=False, dtype=dtype)
    return _Operands(plan, gradients, master, moments, copy)


def _kernel(
    draft: Draft,
    updates: Mapping[str, Update],
    buckets: list[_Operands],
    factor: Node | None,
    max_norm: float | None,
    after: dict[str, Any],
) -> tuple[Node, Node]:
    own = [updates[name] for bucket in buckets for name in bucket.plan.members]
    calls, rule = [arguments(u.how) for u in own if isinstance(u.how, Node)], own[0].rule
    assert rule
    keys = [(_group(given), Settings.of(given)) for given in calls]
    groups = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    options = {flag: calls[0][flag] for flag in rule.flags}
    options |= {"state": own[0].width} if own[0].width != "fp32" else {}
    rows = [settings for _, settings in groups]
    shared = {row._replace(lr_scale=1, weight_decay=0) for row in rows}
    if len(shared) > 1 or any(isinstance(value, Node) for row in rows for value in row):
        options["settings"] = _table(draft, rows)
    else:
        numbers = rows[0].as_arguments().keys() - Group._fields
        options = {key: value for key, value in calls[0].items() if key in numbers} | options
    masters, moments = [b.master for b in buckets], [b.moments for b in buckets]
    copies = [bucket.copy for bucket in buckets]
    norm, skipped, *state = draft.emit_many(
        FUSED[rule],
        *([bucket.gradients for bucket in buckets], masters, moments, copies),
        *(calls[0]["lr"], _steps(draft, own, [given["step"] for given in calls]), factor),
        **options,
        max_norm=max_norm,
        buffers=[bucket.plan.name for bucket in buckets],
        shard=[bucket.plan.treatment.shard_axis for bucket in buckets],
        groups=[list(group) for group, _ in groups],
        group_of=[groups[key] for key in keys],
        **after,
    )
    _assign(draft, state_of(masters, moments, copies), state)
    return norm, skipped


def _steps(draft: Draft, updates: Sequence[Update], steps: Sequence[Node]) -> Node:
    """One count, or one for each parameter, which is -1 if it has no gradient."""
    if not any(update.reached for update in updates):
        return steps[0] if len(set(steps)) == 1 else gathered(draft, steps)
    always = draft.constant(torch.tensor(True))
    flags = gathered(draft, [update.reached or always for update in updates])
    return draft.emit(aten.where.ScalarOther, flags, gathered(draft, steps), -1)


def _group(given: Mapping[str, Any]) -> Group:
    own = {name: given[name] for name in Group._fields if name in given}
    return Group(**{name: value for name, value in own.items() if not isinstance(value, Node)})


def _table(draft: Draft, rows: list[Settings]) -> Node:
    if not any(isinstance(value, Node) for row in rows for value in row):
        return draft.constant(torch.tensor(rows, dtype=torch.float64))
    scalars = {
        value: draft.emit(aten.full.default, [], value, dtype=torch.float64)
        for value in dict.fromkeys(value for row in rows for value in row)
        if not isinstance(value, Node)
    }
    flat = draft.emit(aten.stack.default, [scalars.get(v, v) for row in rows for v in row])
    return draft.emit(aten.reshape.default, flat, [len(rows), -1])


def _formula(
    draft: Draft,
    updates: Mapping[str, Update],
    bucket: _Operands,
    factor: Node,
    skipped: Node,
    after: dict[str, Any],
) -> None:
    formulas = [how for n in bucket.plan.members if isinstance(how := updates[n].how, Formula)]
    formula, columns = formulas[0], zip(*(each.scalars for each in formulas), strict=True)
    scalars = [gathered(draft, own) if is_own(own[0]) else own[0] for own in columns]
    state = draft.emit_many(
        flat_update,
        *(bucket.gradients, bucket.master, bucket.moments, bucket.copy),
        *(factor, skipped, scalars),
        steps=formula.steps,
        results=formula.results,
        buffer=bucket.plan.name,
        shard=bucket.plan.treatment.shard_axis,
        **after,
    )
    _assign(draft, state_of([bucket.master], [bucket.moments], [bucket.copy]), state)


def _assign(draft: Draft, buffers: list[Node], values: list[Node]) -> None:
    for old, new in zip(buffers, values, strict=True):
        draft.table(Table.UPDATES)[info(old).name] = annotate(new, name=info(old).name)


def _keep_old_values(draft: Draft, updates: Mapping[str, Update]) -> list[Node]:
    """The fused ops overwrite their state, so other passes' update ops get copies made before."""
    kept = []
    for name, update in updates.items():
        for node in (*update.state, *map(draft.placeholder, draft.copies(name))):
            if late := [u for u in node.users if u not in update.nodes and _in_update_block(u)]:
                kept.append(draft.emit(aten.clone.default, node))
                for user in late:
                    user.replace_input_with(node, kept[-1])
    return kept


def _retire(draft: Draft, name: str, update: Update, buffer: str, index: int) -> None:
    """Drop the assignments that a fused op makes; other readers get its results."""
    assigned, copy = draft.table(Table.UPDATES), draft.half_copy(name)
    if copy and assigned[name] is update.results[0]:
        draft.step.erase_node(assigned.pop(copy.name))
    for suffix, result in zip(update.suffixes, update.results, strict=True):
        if assigned[name + suffix] is result:
            del assigned[name + suffix]
    shape = list(draft.variable(name).type.shape)
    for suffix, result in zip(update.suffixes, update.results, strict=True):
        if not update.nodes.issuperset(result.users):
            new = draft.emit(member, assigned[buffer + suffix], buffer + suffix, index, shape)
            draft.replace(result, new)


def _in_update_block(node: Node) -> bool:
    table = table_of(node)
    return table in (Table.UPDATES, Table.ALWAYS) if table else in_update(node)
