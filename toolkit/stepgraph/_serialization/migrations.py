"""Brings the document of an older program file to the current version of the format.

A new field whose default means what its absence meant needs only its line in schema.py. Any other
change appends a migration here: a function that edits one body, as JSON, from the previous version
to the new one. Like the files themselves, a migration never changes once it is released.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

# The first takes version 1 to 2.
MIGRATIONS: list[Callable[[dict[str, Any]], None]] = []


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
