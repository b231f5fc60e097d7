"""Brings the document of an older program file to the current version of the format.

A new field whose default means what its absence meant needs only its line in schema.py. Any other
change appends a migration here: a function that edits one body, as JSON, from the previous version
to the new one. Like the files themselves, a migration never changes once it is released.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def _to_placements(body: dict[str, Any]) -> None:
    """Four notations become one. "alarms" goes: the executor counts skipped updates itself."""
    body.pop("alarms", None)
    for variable in body.get("variables", ()):
        placements = variable["placements"] = {}
        if split := variable.pop("split", None):
            axis = split.pop("axis")
            placements[axis] = {"shard": split}
        if seat := variable.pop("seat", None):
            placements["expert"] = {"on_rank": seat}
        if variable.pop("per_rank", False):
            placements["expert_replica" if seat else "data"] = {"partial": {}}
    for buffer in body.get("buffers", ()):
        if axis := buffer.pop("axis", None):
            buffer["placements"] = {axis: {"flat_shard": {}}}


# The first takes version 1 to 2.
MIGRATIONS: list[Callable[[dict[str, Any]], None]] = [_to_placements]


def current_version() -> int:
    return len(MIGRATIONS) + 1


def migrate(document: Any, version: int) -> None:
    for migration in MIGRATIONS[version - 1 :]:
        for body in bodies(document):
            migration(body)


def bodies(document: Any) -> Iterator[dict[str, Any]]:
    yield document["program"]
    if document.get("baseline"):
        yield document["baseline"]
