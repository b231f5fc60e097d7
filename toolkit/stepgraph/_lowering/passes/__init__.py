"""The passes that belong to no one op. Importing this registers them."""

from . import (
    assignments,
    checks,
    gathered_weights,
    joins,
    padded_shapes,
    peepholes,
    rematerialize,
    repeats,
    small_tables,
    transients,
)

__all__ = [
    "assignments",
    "checks",
    "gathered_weights",
    "joins",
    "padded_shapes",
    "peepholes",
    "rematerialize",
    "repeats",
    "small_tables",
    "transients",
]
