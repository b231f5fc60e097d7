"""The passes that belong to no one op. Importing this registers them."""

from . import (
    assignments,
    checks,
    gathered_weights,
    inlining,
    joins,
    padded_shapes,
    peepholes,
    rematerialize,
    repeats,
    shapes_only,
    small_tables,
    transients,
)

__all__ = [
    "assignments",
    "checks",
    "gathered_weights",
    "inlining",
    "joins",
    "padded_shapes",
    "peepholes",
    "rematerialize",
    "repeats",
    "shapes_only",
    "small_tables",
    "transients",
]
