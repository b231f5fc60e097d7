"""What ExpertParallel does and demands for every kind of mixture."""

from __future__ import annotations

import dataclasses
from typing import NoReturn

from torch.fx import Node

from stepgraph.ir import (
    EXPERT,
    Dim,
    Draft,
    OnRank,
    StepgraphError,
    ancestors,
    describe,
    info,
    is_random,
)


def name_of(layer: Node) -> str:
    return repr(info(layer).module) if info(layer).module else "the layer"


def refuse(layer: Node, reason: str) -> NoReturn:
    raise StepgraphError(
        f"The experts of {name_of(layer)} cannot be dealt out: {reason}.",
        "use experts of one form that read only their tokens and their own whole parameters",
    )


def check_divides(layer: Node, experts: Dim, size: int) -> None:
    if not isinstance(experts, int) or experts % size:
        raise StepgraphError(
            f"The {experts} experts of {name_of(layer)} do not divide among {size} ranks.",
            f"use a size that divides {experts}",
        )


def check_same_on_ranks(draft: Draft, layer: Node, node: Node) -> set[Node]:
    """An expert's rank computes it on behalf of the others. Returns what it is computed from."""
    varying, sources = {*draft.body.feeds, *draft.body.assigned()}, ancestors([node])
    for source in sources:
        if draws(source) or (source.op == "placeholder" and info(source).name in varying):
            refuse(layer, f"they read {describe(source)}, which differs between ranks")
    return sources


def draws(node: Node) -> bool:
    return node.op == "call_function" and is_random(node)


def deal_out(draft: Draft, names: tuple[str, ...]) -> None:
    """Put each of these tensors on its rank, with the parameter that it copies and all copies."""
    variables = draft.body.variables
    sources = tuple(variables[name].source or name for name in names)
    copies = zip(*(sorted(draft.copies(name)) for name in sources), strict=True)
    for group in (sources, *copies):
        for rank, name in enumerate(group):
            placements, placed = variables[name].placements, OnRank(group, rank)
            if placements.get(EXPERT, placed) != placed:
                cause = f"{name!r} belongs to experts that would live on different ranks."
                raise StepgraphError(cause, "give each expert its own parameters")
            variables[name] = dataclasses.replace(
                variables[name], placements=placements | {EXPERT: placed}
            )
