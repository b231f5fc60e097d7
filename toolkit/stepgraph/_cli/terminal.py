"""What the command prints. Results go to stdout and all else to stderr; pipes get plain text."""

from __future__ import annotations

import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import typer

from stepgraph._ir.errors import StepgraphError

FAILED_COMPARISON, BAD_INPUT, INTERNAL_ERROR, INTERRUPTED = 1, 2, 3, 130

# Patterns, and the styles of what they match.
PROGRAM = {
    r"(?m)^(feed|where|mesh|param|buffer|const|state|window|report|copy|flat|fetch)\b": "bold",
    r"(?m)^(step|update every \d+):": "bold",
    r"\b(b?f\d+|[iuc]\d+|bool)\[[^]]*\]": "cyan",
    r"(?<= = )\w+": "green",
    r"(?m)(^|  )#.*": "dim",
}
DIFF = {r"(?m)^\+.*": "green", r"(?m)^-.*": "red", r"(?m)^(@@|===).*": "cyan"}
EXPLANATION = {r"(?m)^\w.*": "bold", r"(?m)^ +fused": "green", r"(?m)^ +not fused": "yellow"}
REPORT = {r"\bOK\b|\bok\b": "green", r"\bFAILED\b": "bold red"}
_LABELS = {r"^error:": "bold red", r"^warning:": "yellow", r"(?m)^  fix:": "bold"}

# torch reports these as plain RuntimeErrors, though the cause lies in the user's input.
_TORCH_FAILURES = {
    "out of memory|can't allocate memory": "use a smaller --batch-size, or a larger machine",
    "device-side assert|index .*out of (bounds|range)": "check the labels and indices in the data",
}


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _write(text: str, styles: Mapping[str, str], stream: Any) -> None:
    if not stream.isatty():
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for pattern, style in styles.items():
        styled.highlight_regex(pattern, style)
    Console(file=stream).print(styled, soft_wrap=True)


def say(text: str, styles: Mapping[str, str] | None = None) -> None:
    if _is_first_rank():
        _write(text, styles or {}, sys.stdout)


def note(text: str) -> None:
    if _is_first_rank():
        _write(text, _LABELS, sys.stderr)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Bad input gets one message. A traceback means a bug, and never passes for a verdict."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    except Exception as error:
        if (known := _as_bad_input(error)) is None:
            traceback.print_exc()
            raise typer.Exit(INTERNAL_ERROR) from None
        _write(f"error: {known}", _LABELS, sys.stderr)
        raise typer.Exit(BAD_INPUT) from None


def _as_bad_input(error: Exception) -> StepgraphError | None:
    if isinstance(error, StepgraphError):
        return error
    reason = "out of memory" if isinstance(error, MemoryError) else str(error).partition("\n")[0]
    for pattern, fix in _TORCH_FAILURES.items():
        if isinstance(error, RuntimeError | MemoryError) and re.search(pattern, reason):
            return StepgraphError(f"The run failed: {reason}", fix)
    return None
