from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    DATA,
    GRAD_NORM,
    NODE,
    OPS,
    SKIPPED,
    Draft,
    Info,
    OnRank,
    Pass,
    Phase,
    Role,
    Table,
    ancestors,
    annotate,
    arguments,
    data_axis,
    dtype_name,
    in_update,
    info,
    items,
    op_name,
    operand,
    table_of,
)
from stepgraph.ops import (
    Group,
    all_reduce,
    as_bucket,
    clip_factor,
    flat_accumulate,
    flat_clear,
    flat_norm,
    global_norm,
    grad,
    member,
    pack,
    reduce_scatter,
    scale,
    state_of,
)
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count, check_flags, check_number, refuse

from .buckets import Treatment, plan_buckets
from .update_chain import Stage, find_stages, find_updates
from .weight_copies import read_half_copies, unwidened

aten = torch.ops.aten
_SHARED_OPTIONS = ("betas", "eps", "decoupled", "momentum", "nesterov")


@explaining_calls
@dataclass(frozen=True, kw_only=True)
class FuseOptimizer(Pass):
    """Replace the work on each gradient and parameter by a few ops on flat buffers.

    Unscale, merge, all-reduce, clip, the updates and the casts of weights become buckets of about
    `bucket_mb` megabytes and one `distributed_fused_lamb`, `_adam` or `_sgd`. With `shard`, each
    data rank keeps and updates only its share of the moments and masters. With `group_size`, each
    run of that many data ranks, such as one machine's, shares out a copy of its own: gradients are
    reduced within the groups and then across them, and weights are gathered only within. Ops of
    other passes stay in effect; the gradient work before them stays unfused.
    """

    shard: bool = True
    bucket_mb: float = 32.0
    group_size: int | None = None

    phase: ClassVar[Phase] = Phase.LAST

    def __post_init__(self) -> None:
        check_flags(self, "shard")
        check_number(self, "bucket_mb", positive=True)
        if self.group_size is not None:
            check_count(self, "group_size")
            if not self.shard:
                refuse(self, "group_size", self.group_size, "shard=True with it")

    def rewrite(self, draft: Draft) -> None:
        updates = find_updates(draft)
        if not updates:
            draft.note("there is no Lamb, Adam, AdamW or Sgd update to fuse")
            return
        for name, update in updates.items():
            state = [operand(update, 1), *arguments(update)["moments"]]
            if any(node.op != "placeholder" for node in state):
                draft.note(f"{name} is assigned before its update, which works in place when fused")
                return
        if self.group_size:
            draft.body.axes[NODE] = self.group_size
        casts = read_half_copies(draft)
        fusion = _Fusion(self, draft, updates)
        fusion.run()
        draft.prune()
        draft.note(f"{len(updates)} updates in {len(fusion.buckets)} buckets, {casts} weight casts")
        if any(node.target is all_reduce for node in ancestors(fusion.origin.values())):
            draft.note("the all-reduce stays unfused, because another pass's ops follow it")


class _Fusion:
    """Replays the gradient stages on buckets. A scaling only joins the pending factor."""

    def __init__(self, options: FuseOptimizer, draft: Draft, updates: dict[str, Node]) -> None:
        self._draft, self._updates = draft, updates
        self._stages = find_stages(updates)
        self.origin = {n: unwidened(draft, n, node) for n, node in self._stages[0].nodes.items()}
        treatments = {name: self._treatment(name, options) for name in updates}
        self.buckets = plan_buckets(draft, treatments, self.origin, int(options.bucket_mb * 2**18))
        self._values: list[Node] = []  # each bucket, so far
        self._factor: Node | None = None
        self._sharded = False
        self._sums: list[Node] = []  # the buffers of a merge

    def run(self) -> None:
        draft, stages = self._draft, self._stages
        every_run = any(not in_update(stage.sample) for stage in stages[1:] if not _scales(stage))
        every_run |= any(not in_update(norm) for stage in stages for norm in stage.norms())
        with draft.emitting(Info(Role.GRADIENT if every_run else Role.UPDATE)):
            for bucket in self.buckets:
                members = [self.origin[name] for name in bucket.members]
                self._values.append(draft.emit(pack, members, bucket.name))
        max_norm = self._final_clip()
        last = len(stages) - (1 if max_norm is None else 2)
        for index, stage in enumerate(stages[: last + 1]):
            if index:
                with draft.emitting(dataclasses.replace(info(stage.sample), name="", site="")):
                    self._replay(stage)
            if index < last:
                self._measure(stage)
        with draft.emitting(Role.UPDATE):
            norm, skipped = self._update(max_norm)
            for total in self._sums:
                name = info(operand(total)).name
                self._draft.table(Table.ALWAYS)[name] = draft.emit(flat_clear, total, skipped)
        for node in (node for stage in stages[last:] for node in stage.norms()):
            if node.target is not global_norm:
                draft.replace(node, skipped)
            elif node in stages[last].norms():
                draft.replace(node, norm)
        self._draft.table(Table.GRADIENTS).clear()

    def _treatment(self, name: str, options: FuseOptimizer) -> Treatment:
        draft, update = self._draft, self._updates[name]
        variable, copy = draft.variable(name), draft.half_copy(name)
        own_ops = {update, self._draft.table(Table.UPDATES).get(copy.name) if copy else None}
        readers = [*draft.placeholder(name).users, *items(update)[0].users]
        whole = copy is None or any(
            user not in own_ops and user.target is not grad and not _stores(user, name)
            for user in readers
        )
        split = variable.split_axis
        axis = data_axis(split)
        shard_axis = NODE if options.group_size and axis == DATA else axis
        shard = options.shard and not self._others_touch_moments(name)
        # LAMB sums the norms of a cut tensor over all ranks, which hold different experts.
        shard &= not (variable.placements.find(OnRank) and op_name(update.target) == "lamb")
        copy_dtype = copy.type.dtype if copy else None
        return Treatment(
            variable.type.dtype, copy_dtype, whole, axis, split, shard_axis if shard else None
        )

    def _others_touch_moments(self, name: str) -> bool:
        """Their ops work on whole tensors, so every rank must then keep this parameter's whole."""
        update = self._updates[name]
        for position, old in enumerate(arguments(update)["moments"], 1):
            moment, new = info(old).name, items(update)[position]
            if self._draft.table(Table.UPDATES)[moment] is not new or moment in self._draft.table(
                Table.ALWAYS
            ):
                return True
            if any(u is not update and not _stores(u, moment) for u in (*old.users, *new.users)):
                return True
        return False

    def _final_clip(self) -> float | None:
        """The limit, if the last stage is a clip, which the fused op does itself."""
        if len(self._stages) < 2 or not _scales(self._stages[-1]):
            return None
        factor = operand(self._stages[-1].sample, 1)
        clips = factor.target is clip_factor and operand(factor) in self._stages[-2].norms()
        return arguments(factor)["max_norm"] if clips else None

    def _replay(self, stage: Stage) -> None:
        emit, op = self._draft.emit, stage.sample.target
        if op is scale:
            factor = operand(stage.sample, 1)
            self._factor = emit(aten.mul.Tensor, self._factor, factor) if self._factor else factor
            return
        for index, (bucket, value) in enumerate(zip(self.buckets, self._values, strict=True)):
            if op is all_reduce:
                axes, mean = bucket.treatment, stage.sample.args[2]
                reduction = (self._factor, axes.reduce_axis, mean, axes.shard_axis)
                self._values[index] = emit(reduce_scatter, value, *reduction)
                continue
            buffer = bucket.declare(self._draft, "@merged", sharded=self._sharded)
            total = emit(flat_accumulate, buffer, value, self._factor)
            self._sums.append(total)
            self._draft.table(Table.WRITES)[info(buffer).name] = total
            for name in bucket.members:
                del self._draft.table(Table.WRITES)[f"{name}@merged"]
                del self._draft.table(Table.ALWAYS)[f"{name}@merged"]
            with self._draft.emitting(Role.UPDATE):
                self._values[index] = emit(as_bucket, total, info(buffer).name)
        self._sharded |= op is all_reduce
        self._factor = None

    def _measure(self, stage: Stage) -> None:
        for node in stage.norms():
            if node.target is global_norm:
                with self._draft.before(node):
                    norm = self._draft.emit(flat_norm, list(self._values), self._factor)
                self._draft.replace(node, norm)

    def _update(self, max_norm: float | None) -> tuple[Node, Node]:
        draft, sample = self._draft, next(iter(self._updates.values()))
        options = arguments(sample)
        suffixes = ["@m", "@v"][: len(options["moments"])]
        masters, moments, copies = [], [], []
        for bucket in self.buckets:
            dtype = bucket.treatment.copy_dtype
            masters.append(bucket.declare(draft, "", sharded=not bucket.treatment.whole_master))
            moments.append([bucket.declare(draft, suffix, sharded=True) for suffix in suffixes])
            copies.append(
                dtype and bucket.declare(draft, f"@{dtype_name(dtype)}", sharded=False, dtype=dtype)
            )
        names = [name for bucket in self.buckets for name in bucket.members]
        settings = [_group(self._updates[name]) for name in names]
        groups = {group: index for index, group in enumerate(dict.fromkeys(settings))}
        old_values = self._keep_old_values(names)
        norm, skipped, *state = draft.emit_many(
            OPS[f"distributed_fused_{op_name(sample.target)}"],
            *(self._values, masters, moments, copies, options["lr"], options["step"], self._factor),
            **{key: options[key] for key in _SHARED_OPTIONS if key in options},
            max_norm=max_norm,
            buffers=[bucket.name for bucket in self.buckets],
            shard=[bucket.treatment.shard_axis for bucket in self.buckets],
            groups=[list(group) for group in groups],
            group_of=[groups[group] for group in settings],
            **({"after": old_values} if old_values else {}),
        )
        for old, new in zip(state_of(masters, moments, copies), state, strict=True):
            self._draft.table(Table.UPDATES)[info(old).name] = annotate(new, name=info(old).name)
        self._retire_updates(["", *suffixes])
        return annotate(norm, name=GRAD_NORM), annotate(skipped, name=SKIPPED)

    def _keep_old_values(self, names: list[str]) -> list[Node]:
        """The fused op overwrites its state, so other passes' update ops get copies made before."""
        draft, kept = self._draft, []
        for name in names:
            own = self._updates[name]
            state = [draft.placeholder(name), *arguments(own)["moments"]]
            for node in (*state, *map(draft.placeholder, draft.copies(name))):
                late = [u for u in node.users if u is not own and _in_update_block(u)]
                if late:
                    kept.append(draft.emit(aten.clone.default, node))
                    for user in late:
                        user.replace_input_with(node, kept[-1])
        return kept

    def _retire_updates(self, suffixes: list[str]) -> None:
        """Drop the assignments that the fused op makes; other readers get its results."""
        draft, assigned = self._draft, self._draft.table(Table.UPDATES)
        for bucket in self.buckets:
            for index, name in enumerate(bucket.members):
                results, copy = items(self._updates[name]), draft.half_copy(name)
                if copy and assigned[name] is results[0]:
                    refresh = assigned.pop(copy.name)
                    draft.step.erase_node(refresh)
                for position, suffix in enumerate(suffixes):
                    if assigned[name + suffix] is results[position]:
                        del assigned[name + suffix]
                    if results[position].users:
                        buffer, shape = bucket.name + suffix, draft.variable(name).type.shape
                        new = draft.emit(member, assigned[buffer], buffer, index, list(shape))
                        draft.replace(results[position], new)


def _scales(stage: Stage) -> bool:
    return stage.sample.target is scale


def _stores(node: Node, name: str) -> bool:
    return table_of(node) is Table.UPDATES and str(node.args[2]) == name


def _in_update_block(node: Node) -> bool:
    table = table_of(node)
    return table in (Table.UPDATES, Table.ALWAYS) if table else in_update(node)


def _group(update: Node) -> Group:
    options: dict[str, Any] = arguments(update)
    return Group(**{field: options[field] for field in Group._fields if field in options})
