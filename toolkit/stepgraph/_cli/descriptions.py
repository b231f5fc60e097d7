"""What `stepgraph show` prints."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from pathlib import Path

from stepgraph._ir.errors import listing
from stepgraph._lowering.values import byte_text
from stepgraph._rewrite.program import Program
from stepgraph._runtime.lowered import Lowered, lower
from stepgraph._serialization.container import same_bits


def text(program: Program | Lowered) -> str:
    history = [f"# {line}" for entry in program.history for line in entry.splitlines()]
    return "\n".join([*history, str(program)])


def summary(program: Program) -> str:
    parameters = program.parameters
    elements = sum(type.numel() for type in parameters.values())
    return "\n".join(
        [
            _row("feeds", (f"{name}:\xa0{type}" for name, type in program.feeds.items())),
            _row("outputs", (f"{name}:\xa0{type}" for name, type in program.outputs.items())),
            _row("weights", [f"{elements:,} in {len(parameters)} parameters"]),
            _ops(program),
            *(_row("pass", [entry]) for entry in program.history),
        ]
    )


def lowered(program: Program, device: str | None, ranks: int | None, brief: bool) -> str:
    found = lower(program, device=device, ranks=ranks)
    if not brief:
        return text(found)
    kernels = (_row("kernel", [f"{op}: {choice}"]) for op, choice in found.kernels.items())
    saved = _row("saved", [byte_text(found.saved_bytes)])
    return "\n".join([_ops(found), saved, *kernels, *(_row("pass", [e]) for e in found.history)])


def _ops(program: Program | Lowered) -> str:
    counts = program.op_counts()
    each = (f"{count}\xa0{op}" for op, count in counts.most_common())
    return _row("ops", [f"{counts.total()} in all", *each])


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
