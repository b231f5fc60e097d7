"""What `stepgraph show` prints."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path

from stepgraph._ir.errors import listing
from stepgraph._rewrite.program import Program
from stepgraph._serialization.container import same_bits


def text(program: Program) -> str:
    history = [f"# {line}" for entry in program.history for line in entry.splitlines()]
    return "\n".join([*history, str(program)])


def summary(program: Program) -> str:
    counts, parameters = program.op_counts(), program.parameters
    elements = sum(type.numel() for type in parameters.values())
    return "\n".join(
        [
            _row("feeds", (f"{name}:\xa0{type}" for name, type in program.feeds.items())),
            _row("outputs", (f"{name}:\xa0{type}" for name, type in program.outputs.items())),
            _row("weights", [f"{elements:,} in {len(parameters)} parameters"]),
            _row(
                "ops",
                [f"{counts.total()} in all", *(f"{n}\xa0{op}" for op, n in counts.most_common())],
            ),
            *(_row("pass", [entry]) for entry in program.history),
        ]
    )


def changes(old: Program, new: Program, paths: tuple[Path, Path], brief: bool) -> str:
    """The passes, op counts and weights that differ, and unless `brief`, the lines."""
    lines = [f"- pass {entry}" for entry in old.history if entry not in new.history]
    lines += [f"+ pass {entry}" for entry in new.history if entry not in old.history]
    before, after = old.op_counts(), new.op_counts()
    if counts := [
        f"{op}\xa0{before[op]}\xa0->\xa0{after[op]}"
        for op in sorted({*before, *after})
        if before[op] != after[op]
    ]:
        lines.append(_row("ops", counts))
    ours, theirs = old._body.values, new._body.values
    if changed := [n for n in ours if n in theirs and not same_bits(ours[n], theirs[n])]:
        lines.append(_row("values", [f"differ in {listing(changed)}"]))
    if hunks := old.diff(new).splitlines()[2:]:
        whole = [f"--- {paths[0]}", f"+++ {paths[1]}", *hunks]
        lines += [_row("text", ["differs"])] * (not lines) if brief else whole
    return "\n".join(lines) or "The two programs are the same."


def _row(label: str, entries: Iterable[str]) -> str:
    """Lines break between entries, and never at a no-break space."""
    joined = ", ".join(entries) or "none"
    filled = textwrap.fill(joined, 100, initial_indent=f"{label:<8}", subsequent_indent=" " * 8)
    return filled.replace("\xa0", " ")
