"""Shows long work on a terminal, and writes nothing anywhere else."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

QUIET_SECONDS = 2.0

_shown: ContextVar[Any] = ContextVar("shown", default=None)  # the bars of the outermost work


@contextmanager
def progress(
    what: str, total: int | None = None, *, at_once: bool = False
) -> Iterator[Callable[..., None]]:
    """A bar that appears after QUIET_SECONDS, and leaves no trace. Work within it adds a line.

    Yields `update(description=, completed=, advance=)`. Work that prints asks for it `at_once`.
    """
    if not (sys.stderr and sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"):
        yield lambda **changes: None
        return
    with ExitStack() as stack:
        outer = _shown.get()
        bars = outer or stack.enter_context(_display(at_once))
        task = bars.add_task(what, total=total)
        if outer:
            stack.callback(bars.remove_task, task)
        yield lambda **changes: bars.update(task, **changes)


@contextmanager
def _display(at_once: bool) -> Iterator[Any]:
    from rich import progress as columns
    from rich.console import Console

    bars = columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.TaskProgressColumn("{task.completed}/{task.total}"),
        columns.TimeElapsedColumn(),
        columns.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        # The timer's thread must not swap the streams under code that is being traced.
        redirect_stdout=at_once and sys.stdout.isatty(),
        redirect_stderr=at_once,
    )
    token, timer = _shown.set(bars), threading.Timer(0 if at_once else QUIET_SECONDS, bars.start)
    try:
        timer.start()
        timer.join(None if at_once else 0)
        yield bars
    finally:
        _shown.reset(token)
        timer.cancel()
        timer.join()
        if bars.live.is_started:
            bars.stop()
