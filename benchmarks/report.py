"""The benchmark's results as Markdown tables and as a chart."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Column = tuple[str, Callable[[Results], str]]

_CONTESTANTS = {
    "peer": ("torch.compile + CUDA graph, LAMB", "#7d8590"),
    "peer_adamw": ("the same with fused AdamW", "#a3aab3"),
    "stepgraph": ("stepgraph, LAMB", "#1f6feb"),
}


def _figure(contestant: str, name: str, digits: int) -> Callable[[Results], str]:
    return lambda row: f"{row[contestant][name]:.{digits}f}"


def _ratio(top: tuple[str, str], bottom: tuple[str, str]) -> Callable[[Results], str]:
    return lambda row: f"{row[top[0]][top[1]] / row[bottom[0]][bottom[1]]:.2f}x"


def _verdict(contestant: str) -> Column:
    return "compare", lambda row: "passed" if row[contestant]["ok"] else "FAILED"


_TABLES: dict[str, list[Column]] = {
    "Step, ms": [
        *(
            (name, _figure(name, "ms", 2))
            for name in ("stepgraph", "peer", "peer_adamw", "eager", "baseline")
        ),
        ("speed-up over peer", _ratio(("peer", "ms"), ("stepgraph", "ms"))),
        _verdict("stepgraph"),
    ],
    "Peak memory, MiB": [
        *(
            (name, _figure(name, "peak_mb", 0))
            for name in ("stepgraph", "peer", "eager", "baseline")
        ),
        ("share of peer's", _ratio(("stepgraph", "peak_mb"), ("peer", "peak_mb"))),
    ],
    "Set-up, s": [
        ("cold", _figure("stepgraph", "setup_s", 0)),
        ("cached", _figure("stepgraph", "cached_setup_s", 0)),
        ("peer, cold", _figure("peer", "setup_s", 0)),
        ("cold / peer", _ratio(("stepgraph", "setup_s"), ("peer", "setup_s"))),
        ("cached / peer", _ratio(("stepgraph", "cached_setup_s"), ("peer", "setup_s"))),
    ],
    "Update with clip, ms": [
        *(
            (name, _figure("update", f"{name}_ms", 3))
            for name in ("floor", "lamb", "adamw", "torch_adamw")
        ),
        *(
            (f"{n} / floor", _ratio(("update", f"{n}_ms"), ("update", "floor_ms")))
            for n in ("lamb", "adamw")
        ),
        _verdict("update"),
    ],
    "Random lengths, ms": [
        *(
            (name, _figure(f"lengths_{name}", "ms", 2))
            for name in ("stepgraph", "compiled", "eager")
        ),
        (
            "our reserved MiB",
            lambda row: " ".join(f"{mb:.0f}" for mb in row["lengths_stepgraph"]["reserved_mb"]),
        ),
        _verdict("lengths_stepgraph"),
    ],
}


def tables(results: Results) -> str:
    lines = []
    for title, columns in _TABLES.items():
        rows = [
            [name, *(_cell(c, row) for _, c in columns)]
            for name, row in results["workloads"].items()
        ]
        if rows := [row for row in rows if set(row[1:]) != {"not run"}]:
            header = [title, *(name for name, _ in columns)]
            lines += [
                f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)
            ] + [""]
    return "\n".join(lines)


def _cell(column: Callable[[Results], str], row: Results) -> str:
    try:
        return column(row)
    except KeyError:
        return "not run"


def draw_chart(results: Results, path: Path) -> None:
    """A panel for each workload, each on its own scale."""
    from matplotlib.figure import Figure

    rows = {n: row for n, row in results["workloads"].items() if "ms" in row.get("stepgraph", ())}
    if not rows:
        return
    figure = Figure(figsize=(max(9, 1.8 * len(rows)), 3.6), dpi=110, layout="constrained")
    for axes, (name, row) in zip(
        figure.subplots(1, len(rows), squeeze=False)[0], rows.items(), strict=True
    ):
        for place, (contestant, (label, color)) in enumerate(_CONTESTANTS.items()):
            if "ms" in row.get(contestant, ()):
                bars = axes.bar(place, row[contestant]["ms"], color=color, label=label)
                axes.bar_label(bars, fmt="%.1f", fontsize=9)
        axes.set(xlabel=name, xticks=[], yticks=[])
        axes.spines[["top", "right", "left"]].set_visible(False)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.suptitle(f"Milliseconds for a training step, on one {results['gpu']} (lower is better)")
    figure.savefig(path)
