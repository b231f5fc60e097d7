"""Checks of values on the device, which the host makes once they arrive, and does not wait for."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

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


class DeferredChecks:
    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()
        self._failure: StepgraphError | None = None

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
        return failure

    def close(self) -> None:
        """No call is left to raise an error, so it becomes a warning."""
        with suppress(RuntimeError):  # CUDA's own errors have been reported
            if self._pending and torch.cuda.is_current_stream_capturing():  # a wait would end that
                return
            self._receive(leaving=0)
        if self._failure:
            warnings.warn(f"No later call raised this: {self._failure}", RuntimeWarning, 1)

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
