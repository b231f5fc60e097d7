"""Gives a program's mixtures the common form. Those that it does not know stay as they are."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from torch.fx import Node

from stepgraph._ops.experts import expert_linear, grouped_matmul
from stepgraph.ir import Body, Draft, info

from .dense import dense_layers
from .grouped import grouped_layers
from .loops import Coordinates, PutBack, loops
from .values import Unrecognized, Values, name_of


def regroup(draft: Draft) -> dict[Node, str]:
    """Give the common form to the mixtures that multiply for all experts at once. Returns why, for
    the first matmul of each that stays as it is."""
    reasons: dict[Node, str] = {}
    if may_have_mixtures(draft.body):
        values = Values(draft)
        for node, layer in [*grouped_layers(values), *dense_layers(values)]:
            try:
                layer.rewrite()
            except Unrecognized as reason:
                if node.target is not expert_linear:  # which has the form, if only on sorted rows
                    reasons[node] = str(reason)
        draft.prune()
    return reasons


def may_have_mixtures(body: Body) -> bool:
    names = {name_of(node) for node in body.graph.nodes}
    chooses = names & {"topk", "argmax", "max"} and names & {"scatter", "index", "index_select"}
    return grouped_matmul.name in names or bool(chooses)


def regroup_loops(draft: Draft, coordinates: Coordinates, puts: Sequence[PutBack]) -> None:
    values = Values(draft)
    for node, loop in loops(values, coordinates, puts):
        try:
            loop.rewrite()
        except Unrecognized as reason:
            warnings.warn(
                f"In the loop over experts at {info(node).source}, {reason}. So every expert gets "
                "as many rows as it could ever select. Use experts of one form that work row by "
                "row, and select their tokens by comparing their numbers with a top-k's indices.",
                stacklevel=2,
            )
    draft.prune()
