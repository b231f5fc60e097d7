"""Which dimensions of the feeds are dynamic, and what they are called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.sizes import Size
from stepgraph._ir.symbolic import to_size

Axis = tuple[str, int]  # a feed, and one of its dimensions


class Dimensions:
    def __init__(self, example: dict[str, Tensor], dynamic: Mapping[str, Sequence[Any]]) -> None:
        self.example = example
        self._named = {(f, d): n for f, names in dynamic.items() for d, n in enumerate(names) if n}
        sizes = {example[feed].shape[dim] for feed, dim in self._named}
        self._free = [
            (feed, dim)
            for feed, tensor in example.items()
            for dim, size in enumerate(tensor.shape)
            if dim == 0 or size in sizes
        ]
        self.names: dict[Any, str | int] = {}
        self.dims: dict[str, int] = {}
        self.conditions: tuple[Size, ...] = ()

    def traceable(self) -> tuple[Tensor, ...]:
        """The example, with dynamic sizes of 1 tiled to 2: torch takes a 1 for a constant."""
        return tuple(
            x.repeat(
                [2 if n == 1 and (feed, d) in self._free else 1 for d, n in enumerate(x.shape)]
            )
            if x.dim()
            else x
            for feed, x in self.example.items()
        )

    def request(self) -> tuple[dict[int, Any], ...]:
        auto = torch.export.Dim.AUTO
        return tuple({d: auto for f, d in self._free if f == feed} for feed in self.example)

    def resolve(self, traced: Mapping[str, Tensor]) -> None:
        """Name the symbols that tracing left free."""
        sizes = {(f, d): traced[f].shape[d] for f, d in self._free}
        free = {axis: size.node for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
        free = {axis: node for axis, node in free.items() if node.expr.is_Symbol}
        if not free:
            return
        shapes = next(iter(free.values())).shape_env
        guards = [shapes.replace(guard.expr) for guard in shapes.guards]
        for axis in sorted(free, key=lambda axis: (axis not in self._named, axis[1])):
            symbol, hint = free[axis].expr, int(free[axis].hint)
            if symbol in self.names:
                continue
            linked = {s for g in guards if symbol in g.free_symbols for s in g.free_symbols}
            twins = [
                other
                for other in sorted(free, key=lambda other: other[1] != axis[1])
                if free[other].expr in linked & self.names.keys() and free[other].hint == hint
            ]
            if axis in self._named:
                name: str | int = self._named[axis]
            elif twins:
                name = self.names[free[twins[0]].expr]
            elif axis[1] == 0:
                name = "batch" if self.dims.get("batch", hint) == hint else f"{axis[0]}_rows"
            else:
                name = hint
            self.names[symbol] = name
            if isinstance(name, str):
                self.dims[name] = hint
        found = (to_size(guard, self.names) for guard in guards)
        self.conditions = tuple(dict.fromkeys(c for c in found if isinstance(c, Size)))
