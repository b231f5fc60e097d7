"""What an out-of-memory error says of the step's memory, and of the options that make it fit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from stepgraph._ir.body import Body, Budget
from stepgraph._lowering.values import byte_text
from stepgraph._rewrite.program import Program

from .feeds import checked_feeds
from .memory import estimate_memory

_USABLE = 0.95  # of the room; the allocator's blocks leave gaps


class Adviser:
    """Remembers its advice, which takes seconds, since a caller may try one size many times."""

    def __init__(self, body: Body, device: torch.device) -> None:
        self._body, self._device = body, device
        self._given: dict[str, str] = {}

    def advise(self, feed: Mapping[str, Any] | None, ranks: int, own_bytes: int) -> str:
        key = repr(feed and checked_feeds(self._body, feed)[1])
        if key not in self._given:
            self._given[key] = _advice(self._body, feed, ranks, room_on(self._device, own_bytes))
        return self._given[key]


def _advice(body: Body, feed: Mapping[str, Any] | None, ranks: int, room: int | None) -> str:
    """`room` is what the executor could have of its GPU, if that is known."""
    estimate = estimate_memory(Program(body), feed, ranks=ranks)
    limit = int(_USABLE * room) if room else 0
    if estimate.peak_bytes <= limit:
        ways = ["free what else takes the GPU's memory, fetch less, or use the compiled back end"]
    else:
        ways = estimate.ways_to_fit(limit)
        leaner = Program(dataclasses.replace(body, budget=Budget(limit)))
        planned = estimate_memory(leaner, feed, ranks=ranks).peak_bytes
        if planned < estimate.peak_bytes and (planned <= limit or not room):
            gib = math.ceil(100 * max(planned, limit) / 2**30) / 100
            ways.insert(0, f"pass memory={gib} to P.training, which applies P.FitMemory({gib})")
    available = f", and has {byte_text(room)}" if room else ""
    needs = f"By sg.estimate_memory the step needs {byte_text(estimate.peak_bytes)}{available}:"
    return f"{'; or '.join(ways)}\n{needs}\n{estimate}"


def room_on(device: torch.device, own_bytes: int) -> int | None:
    """What this process may still take, with what the executor holds already."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    most = min(free + torch.cuda.memory_reserved(device), int(allowed))
    return most - torch.cuda.memory_allocated(device) + own_bytes
