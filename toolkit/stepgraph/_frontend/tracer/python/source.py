"""Finds the user's line: the innermost one that is neither torch's, Python's nor ours."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

import mpmath
import sympy
import torch

import stepgraph
from stepgraph._ir.errors import StepgraphError

_LIBRARIES = tuple(
    os.path.dirname(str(module.__file__)) + os.sep
    for module in (torch, sympy, mpmath, stepgraph)  # torch computes sizes with the middle two
)
_FRONTEND = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PYTHON = os.path.dirname(contextlib.__file__) + os.sep
_INCIDENTAL = ("<frozen importlib", f"{_PYTHON}logging", f"{_PYTHON}warnings")
_BUILT_IN = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


@functools.cache
def is_users(file: str) -> bool:
    is_pythons = file.startswith((_PYTHON, "<frozen")) and "-packages" not in file
    return not (is_pythons or file.startswith(_LIBRARIES))


def is_own(file: str) -> bool:
    """Whether the user wrote it, rather than installed it."""
    return is_users(file) and "-packages" + os.sep not in file


def file_of(frame: FrameType) -> str:
    """A method that `dataclass` has written belongs to its class's file."""
    file = frame.f_code.co_filename
    return frame.f_globals.get("__file__") or file if file == "<string>" else file


def is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    package = str(vars(module).get("__name__")).partition(".")[0]
    return is_users(file) if file else package not in (*sys.builtin_module_names, "torch")


def is_incidental(frame: FrameType) -> bool:
    """Whether the frame runs for an import, a log line or a `print` of the model's."""
    printing = [getattr(getattr(s, "write", None), "__code__", 0) for s in (sys.stdout, sys.stderr)]
    for each, _ in traceback.walk_stack(frame):
        if each.f_code.co_filename.startswith(_FRONTEND):
            return False
        if each.f_code.co_filename.startswith(_INCIDENTAL) or each.f_code in printing:
            return True
    return False


def is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return not cls.__flags__ & _BUILT_IN and is_users(file or "")


def _first_of(frames: Iterable[tuple[FrameType, int]]) -> str:
    files = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((f"{file}:{line}" for file, line in files if is_users(file)), "")


def current_line() -> str:
    frame: FrameType | None = sys._getframe(1)  # a plain loop, since each op asks
    while frame and not is_users(file := frame.f_code.co_filename):
        frame = frame.f_back
    return f"{file}:{frame.f_lineno}" if frame else ""


def current_place() -> str:
    """The same on every machine. It also has the caller's line, if that is in another file."""
    lines: dict[str, str] = {}
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if lines and (file.startswith(_FRONTEND) or len(lines) == 2):
            break
        if is_users(file):
            lines.setdefault(file, f"{os.path.basename(file)}:{line}")
    return ", called from ".join(lines.values()) or "one of torch's layers"


def line_of(error: BaseException) -> str:
    return _first_of(reversed(list(traceback.walk_tb(error.__traceback__)))) or current_line()


def line_that_causes(happened: Callable[[], bool], run: Callable[[], object]) -> str:
    """The line of `run` after which `happened` first holds. Slow, so only for error messages."""
    latest, found = current_line(), False

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal latest, found
        if found or not is_users(frame.f_code.co_filename):
            return None
        found = happened()
        if not found and event == "line":
            latest = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        elif not found and event == "return" and frame.f_back:
            latest = _first_of(traceback.walk_stack(frame.f_back))
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        with contextlib.suppress(Exception):
            run()
    finally:
        sys.settrace(previous)
    return latest


class LeavesTorch(StepgraphError):
    """The model computes with something else than torch's ops, such as a kernel of its own."""


def refusal(
    what: str, fix: str, line: str | None = None, kind: type[StepgraphError] = StepgraphError
) -> StepgraphError:
    """`what` completes the sentence "The model ..."."""
    line = current_line() if line is None else line
    return kind(f"The model {what}." + (f"\n  at:  {line}" if line else ""), fix)
