"""What passes say of the layers that they fuse or leave, and the text of `program.explain()`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from .nodes import Info


@dataclass(frozen=True)
class Remark:
    """One layer, and the op that it was fused into or the reason why it was not."""

    layer: str  # its kind, such as "attention"
    module: str = ""
    source: str = ""
    op: str = ""
    reason: str = ""

    @staticmethod
    def on(nodes: Node | Sequence[Node], layer: str, *, op: str = "", reason: str = "") -> Remark:
        """The layer's module is the innermost that ran all the nodes, and its line the first's."""
        given = [nodes] if isinstance(nodes, Node) else nodes
        about = [node.meta.get("info", Info()) for node in given]
        levels = zip(*(each.module.split(".") for each in about), strict=False)
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
        return Remark(layer, ".".join(names[0] for names in shared), about[0].source, op, reason)

    @property
    def place(self) -> tuple[str, str]:
        return self.module, os.path.basename(self.source)


def explanation(remarks: Iterable[tuple[str, Remark]]) -> str:
    """A section for each kind of layer. Each remark comes with the name of its pass."""
    sections: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for name, remark in remarks:
        module, source = remark.place
        verdict = f"fused into {remark.op} by {name}" if remark.op else "not fused"
        if remark.reason:
            verdict += f"{name and ' by '}{name}: {remark.reason}"
        block = ".".join("*" if part.isdigit() else part for part in module.split("."))
        entries = sections.setdefault(remark.layer, {})
        entries.setdefault((block, source, verdict), []).append(module)
    lines = []
    for layer, entries in sections.items():
        lines.append(layer)
        for (_, source, verdict), modules in entries.items():
            times = f", {len(modules)} times" if modules[1:] else ""
            lines.append(f"  {_joined(modules) or 'the model'}{source and f' ({source})'}{times}")
            lines.append(f"    {verdict}")
    return "\n".join(lines) or "The program has no attention, norm, MLP, loss or expert layer."


def _joined(modules: list[str]) -> str:
    """`layers.{0-2,5}.mlp` for paths that differ only in their numbers."""
    columns = zip(*(module.split(".") for module in modules), strict=True)
    return ".".join(
        names[0] if len(set(names)) == 1 else _ranges(sorted({*map(int, names)}))
        for names in columns
    )


def _ranges(numbers: list[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    return "{" + ",".join(f"{r[0]}-{r[-1]}" if r[1:] else str(r[0]) for r in runs) + "}"
