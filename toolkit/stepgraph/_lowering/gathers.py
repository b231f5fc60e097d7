"""The gathers of weights that a run reads, and of which each rank holds only a shard.

Collectives carry no labels, so all ranks must start the same ones in the same order. But ranks may
be fed different sizes, for which their lowered graphs differ. The schedule alone therefore decides
where gathers start. Each rank's `ReadGatheredWeights` then decides where it waits for them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.builtin import grad
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import Role, grad_parts, info, is_item, value_type
from stepgraph._ir.op import Op, is_repeatable
from stepgraph._ir.parallel import collectives
from stepgraph._ir.state.variables import unflatten
from stepgraph._ir.types import TensorType

from .previews import Collective, Preview, preview
from .schedule import Schedule
from .values import is_alias

_AHEAD = 4  # gathers under way, about those of one transformer layer
# A gathered weight is kept while at most this many other units are read.
_KEPT_FOR_THE_BACKWARD, _KEPT_OTHERWISE = 2, 16
_LEAST_SHARE = 1 / 8  # of a weight's elements; a smaller result, such as its norm, is simply kept


class Unit(NamedTuple):
    """What one gather brings: a flat buffer, or one member if each lies whole on some rank."""

    buffer: str
    member: int | None
    size: int

    @property
    def name(self) -> str:
        return f"{self.buffer}@whole"


class Place(NamedTuple):
    unit: Unit
    offset: int


def sharded_members(context: Context, names: Iterable[str]) -> dict[str, Place]:
    """Those of the `names` that must be gathered, and where each then lies."""
    if "sharded members" not in context.scratch:
        found = context.scratch["sharded members"] = {}
        for name, buffer in context.buffers.items():
            layout = context.layout(name, buffer.shard_axis)
            for index, member in enumerate(buffer.members if layout.shards > 1 else ()):
                found[member] = (
                    Place(Unit(name, index, layout.counts[index]), 0)
                    if buffer.whole
                    else Place(Unit(name, None, layout.size), layout.offsets[index])
                )
    places = context.scratch["sharded members"]
    return {name: places[name] for name in names if name in places}


@dataclass(frozen=True)
class _Transfer:
    whole: Tensor
    work: Any


# These two are not registered, since no program or file holds them.
@functools.partial(
    Op, direct=True, infer=lambda shard, buffer, member, size: TensorType(shard.dtype, (size,))
)
def start_gather(
    context: Context, shard: Tensor, buffer: str, member: int | None, size: int
) -> _Transfer:
    axis, whole = str(context.buffers[buffer].shard_axis), shard.new_empty(size)
    group = collectives.process_group(context.mesh, axis)
    raw, own = whole.view(torch.uint8), shard.view(torch.uint8)  # NCCL and gloo lack some dtypes
    if member is None:
        return _Transfer(whole, collectives.all_gather_into(raw, own, group=group, async_op=True))
    owner, start = divmod(context.layout(buffer, axis).offsets[member], len(shard) or 1)
    if owner == context.mesh.rank(axis):
        whole.copy_(shard[start : start + size])
    return _Transfer(whole, dist.broadcast(raw, group=group, async_op=True, group_src=owner))


@functools.partial(Op, direct=True, infer=lambda transfer: transfer)
def finish_gather(transfer: _Transfer) -> Tensor:
    transfer.work.wait()
    return transfer.whole


@preview(start_gather)
def _start(context: Context, buffer: str, member: int | None, size: int) -> Preview:
    flat, kind = context.buffers[buffer], "all_gather" if member is None else "broadcast"
    sent = Collective(
        kind, str(TensorType(flat.dtype, (size,))), context.mesh.size(flat.shard_axis)
    )
    return Preview([sent], nbytes=size * flat.dtype.itemsize)


@preview(finish_gather)
def _finish() -> Preview:
    return Preview(keeps_inputs=True)


def with_whole_members(
    state: Mapping[str, Tensor], names: Iterable[str], context: Context
) -> dict[str, Tensor]:
    """The `state`, and all at once those of the `names` that it has only shards of. Collective."""
    places = sharded_members(context, names)
    units = dict.fromkeys(place.unit for place in places.values())
    started = [start_gather.run(context, state[unit.buffer], *unit) for unit in units]
    wholes = {unit: finish_gather(each) for unit, each in zip(units, started, strict=True)}
    return {**state, **member_views(places, wholes.__getitem__, context)}


def member_views(
    places: Mapping[str, Place], whole_of: Callable[[Unit], Tensor], context: Context
) -> dict[str, Tensor]:
    views = {}
    for name, (unit, offset) in places.items():
        variable = context.variables[name]
        views[name] = unflatten(whole_of(unit)[offset:][: variable.type.numel()], variable)
    return views


def plan_gathers(schedule: Schedule, context: Context) -> dict[Node, list[tuple[Unit, Node]]]:
    """The gathers that start just before each node, each with the first node that it is for."""
    places, nodes = sharded_members(context, schedule.inputs.values()), schedule.nodes
    weights = {node: places[n].unit for node, n in schedule.inputs.items() if n in places}
    forms = forms_of(weights, nodes)
    needs: list[tuple[int, int, Unit]] = []  # where each gather is needed, and may start at first
    last_read: dict[Unit, int] = {}  # the latest last
    updated: dict[str, int] = {}  # from there on, a gather would bring the new values
    for position, node in enumerate(nodes):
        for unit in dict.fromkeys(u for source in _reads(node, forms) for u in forms[source]):
            if unit not in last_read:
                needs.append((updated.get(unit.buffer, position), 0, unit))
            elif unit.buffer not in updated and _is_dropped(unit, node, last_read, nodes):
                needs.append((position, last_read[unit] + 1, unit))
            last_read.pop(unit, None)
            last_read[unit] = position
        updated |= dict.fromkeys(schedule.overwritten.get(node, ()), position)
    needs.sort(key=lambda need: need[0])
    starts: dict[Node, list[tuple[Unit, Node]]] = {}
    for index, (needed, earliest, unit) in enumerate(needs):
        position = max(earliest, needs[max(index - _AHEAD, 0)][0])
        starts.setdefault(nodes[position], []).append((unit, nodes[needed]))
    return starts


def _reads(node: Node, forms: Collection[Node]) -> list[Node]:
    """The weights that it probably reads. To miss one of the backward's only costs memory."""
    if node.target is grad:
        node, _, wrt = grad_parts(node)
        if all(source in forms for source in wrt):  # as of an embedding
            return []
    return [source for source in node.all_input_nodes if source in forms]


def _is_dropped(unit: Unit, reader: Node, last_read: Mapping[Unit, int], nodes: list[Node]) -> bool:
    others = len(last_read) - 1 - list(last_read).index(unit)
    turns = info(nodes[last_read[unit]]).role is Role.FORWARD is not info(reader).role
    return others > (_KEPT_FOR_THE_BACKWARD if turns else _KEPT_OTHERWISE)


def forms_of(
    weights: Mapping[Node, Unit], nodes: Iterable[Node], excluded: Collection[Node] = ()
) -> dict[Node, tuple[Unit, ...]]:
    """The weights, and their views, joins, casts and the like, each with the units that it is of.

    To keep one of these for the backward would be to keep the whole weight.
    """
    forms: dict[Node, tuple[Unit, ...]] = {node: (unit,) for node, unit in weights.items()}
    fixed = set(forms)
    for node in nodes:
        inputs = node.all_input_nodes
        if node.op in ("placeholder", "output") or not fixed.issuperset(inputs) or node in excluded:
            continue
        if (isinstance(node.target, Op) and node.target.direct) or not is_repeatable(node):
            continue
        fixed.add(node)
        if sources := [source for source in inputs if source in forms]:
            is_large = _elements(node) >= _LEAST_SHARE * max(map(_elements, sources))
            if is_large or is_alias(node) or is_item(node):
                forms[node] = tuple(dict.fromkeys(u for source in sources for u in forms[source]))
    return forms


def _elements(node: Node) -> int:
    """Dynamic sizes count as 1, since they differ between ranks."""
    found = value_type(node)
    types = (
        t for t in (found if isinstance(found, tuple) else [found]) if isinstance(t, TensorType)
    )
    return sum(math.prod(n for n in t.shape if isinstance(n, int)) for t in types)
