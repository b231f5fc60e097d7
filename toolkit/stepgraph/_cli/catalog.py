"""The built-in passes by name, for recipes and for `stepgraph passes`."""

from __future__ import annotations

import inspect
import itertools
import textwrap
from typing import Any

from stepgraph import passes
from stepgraph._ir.body import Phase
from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph.passes._calls import call_form


def find(name: str) -> Any:
    """A pass's class, or the function `training`."""
    if name not in passes.__all__:
        own = "apply your own in Python: sg.load(path).apply(YourPass()).save(path)"
        fix = suggest(name, passes.__all__, f"`stepgraph passes` lists them; {own}")
        raise StepgraphError(f"There is no pass {name!r}.", fix)
    return getattr(passes, name)


def manual(name: str) -> str:
    found = find(name)
    return f"{call_form(found)}\n\n{textwrap.indent(inspect.getdoc(found) or '', '    ')}"


def overview() -> str:
    lines = []
    for phase, names in itertools.groupby(sorted(passes.__all__, key=_place), _phase):
        lines.append(f"{phase.name.lower()} phase:" if phase is not None else "lists of passes:")
        for name in names:
            optimizing = phase is not None and not find(name).defining
            purpose = (inspect.getdoc(find(name)) or "").partition("\n\n")[0]
            lines.append(_filled(call_form(find(name)) + "  [optimizing]" * optimizing, 2, 8))
            lines.append(_filled(purpose, 6, 6))
    return "\n".join(lines)


def _phase(name: str) -> Phase | None:
    return getattr(find(name), "phase", None)


def _place(name: str) -> tuple[int, bool, int]:
    found, phase = find(name), _phase(name)
    if phase is None:
        return len(Phase), False, 0
    return phase, not found.defining, len(found.requires) - len(found.precedes)


def _filled(text: str, first: int, rest: int) -> str:
    return textwrap.fill(text, 100, initial_indent=" " * first, subsequent_indent=" " * rest)
