"""Attention over tokens that were packed into one row, computed in the rows that they come from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from stepgraph._ops.padding import moved, tokens_in

from .call import Call


def fills_rows(call: Call) -> bool:
    """Whether the rows are sure to be mere views of the packed tokens."""
    pairs = zip(call.rows or (), call.parts(), strict=False)
    counts = [(slots.numel(), heads.shape[2]) for slots, heads in pairs]
    return bool(counts) and all(type(a) is type(b) is int and a == b for a, b in counts)


def by_rows(call: Call, attend: Callable[[Call], Tensor]) -> Tensor:
    assert call.rows and call.ranges is not None and call.labels is not None
    queries, keys = call.rows
    maps = [
        (slots, tokens_in(slots.flatten(), heads.shape[2]))
        for slots, heads in zip(call.rows, call.parts(), strict=False)
    ]

    def unpacked(x: Tensor, dims: tuple[int, int], side: int) -> Tensor:
        slots, tokens = maps[side]
        return moved(x, dims, slots.shape, slots.flatten(), tokens, zeros=False)

    dims = (0, 1) if len(call.sources) == 1 else (0, 2)
    sources = [unpacked(x, dims, min(at, 1)) for at, x in enumerate(call.sources)]
    ranges, labels = unpacked(call.ranges, (3, 5), 0), unpacked(call.labels, (2, 4), 1)
    if not fills_rows(call):  # one more term hides the keys that have no slot
        ranges = torch.cat([ranges, torch.ones_like(ranges[:, :1])], 1)
        labels = torch.cat([labels, (keys >= 0).long()[:, None].expand_as(labels[:, :1])], 1)
    out = attend(
        dataclasses.replace(call, sources=sources, ranges=ranges, labels=labels, rows=None)
    )
    tokens = maps[0][1]
    return moved(out, (0, 2), (1, tokens.shape[0]), tokens, queries.flatten(), zeros=True)
