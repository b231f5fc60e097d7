from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

from torch.fx import Node

from stepgraph.ir import (
    DATA,
    NODE,
    Draft,
    FlatBuffer,
    FlatShard,
    Kind,
    Pass,
    Phase,
    Placements,
    StepgraphError,
    Table,
    Variable,
    ancestors,
    arguments,
    data_axis,
    info,
    listing,
    set_argument,
)
from stepgraph.ops import FUSED, flat_update, member, reduce_scatter
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._optimizers.fuse_optimizer import FuseOptimizer
from stepgraph.passes._options import check_count

from .merged_gradients import reduce_before_merging

_FROZEN_ELEMENTS = 2**23  # in a bucket, as in those of FuseOptimizer


@explaining_calls
@dataclass(frozen=True, kw_only=True)
class ShardParameters(Pass):
    """Keep only a share of the weights and of the merged gradients on each data rank (ZeRO-3).

    A run gathers each bucket of weights shortly before it reads it, once for the forward and once
    for the backward, and frees it afterwards. Frozen weights are sharded too. The pass comes after
    FuseOptimizer, whose buckets it shards, and applies that if no pass has. See Rajbhandari et al.,
    "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models".

    Args:
        group_size: Shard within each run of so many data ranks, such as one machine's, and
            replicate across the runs.

    Example:
        >>> sharded = program.apply(P.ShardParameters(group_size=8))
    """

    group_size: int | None = None

    phase: ClassVar[Phase] = Phase.LAST
    provides: ClassVar[str] = "sharded parameters"

    def __post_init__(self) -> None:
        if self.group_size is not None:
            check_count(self, "group_size")

    def rewrite(self, draft: Draft) -> None:
        body = draft.body
        if body.trains() and not _update_ops(draft):
            FuseOptimizer().rewrite(draft)
        if self.group_size:
            _shard_within_groups(draft, self.group_size)
        reduce_before_merging(draft)
        needed_whole = _needed_whole(draft)
        _shard_trained(draft, needed_whole)
        _shard_frozen(draft, needed_whole | body.assigned())
        homes = body.homes()
        weights = {name: v for name, v in body.variables.items() if _is_weight(draft, v)}
        sharded = {name for name in weights if name in homes and homes[name].shard_axis}
        whole = [name for name in body.parameters() if name not in sharded]
        buckets = len({homes[name].name for name in sharded & body.placeholders().keys()})
        count = len(body.parameters())
        draft.note(f"{count - len(whole)} of {count} parameters, gathered in {buckets} buckets")
        if whole:
            draft.note(f"whole, for ops that need all of them or of their bucket: {listing(whole)}")


def _update_ops(draft: Draft) -> list[Node]:
    return [node for op in (*FUSED.values(), flat_update) for node in draft.calls(op)]


def _shard_within_groups(draft: Draft, size: int) -> None:
    """Move all that FuseOptimizer has sharded over the data ranks to the groups."""
    body = draft.body
    if body.axes.setdefault(NODE, size) != size:
        cause = f"Its group_size is {size}, but FuseOptimizer's is {body.axes[NODE]}."
        raise StepgraphError(cause, "give it to only one of the two")

    def moved(axis: Any) -> Any:
        if isinstance(axis, list | tuple):
            return list(map(moved, axis))
        return NODE if axis == DATA else axis

    for node in (*_update_ops(draft), *draft.calls(reduce_scatter)):
        set_argument(node, "shard", moved(arguments(node)["shard"]))
    for name, buffer in body.buffers.items():
        if buffer.shard_axis == DATA:
            _shard(draft, name, NODE)


def _needed_whole(draft: Draft) -> set[str]:
    """What ops assign by itself, read after its update, or use to count a size before the run."""
    body = draft.body
    names = {n for table in (Table.WRITES, Table.UPDATES, Table.ALWAYS) for n in body.binds(table)}
    names -= body.buffers.keys()
    names |= {name for n in draft.calls(member) for name in body.buffers[str(n.args[1])].members}
    counted = ancestors(body.table(Table.SIZES).values())
    return names | {info(node).name for node in counted if node.op == "placeholder"}


def _shard_trained(draft: Draft, needed_whole: set[str]) -> None:
    """Each rank already updates only its shard of these."""
    buffers, homes = draft.body.buffers, draft.body.homes()
    axes: dict[str, str | None] = {}
    for given in map(arguments, _update_ops(draft)):
        if "buffer" in given:
            axes[given["buffer"]] = given["shard"]
        else:
            axes.update(zip(given["buffers"], given["shard"], strict=True))
    if axes and not any(axes.values()):
        raise StepgraphError(
            "Every rank updates all of each parameter, so no rank can do with a share of them.",
            "leave out FuseOptimizer's shard=False, and passes that read the optimizer's moments",
        )
    for name, axis in axes.items():
        copy = draft.half_copy(buffers[name].members[0])
        own = [buffers[name], *([homes[copy.name]] if copy else [])]
        if axis and all(needed_whole.isdisjoint(buffer.members) for buffer in own):
            for buffer in own:
                _shard(draft, buffer.name, axis)


def _shard_frozen(draft: Draft, needed_whole: Collection[str]) -> None:
    """In buckets of their own, in the order of their first readers. Joined ones stay adjacent."""
    body = draft.body
    frozen = {n: v for n, v in body.variables.items() if _is_weight(draft, v)}
    frozen = {name: v for name, v in frozen.items() if name not in needed_whole}
    for name, buffer in list(body.buffers.items()):
        if not frozen.keys().isdisjoint(buffer.members):
            del body.buffers[name]
    first_readers: dict[str, Node | str] = {}
    for node in body.graph.nodes:
        for source in node.all_input_nodes:
            if source.op == "placeholder" and info(source).name in frozen:
                first_readers.setdefault(info(source).name, node)
    read = set(first_readers)
    first_readers |= {name: name for name in frozen if name not in read}

    def kind_of(name: str) -> tuple[Any, ...]:
        return frozen[name].type.dtype, frozen[name].split_axis, name in read

    buckets: list[list[str]] = []
    filling: dict[tuple[Any, ...], list[str]] = {}
    for (kind, _), run in groupby(first_readers, lambda n: (kind_of(n), first_readers[n])):
        if kind not in filling:
            buckets.append(filling.setdefault(kind, []))
        filling[kind] += run
        if sum(frozen[name].type.numel() for name in filling[kind]) >= _FROZEN_ELEMENTS:
            del filling[kind]
    for index, members in enumerate(buckets):
        name, first = f"@weights{index}", frozen[members[0]]
        body.buffers[name] = FlatBuffer(name, first.type.dtype, tuple(members))
        axis = data_axis(first.split_axis)
        _shard(draft, name, NODE if axis == DATA and NODE in body.axes else axis)


def _is_weight(draft: Draft, variable: Variable) -> bool:
    owner = draft.variable(str(variable.source)) if variable.kind is Kind.COPY else variable
    return variable.in_graph and owner.kind is Kind.PARAMETER


def _shard(draft: Draft, name: str, axis: str) -> None:
    buffers = draft.body.buffers
    buffers[name] = dataclasses.replace(buffers[name], placements=Placements({axis: FlatShard()}))
