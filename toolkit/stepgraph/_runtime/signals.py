"""Holds signals back while a call changes the state, so that their handlers find a whole step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# Ctrl-C, and what schedulers send before they end a job.
_HELD = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if name in dir(signal)]


@contextmanager
def deferred(can_stop: Callable[[], bool]) -> Iterator[None]:
    """Run Python's handlers of these signals when the block ends, or on a second signal.

    A plain Ctrl-C acts at once while `can_stop()`, as it should during a compilation. A script's
    own handler waits even then: it may well call `save`.
    """
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    handlers = {number: found for number in _HELD if callable(found := signal.getsignal(number))}
    held: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if number in held:
            held.remove(number)
            handlers[number](number, frame)
        elif not (handlers[number] is signal.default_int_handler and can_stop()):
            held.append(number)
            return
        handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in held:
            handlers[number](number, None)
