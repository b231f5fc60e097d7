"""Reads a rotary embedding from the formulas of a head's columns, and builds its cos and sin."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph.ir import Draft, at_least_fp32, tensor_type

from .columns import BATCH, POSITIONS, Formula, Table, Term

aten = torch.ops.aten
Entry = tuple[Table, int, float]  # one of a table's numbers, times a factor


@dataclass(frozen=True)
class Rotation:
    """As `norm_rotary` takes it. Without entries, nothing is rotated."""

    cos: tuple[Entry, ...]
    sin: tuple[Entry, ...]
    interleaved: bool

    @staticmethod
    def of(formulas: Sequence[Formula]) -> Rotation | None:
        """Their order is free: if query and key share it, their product is the same."""
        by_sources: dict[tuple[int, ...], list[Formula]] = {}
        for formula in formulas:
            by_sources.setdefault(tuple(sorted(term.column for term in formula)), []).append(
                formula
            )
        pairs = sorted(sources for sources in by_sources if len(sources) == 2)
        half = len(pairs)
        interleaved = half > 1 and pairs[0] == (0, 1)
        if pairs != [(2 * i, 2 * i + 1) if interleaved else (i, half + i) for i in range(half)]:
            return None
        rest = range(2 * half, len(formulas))
        if any(by_sources.get((column,)) != [{Term(column): 1}] for column in rest):
            return None
        cos, sin = {}, {}
        for pair in pairs:
            if len(by_sources[pair]) != 2:
                return None
            for own, formula in zip(pair, by_sources[pair], strict=True):
                for (column, table, index), factor in formula.items():
                    if not table:
                        return None
                    if column == own:
                        cos[own] = table, index, factor
                    else:
                        sin[own] = table, index, -factor if own < column else factor
        tables = (table for table, _, _ in (*cos.values(), *sin.values()))
        if len({table.shape[table.axes.index(BATCH)] for table in tables}) > 1:
            return None
        cos_entries, sin_entries = (tuple(x[c] for c in range(2 * half)) for x in (cos, sin))
        return Rotation(cos_entries, sin_entries, interleaved)

    def tables(self) -> set[Node]:
        return {table.node for table, _, _ in (*self.cos, *self.sin)}


def angles(draft: Draft, entries: tuple[Entry, ...]) -> Node:
    """`[batch or 1, positions, entries]`, in at least fp32."""
    tables = list(dict.fromkeys(table for table, _, _ in entries))
    starts = dict(
        zip(tables, itertools.accumulate((t.count for t in tables), initial=0), strict=False)
    )
    parts = [_by_position(draft, table) for table in tables]
    found = draft.emit(aten.cat.default, parts, 2) if parts[1:] else parts[0]
    indices = [starts[table] + index for table, index, _ in entries]
    if indices != list(range(sum(table.count for table in tables))):
        found = draft.emit(aten.index_select.default, found, 2, torch.tensor(indices))
    if set(factors := [factor for _, _, factor in entries]) != {1}:
        found = draft.emit(
            aten.mul.Tensor, found, torch.tensor(factors, dtype=tensor_type(found).dtype)
        )
    return found


def _by_position(draft: Draft, table: Table) -> Node:
    node, (batch, positions) = table.node, map(table.axes.index, (BATCH, POSITIONS))
    if tensor_type(node).dtype.is_complex:
        node = draft.emit(aten.view_as_real.default, node)
    sizes = [table.shape[dim] for dim in sorted((batch, positions))]
    node = draft.emit(aten.reshape.default, node, [*sizes, table.count])
    node = node if batch < positions else draft.emit(aten.transpose.int, node, 0, 1)
    return draft.cast(node, at_least_fp32(tensor_type(node).dtype))
