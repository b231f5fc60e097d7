"""The benchmark's results as Markdown tables and as a chart."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Column = tuple[str, Callable[[Results], str]]

_CONTESTANTS = {
    "liger": ("Liger", "#a3aab3"),
    "peer": ("torch.compile + CUDA graph", "#7d8590"),
    "stepgraph": ("stepgraph", "#1f6feb"),
}
_STEPS = ("stepgraph", "peer", "liger", "eager", "baseline")
_PANELS_ACROSS, _KERNELS_SHOWN = 7, 25


def _figure(contestant: str, name: str, digits: int) -> Callable[[Results], str]:
    return lambda row: f"{row[contestant][name]:.{digits}f}"


def _ratio(top: tuple[str, str], bottom: tuple[str, str]) -> Callable[[Results], str]:
    return lambda row: f"{row[top[0]][top[1]] / row[bottom[0]][bottom[1]]:.2f}x"


def _verdict(contestant: str) -> Column:
    return "check", lambda row: "passed" if row[contestant]["ok"] else "FAILED"


_TABLES: dict[str, list[Column]] = {
    "Step, ms": [
        *((name, _figure(name, "ms", 2)) for name in _STEPS),
        ("speed-up over peer", _ratio(("peer", "ms"), ("stepgraph", "ms"))),
        ("over Liger", _ratio(("liger", "ms"), ("stepgraph", "ms"))),
        _verdict("stepgraph"),
    ],
    "Peak memory, MiB": [
        *((name, _figure(name, "peak_mb", 0)) for name in _STEPS),
        ("share of peer's", _ratio(("stepgraph", "peak_mb"), ("peer", "peak_mb"))),
        ("estimate / measured", _ratio(("stepgraph", "estimate_mb"), ("stepgraph", "peak_mb"))),
    ],
    "Without the Hopper kernels": [
        ("ms", _figure("no_hopper", "ms", 2)),
        ("speed-up over peer", _ratio(("peer", "ms"), ("no_hopper", "ms"))),
        _verdict("no_hopper"),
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
    """Without the rows and columns of which nothing ran, and then with what each check found."""
    lines, workloads = [], results["workloads"]
    for title, columns in _TABLES.items():
        ran = [
            (n, c) for n, c in columns if {_cell(c, r) for r in workloads.values()} != {"not run"}
        ]
        rows = [[name, *(_cell(c, row) for _, c in ran)] for name, row in workloads.items()]
        if rows := [row for row in rows if set(row[1:]) - {"not run"}]:
            header = [title, *(name for name, _ in ran)]
            lines += [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
            lines.append("")
    for name, row in workloads.items():
        for contestant, figures in row.items():
            if figures.get("alone") is False:
                lines.append(f"- {name}, {contestant}: the GPU was busy when its timing began")
            if report := figures.get("report"):
                shown = report.splitlines()[0] if figures["ok"] else f"FAILED: {report}"
                lines.append(f"- {name}, {contestant}: {shown}")
    return "\n".join([*lines, ""])


def profiles(results: Results) -> str:
    """The longest kernels of each step that was profiled, with their launches."""
    return "".join(
        longest_kernels(f"{name}, {contestant}", figures["kernels"])
        for name, row in results["workloads"].items()
        for contestant, figures in row.items()
        if figures.get("kernels")
    )


def longest_kernels(step: str, times: dict[str, tuple[float, int]]) -> str:
    kernels = list(times.items())
    rest = sum(ms for _, (ms, _) in kernels[_KERNELS_SHOWN:])
    lines = [
        f"Kernels of {step}; ms and launches",
        *(f"{ms:9.3f} {n:4} {k[:110]}" for k, (ms, n) in kernels[:_KERNELS_SHOWN]),
        f"{rest:9.3f}      the rest\n",
    ]
    return "".join(f"{line}\n" for line in lines)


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
    across, down = min(len(rows), _PANELS_ACROSS), -(-len(rows) // _PANELS_ACROSS)
    figure = Figure(figsize=(max(9, 1.8 * across), 0.8 + 2.6 * down), dpi=110, layout="constrained")
    for index, (name, row) in enumerate(rows.items(), 1):
        axes = figure.add_subplot(down, across, index)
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
