"""The first stage of lowering: a program gains what its mesh and its device call for."""

from __future__ import annotations

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._rewrite.passes import NOTHING_TO_DO

from .registry import MESH_PASSES, in_order


def place(body: Body, context: Context) -> tuple[Body, list[str]]:
    """The body that every back end runs, and a line of history for each pass."""
    placed = body.copy()
    notes = {name: each.rewrite(placed, context) for name, each in in_order(MESH_PASSES).items()}
    history = [f"{name}: {note or NOTHING_TO_DO}" for name, note in notes.items()]
    return placed if any(notes.values()) else body, history
