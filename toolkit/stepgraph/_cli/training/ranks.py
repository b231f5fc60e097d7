"""What the ranks of a run tell each other, and how a signal to any of them stops them all."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


class Ranks:
    """They talk through the hosts, so that no question waits for a GPU."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self.is_first = self._group is None or dist.get_rank() == 0
        self._signal = 0

    def from_first(self, value: Any) -> Any:
        values = [value]
        if self._group is not None:
            dist.broadcast_object_list(values, 0, self._group)
        return values[0]

    def stop_signal(self) -> int:
        """The number of a signal that any rank has caught, or 0. Collective."""
        if self._group is None:
            return self._signal
        number = torch.tensor(self._signal, device="cpu")
        dist.all_reduce(number, dist.ReduceOp.MAX, self._group)
        return int(number)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Only notes them, so that a run ends between two updates. A second Ctrl-C ends it now."""

        def catch(number: int, frame: Any) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        numbers = [
            n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN
        ]
        handlers = {number: signal.signal(number, catch) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
