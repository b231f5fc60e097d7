"""A parameter that some runs give no gradient counts its own updates, as in torch's optimizers.

A loop over experts has thousands of them, so their flags and counts stay in vectors.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from stepgraph.ir import OWN_COUNTS, Draft, Table, annotate, info, tensor_type
from stepgraph.ops import own_experts

aten = torch.ops.aten


class Own(NamedTuple):
    reached: Node  # whether the parameter has a gradient
    step: Node  # its count of earlier updates


def own_counts(draft: Draft, parameters: Iterable[str]) -> dict[str, Own]:
    """For those of the parameters that have a flag."""
    if not (places := draft.body.flag_places()):
        return {}
    flags = next(iter(draft.table(Table.REACHED).values()))
    if OWN_COUNTS not in draft.body.variables:
        counts = draft.add_state(OWN_COUNTS, torch.zeros(len(places), dtype=torch.int64))
        draft.assign(OWN_COUNTS, draft.emit(aten.add.Tensor, counts, flags))
    vectors = flags, draft.placeholder(OWN_COUNTS)
    # A name of the graph may stand for another expert's tensor on each rank.
    held = {name: draft.body.logical_names([name]) for name in parameters}
    held = {name: names for name, names in held.items() if not places.keys().isdisjoint(names)}
    dealt = [name for name, names in held.items() if len(names) > 1]
    found = {n: _entries(draft, n, vectors, places[n]) for n in held if len(held[n]) == 1}
    if dealt:
        by_rank = torch.tensor([[places.get(each, len(places)) for each in held[n]] for n in dealt])
        ours = draft.emit(own_experts, draft.constant(by_rank.t().contiguous()), 1)
        own = draft.emit_many(_of_this_rank, *vectors, draft.updates_applied, ours)
        found |= {name: _entries(draft, name, own, place) for place, name in enumerate(dealt)}
    return found


def _of_this_rank(
    flags: torch.Tensor, counts: torch.Tensor, step: torch.Tensor, places: torch.Tensor
) -> list[torch.Tensor]:
    """The place after the last is that of an expert that always has a gradient."""
    longer = torch.cat([flags, flags.new_ones(1)]), torch.cat([counts, step.reshape(1)])
    return [vector.index_select(0, places[0]) for vector in longer]


def _entries(draft: Draft, name: str, vectors: Sequence[Node], place: int) -> Own:
    entries = (draft.emit(aten.select.int, vector, 0, place) for vector in vectors)
    named = zip(entries, Own._fields, strict=True)
    return Own(*(annotate(entry, name=f"{name}@{field}") for entry, field in named))


def is_own(node: Node) -> bool:
    """Whether it is one parameter's flag or count."""
    return node.target is aten.select.int and info(node).name.rpartition("@")[2] in Own._fields


def gathered(draft: Draft, scalars: Sequence[Node]) -> Node:
    """The scalars as one vector, in a few ops however many there are."""
    starts, size, places = dict[Node, int](), 0, []
    for scalar in scalars:
        source, _, place = scalar.args if is_own(scalar) else (scalar, 0, 0)
        assert isinstance(source, Node) and isinstance(place, int)
        if source not in starts:
            starts[source], size = size, size + tensor_type(source).numel()
        places.append(starts[source] + place)
    whole = draft.emit(
        aten.cat.default, [draft.emit(aten.reshape.default, x, [-1]) for x in starts]
    )
    return draft.emit(aten.index_select.default, whole, 0, draft.constant(torch.tensor(places)))
