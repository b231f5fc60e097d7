"""Knows how far a call had come in writing the state, when it fails."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto

import torch
from torch import Tensor

from stepgraph._compat.tensors import copy_all, write_count
from stepgraph._ir.context import Context
from stepgraph._lowering.schedule import Schedule

from .randomness import generator_of

_MOST_KEPT_BYTES = 2**16  # of one tensor: enough for counters and for batch norm's statistics


class Progress(Enum):
    UNTOUCHED = auto()
    TORN = auto()  # from before the first write, until the call's bookkeeping is done too
    DONE = auto()


class StateGuard:
    """It tells a write by torch's version counters, so a kernel that writes must advance them."""

    def __init__(self, state: Mapping[str, Tensor], context: Context) -> None:
        self._state, self._context = state, context
        self.progress = Progress.UNTOUCHED

    def begin_writing(self) -> None:
        """Before writes that cannot be told or undone, such as the replay of a CUDA graph."""
        self.progress = Progress.TORN

    @contextmanager
    def running(self, schedule: Schedule, *, assigns_early: bool = False) -> Iterator[None]:
        """Around a real run. With `assigns_early`, small state is kept, to be put back."""
        written = [write.name for write in schedule.writes]
        small = (name for name in written if self._state[name].nbytes <= _MOST_KEPT_BYTES)
        with self.writing([*written, *self._context.buffers], kept=small if assigns_early else ()):
            yield

    @contextmanager
    def writing(self, names: Iterable[str], kept: Iterable[str] = ()) -> Iterator[None]:
        """If the block fails before it writes any of `names` but the `kept`, it leaves no trace."""
        state, generator = self._state, generator_of(self._context.device)
        copies = {name: torch.empty_like(state[name]) for name in kept}
        copy_all(list(copies.values()), [state[name] for name in copies])
        versions = {name: write_count(state[name]) for name in names if name not in copies}
        draws = generator.get_state()
        try:
            self.progress = Progress.TORN
            yield
        except BaseException:
            if all(write_count(state[name]) == version for name, version in versions.items()):
                for name, copy in copies.items():
                    state[name].copy_(copy)
                generator.set_state(draws)
                self.progress = Progress.UNTOUCHED
            raise
