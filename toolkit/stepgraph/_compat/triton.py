"""Triton's launches, which compile a kernel when they first meet it. Some systems lack Triton."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from .patches import Patches


def compilations(function: Callable[[], object]) -> list[Callable[[], object]]:
    """Call `function` and launch nothing. For each launch, what compiles and loads its kernel."""
    found: list[Callable[[], object]] = []

    def run(_: Any, kernel: Any, *args: Any, warmup: bool, **options: Any) -> None:
        found.append(functools.partial(_load, kernel, args, options))

    with Patches() as patches:
        patches.wrap(importlib.import_module("triton.runtime").JITFunction, "run", run)
        function()
    return found


def _load(kernel: Any, args: Any, options: Any) -> object:
    """Giving a compiled kernel a grid builds its launcher."""
    return kernel.warmup(*args, **options)[1, 1, 1]
