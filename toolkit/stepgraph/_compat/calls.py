"""Hears of each Python function just before it runs. Python 3.12 has a cheaper way to than 3.11."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

# Returns whether it has heard enough of the frame's function.
Listener = Callable[[FrameType], bool]

if sys.version_info >= (3, 12):

    @contextmanager
    def listening(listener: Listener) -> Iterator[None]:
        monitoring, thread = sys.monitoring, threading.get_ident()
        tool = next(number for number in (4, 3, 5, 2) if monitoring.get_tool(number) is None)

        def on_start(code: CodeType, offset: int) -> Any:
            is_done = threading.get_ident() == thread and listener(sys._getframe(1))
            return monitoring.DISABLE if is_done else None

        monitoring.use_tool_id(tool, "stepgraph")
        monitoring.register_callback(tool, monitoring.events.PY_START, on_start)
        monitoring.set_events(tool, monitoring.events.PY_START)
        monitoring.restart_events()
        try:
            yield
        finally:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, monitoring.events.PY_START, None)
            monitoring.free_tool_id(tool)

    def unheard(function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

else:

    @contextmanager
    def listening(listener: Listener) -> Iterator[None]:
        def on_call(frame: FrameType, event: str, _: Any) -> None:
            listener(frame)

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def unheard(function: Callable[..., Any], *args: Any) -> Any:
        """Call a function that the listener has no use for: listening halves Python's speed."""
        previous = sys.gettrace()
        if getattr(previous, "__module__", None) != __name__:
            return function(*args)
        sys.settrace(None)
        try:
            return function(*args)
        finally:
            sys.settrace(previous)
