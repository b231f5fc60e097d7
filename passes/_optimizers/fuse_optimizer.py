from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    DATA,
    NODE,
    Draft,
    Info,
    OnRank,
    Pass,
    Phase,
    Role,
    StepgraphError,
    Table,
    ancestors,
    arguments,
    data_axis,
    in_update,
    info,
    operand,
    tensor_type,
)
from stepgraph.ops import (
    FUSED,
    all_reduce,
    as_bucket,
    clip_factor,
    flat_accumulate,
    flat_clear,
    flat_norm,
    global_norm,
    grad,
    pack,
    reduce_scatter,
    scale,
    state_encodings,
)
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count, check_flags, check_number, refuse

from .buckets import Treatment, plan_buckets
from .frozen_joins import pack_frozen_joins
from .fused_updates import fuse_updates, stores
from .stages import Stage, find_stages
from .updates import Formula, UnfusableError, Update, find_updates
from .weight_copies import read_half_copies, unwidened

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True, kw_only=True)
class FuseOptimizer(Pass):
    """Replace the work on each gradient and parameter by a few ops on flat buffers.

    Unscale, merge, all-reduce, clip, the updates and the casts of weights become buckets and one op
    such as `distributed_fused_lamb`; or, for a rule without a kernel, a `flat_update` of each
    bucket. Ops of other passes stay in effect; the gradient work before them stays unfused. This
    pass also packs an optimizer's small `state`.

    Args:
        shard: Each data rank keeps and updates only its share of the moments, and of the masters
            that the forward does not read.
        bucket_mb: About how many MiB of fp32 gradients travel together. Smaller buckets start
            sooner, and cost more launches.
        group_size: Shard within each run of so many data ranks, such as one machine's, and
            replicate across the runs.

    Example:
        >>> step = forward.apply(P.Backward(), P.AllReduce(), P.Lamb(1e-3), P.FuseOptimizer())
        >>> step.op_counts()["distributed_fused_lamb"]
        1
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
        try:
            updates = find_updates(draft)
        except UnfusableError as reason:
            for node in (node for rule in FUSED for node in draft.calls(rule.op)):
                if width := node.kwargs.get("state"):
                    raise _small_state_error(str(width), str(reason)) from None
            draft.note(str(reason))
            return
        if not updates:
            draft.note("no Optimizer has made an update to fuse")
            return
        if self.group_size:
            draft.body.axes[NODE] = self.group_size
        casts = read_half_copies(draft)
        # Anew, since that has replaced the gradients of the casts.
        fusion = _Fusion(self, draft, find_updates(draft) if casts else updates)
        fusion.run()
        draft.prune()
        pack_frozen_joins(draft)
        draft.note(f"{len(updates)} updates in {len(fusion.buckets)} buckets, {casts} weight casts")
        earlier = (n for n in ancestors(fusion.origin.values()) if n.target is all_reduce)
        if any(info(node).role is not Role.BACKWARD for node in earlier):
            draft.note("the all-reduce stays unfused, because another pass's ops follow it")


class _Fusion:
    """Replays the gradient stages on buckets. A scaling only joins the pending factor."""

    def __init__(self, options: FuseOptimizer, draft: Draft, updates: dict[str, Update]) -> None:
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
            buckets = list(zip(self.buckets, self._values, strict=True))
            norm, skipped = fuse_updates(draft, self._updates, buckets, self._factor, max_norm)
            for bucket, total in zip(self.buckets, self._sums, strict=False):
                updated, name = draft.table(Table.UPDATES)[bucket.name], info(operand(total)).name
                draft.table(Table.ALWAYS)[name] = draft.emit(flat_clear, total, updated)
        for node in (node for stage in stages[last:] for node in stage.norms()):
            if node.target is not global_norm:
                draft.replace(node, skipped)
            elif node in stages[last].norms():
                self._replace_norm(node, norm)
        draft.table(Table.GRADIENTS).clear()

    def _treatment(self, name: str, options: FuseOptimizer) -> Treatment:
        draft, update = self._draft, self._updates[name]
        variable, copy = draft.variable(name), draft.half_copy(name)
        own_ops = {*update.nodes, draft.table(Table.UPDATES).get(copy.name) if copy else None}
        whole_master = copy is None or any(
            user not in own_ops and user.target is not grad and not stores(user, name)
            for user in (*update.state[0].users, *update.results[0].users)
        )
        split = variable.split_axis
        axis = data_axis(split)
        shard_axis = NODE if options.group_size and axis == DATA else axis
        shared, encodings = self._others_touch_moments(update), tuple[str | None, ...]()
        if update.width != "fp32":
            if shared:
                raise _small_state_error(update.width, f"another pass uses the moments of {name}")
            half = copy.type.dtype if copy and not whole_master else None
            encodings = state_encodings(update.width, half)
        shard = options.shard and not shared
        # LAMB sums the norms of a cut tensor over all ranks, which hold different experts.
        shard &= not (variable.placements.find(OnRank) and update.rule and update.rule.adapts)
        needs_whole = isinstance(update.how, Formula) and not update.how.elementwise
        return Treatment(
            update.kind,
            variable.type.dtype,
            copy.type.dtype if copy else None,
            whole_master,
            axis,
            split,
            shard_axis if shard else None,
            (variable.type.shape, variable.order) if needs_whole else None,
            encodings,
        )

    def _others_touch_moments(self, update: Update) -> bool:
        """Their ops work on whole tensors, so every rank must then keep this parameter's whole."""
        assigned, always = self._draft.table(Table.UPDATES), self._draft.table(Table.ALWAYS)
        for old, new in zip(update.state[1:], update.results[1:], strict=True):
            moment = info(old).name
            if assigned[moment] is not new or moment in always:
                return True
            if any(
                u not in update.nodes and not stores(u, moment) for u in (*old.users, *new.users)
            ):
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
                self._replace_norm(node, norm)

    def _replace_norm(self, old: Node, new: Node) -> None:
        """Each has the dtype of its first gradient, and the buckets come in another order."""
        with self._draft.before(old):
            self._draft.replace(old, self._draft.cast(new, tensor_type(old).dtype))


def _small_state_error(width: str, reason: str) -> StepgraphError:
    cause = f"It cannot store the optimizer's state={width!r}, because {reason}."
    return StepgraphError(cause, "leave out that pass, or keep state='fp32'")


def _scales(stage: Stage) -> bool:
    return stage.sample.target is scale
