"""Assertions for the tests of passes. A failure's message is the comparison's report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ._comparison.compare import compare
from ._comparison.report import Report
from ._ir.errors import StepgraphError, a_kind
from ._rewrite.passes import NOTHING_TO_DO, Pass
from ._rewrite.program import Program

__all__ = ["assert_matches_baseline", "assert_pass_preserves"]


def assert_matches_baseline(
    program: Program, batches: Iterable[Mapping[str, Any]] | None = None, **options: Any
) -> Report:
    """Assert that `sg.compare(program, batches, **options)` passes, and return its report."""
    __tracebackhide__ = True  # pytest then points at the test
    report = compare(program, batches, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def assert_pass_preserves(
    program: Program,
    tested: Pass,
    *,
    then: Iterable[Pass] = (),
    batches: Iterable[Mapping[str, Any]] | None = None,
    **options: Any,
) -> Program:
    """Assert that the optimizing pass `tested` rewrites `program`, and changes none of its results.

    The passes in `then` are applied after it, so that `then=[Backward()]` checks gradients too.
    Returns the result, for assertions on its structure. `options` go to `sg.compare`.
    """
    __tracebackhide__ = True
    if not isinstance(program, Program):
        cause = f"assert_pass_preserves takes a Program first, not {a_kind(program)}."
        raise StepgraphError(cause, "write assert_pass_preserves(program, MyPass())")
    result = program.apply(tested, *then)
    applied = result._body.history[len(program.history)]
    if applied.defining:
        raise StepgraphError(
            f"{applied.name} is a defining pass, so it changes the baseline in the same way.",
            "test it against eager PyTorch",
        )
    if applied.note.startswith(NOTHING_TO_DO):
        raise AssertionError(f"{applied.text} found nothing to do, so this tests nothing of it.")
    assert_matches_baseline(result, batches, **options)
    return result
