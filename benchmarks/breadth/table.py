"""The results as a Markdown page."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

BACKENDS = "reference", "lowered", "compiled"  # each tests all that those before it do
OUTCOMES = "trains", "refused", "failed", "wrong"
_HEAD = """# Architectures

`python -m benchmarks.breadth` wrote this page. [Exporting](../exporting.md#architectures) describes
the method. A layer's column says how many of its kind were fused."""
_STEPS = "bf16", "fp32"
_LAYERS = "attention", "norm", "MLP", "loss", "experts"


def covers(step: dict[str, Any], backend: str) -> bool:
    return BACKENDS.index(step["backend"]) >= BACKENDS.index(backend)


def tried(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted((row for row in rows if row["outcome"] in OUTCOMES), key=lambda row: row["name"])


def page(rows: Sequence[dict[str, Any]]) -> str:
    built = tried(rows)
    unbuilt = sorted(row["name"] for row in rows if row["outcome"] not in OUTCOMES)
    parts = [_HEAD, "## Totals", totals(built), "## Why layers did not fuse", _reasons(built)]
    if problems := [(r["name"], r["outcome"], r["message"]) for r in built if "message" in r]:
        parts += ["## What did not train", _table(("Architecture", "Outcome", "Why"), problems)]
    tolerances = (f"Median tolerance in {precision}" for precision in _STEPS)
    head = "Architecture", "Device", "Outcome", *tolerances, *_LAYERS
    parts += ["## Each architecture", _table(head, [_cells(row) for row in built])]
    if unbuilt:
        why = "The rules found no small version of these that eager PyTorch trains repeatably"
        parts += ["## Not built", f"{why}: {', '.join(unbuilt)}."]
    return "\n\n".join(parts) + "\n"


def totals(rows: Sequence[dict[str, Any]]) -> str:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in tried(rows):
        for library in "all", row["name"].split("/")[0]:
            groups.setdefault((library, row.get("device", "")), []).append(row)
    lines = []
    for where, group in sorted(groups.items()):
        counts = Counter(row["outcome"] for row in group)
        compiled = sum(covers(r["bf16"], "compiled") for r in group if r["outcome"] == "trains")
        lines.append((*where, len(group), *(counts[o] for o in OUTCOMES), compiled))
    return _table(("Library", "Device", "tried", *OUTCOMES, "trains, compiled"), lines)


def _reasons(rows: Sequence[dict[str, Any]]) -> str:
    counts = Counter((kind, why) for row in rows for kind, why, _ in row.get("layers", ()) if why)
    common = [(*reason, count) for reason, count in counts.most_common() if count > 1]
    return _table(("Layer", "Reason", "Architectures"), common)


def _cells(row: dict[str, Any]) -> list[str]:
    steps = (row.get(precision) for precision in _STEPS)
    tolerances = [f"{s['median_tolerance']:.1%}, {s['backend']}" if s else "" for s in steps]
    cells = [row["name"], row.get("device", ""), row["outcome"], *tolerances]
    for layer in _LAYERS:
        counts = [(why, count) for kind, why, count in row.get("layers", ()) if kind == layer]
        fused, total = sum(n for why, n in counts if not why), sum(n for _, n in counts)
        cells.append(f"{fused} of {total}" if total else "")
    return cells


def _table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (re.sub(r"at: +\S*/", "at: ", str(cell)) for cell in cells)  # without the folder
        texts = (" ".join(text.replace("|", "/").split())[:400] for text in texts)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])
