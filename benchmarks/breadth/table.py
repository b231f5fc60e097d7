"""The results as a Markdown page."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

OUTCOMES = "trains", "refused", "failed", "wrong"
_HEAD = """# Architectures

`python -m benchmarks.breadth` wrote this page. [Exporting](exporting.md#architectures) describes
the method. A layer's column says how many of its kind were fused."""
_LAYERS = "attention", "norm", "MLP", "loss", "experts"


def page(rows: Sequence[dict[str, Any]]) -> str:
    tried = sorted((row for row in rows if row["outcome"] in OUTCOMES), key=lambda row: row["name"])
    unbuilt = sorted(row["name"] for row in rows if row["outcome"] not in OUTCOMES)
    parts = [_HEAD, "## Totals", totals(tried), "## Why layers did not fuse", _reasons(tried)]
    if problems := [(r["name"], r["outcome"], r["message"]) for r in tried if "message" in r]:
        parts += ["## What did not train", _table(("Architecture", "Outcome", "Why"), problems)]
    head = "Architecture", "Outcome", "Back end", "Median tolerance", *_LAYERS
    parts += ["## Each architecture", _table(head, [_cells(row) for row in tried])]
    if unbuilt:
        why = "The rules found no small version of these that eager PyTorch trains repeatably"
        parts += ["## Not built", f"{why}: {', '.join(unbuilt)}."]
    return "\n\n".join(parts) + "\n"


def totals(rows: Sequence[dict[str, Any]]) -> str:
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in sorted(rows, key=lambda row: row["name"]):
        if row["outcome"] in OUTCOMES:
            groups.setdefault(("all", "", ""), []).append(row)
            groups.setdefault(
                (row["name"].split("/")[0], row["backend"], row["device"]), []
            ).append(row)
    lines = []
    for key, group in groups.items():
        counts = Counter(row["outcome"] for row in group)
        seconds = statistics.median(sum(row["seconds"].values()) for row in group)
        lines.append((*key, len(group), *(counts[o] for o in OUTCOMES), f"{seconds:.0f}"))
    return _table(("Library", "Back end", "Device", "tried", *OUTCOMES, "Median seconds"), lines)


def _reasons(rows: Sequence[dict[str, Any]]) -> str:
    counts = Counter((kind, why) for row in rows for kind, why, _ in row.get("layers", ()) if why)
    common = [(*reason, count) for reason, count in counts.most_common() if count > 1]
    return _table(("Layer", "Reason", "Architectures"), common)


def _cells(row: dict[str, Any]) -> list[str]:
    tolerances = [f"{row[p]['median_tolerance']:.1%} in {p}" for p in ("bf16", "fp32") if p in row]
    cells = [
        row["name"],
        row["outcome"],
        f"{row['backend']}, {row['device']}",
        ", ".join(tolerances),
    ]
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
