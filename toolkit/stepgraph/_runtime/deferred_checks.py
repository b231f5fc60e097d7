"""Checks of values on the device, which the host makes once they arrive, and does not wait for."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError

# The host waits when it is this many checks ahead, so an error is never more than a few runs late.
# The device has those runs queued, and does not idle.
MOST_PENDING = 16


class _Pending(NamedTuple):
    judge: Callable[..., None]
    values: list[Tensor]
    arrived: torch.cuda.Event


def _warn_of(failure: BaseException | None) -> None:
    if failure:
        warnings.warn(f"No later call raised this: {failure}", RuntimeWarning, 1)


class DeferredChecks:
    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()
        self._failure: StepgraphError | None = None
        self.saves: deque[Future[None]] = deque()  # in the background, or failed and not yet raised

    def add(self, judge: Callable[..., None], *values: Tensor) -> None:
        """Call `judge` with the values as they are now, as numbers or lists. It may raise."""
        if values[0].is_cpu:
            self._judge(judge, *values)
            return
        self._receive(leaving=MOST_PENDING - 1)
        copies, arrived = [x.to("cpu", non_blocking=True) for x in values], torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(values[0].device))
        self._pending.append(_Pending(judge, copies, arrived))

    def take_failure(self, *, wait: bool = False) -> StepgraphError | None:
        """The first error since the last one was taken. With `wait`, no check is left unmade."""
        self._receive(leaving=0 if wait else MOST_PENDING)
        failure, self._failure = self._failure, None
        while not failure and self.saves and self.saves[0].done():
            failure = cast(StepgraphError | None, self.saves.popleft().exception())
        return failure

    def drop_failure(self) -> None:
        """Another rank has raised it."""
        self._receive(leaving=0)
        self._failure = None

    def finish_saves(self) -> None:
        """Wait for them, and raise the first one's failure."""
        while self.saves:
            self.saves[0].exception()  # an interrupt leaves it there
            self.saves.popleft().result()

    def close(self) -> None:
        """No call is left to raise an error, so it becomes a warning."""
        for save in self.saves:
            save.add_done_callback(lambda done: _warn_of(done.exception()))
        with suppress(RuntimeError):  # CUDA's own errors have been reported
            if self._pending and torch.cuda.is_current_stream_capturing():  # a wait would end that
                return
            self._receive(leaving=0)
        _warn_of(self._failure)

    def _receive(self, leaving: int) -> None:
        pending = self._pending
        while len(pending) > leaving or (pending and pending[0].arrived.query()):
            judge, values, arrived = pending.popleft()
            arrived.synchronize()
            self._judge(judge, *values)

    def _judge(self, judge: Callable[..., Any], *values: Tensor) -> None:
        try:
            judge(*(value.tolist() for value in values))
        except StepgraphError as error:
            self._failure = self._failure or error.with_traceback(None)
