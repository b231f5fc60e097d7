"""Ends a rank whose GPU waits for ever in a collective.

torch's own watchdog does not see collectives that a CUDA graph replays. The main thread is then
blocked inside CUDA, where no exception can reach it, so like torch's this one ends the process.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn, Protocol

import torch

from stepgraph._ir.errors import StepgraphError

from .store_barrier import SAME_CALLS

_SECONDS_BETWEEN_LOOKS = 0.5
_SHARE_OF_TIMEOUT = 0.9  # come before torch's watchdog, which gives no reason


class Event(Protocol):
    def query(self) -> bool: ...


class Watchdog:
    def __init__(self, rank: int, device: torch.device, whereabouts: Callable[[], str]) -> None:
        self._rank, self._device, self._whereabouts = rank, device, whereabouts
        self._pending: deque[tuple[Event, float]] = deque()
        self._progress = 0.0  # when the oldest pending run came to the front
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def expect(self, event: Event, timeout: float) -> None:
        """`event` must happen within `timeout` seconds of the one before it."""
        with self._lock:
            self._drop_finished()
            if not self._pending:
                self._progress = time.monotonic()
            self._pending.append((event, timeout))
            if not self._thread:
                self._thread = threading.Thread(target=self._watch, name="stepgraph", daemon=True)
                self._thread.start()

    def forget(self) -> None:
        with self._lock:
            self._pending.clear()

    def _drop_finished(self) -> None:
        while self._pending and self._pending[0][0].query():
            self._pending.popleft()
            self._progress = time.monotonic()

    def _is_overdue(self) -> bool:
        waited = time.monotonic() - self._progress
        return bool(self._pending) and waited > self._pending[0][1] * _SHARE_OF_TIMEOUT

    def _watch(self) -> None:
        if self._device.type == "cuda":  # or a query from this thread would open a context on GPU 0
            torch.cuda.set_device(self._device)
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with self._lock:
                self._drop_finished()
                if not self._pending:
                    self._thread = None
                    return
                if self._is_overdue():
                    self._give_up(self._pending[0][1])

    def _give_up(self, timeout: float) -> NoReturn:
        cause = (
            f"A run on rank {self._rank} did not finish within the timeout of {timeout:g} s: "
            f"another rank has died, or has not made the same run. {self._whereabouts()}"
        )
        error = StepgraphError(cause.strip(), SAME_CALLS)
        print(f"stepgraph.StepgraphError: {error}", file=sys.stderr, flush=True)
        os._exit(1)
