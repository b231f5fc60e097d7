"""Assertions for the tests of passes and ops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from stepgraph._comparison.compare import compare
from stepgraph._comparison.report import Report
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.op import Op
from stepgraph._ops.samples import Sample, samples
from stepgraph._rewrite.passes import NOTHING_TO_DO, Pass
from stepgraph._rewrite.program import Program
from stepgraph._runtime.devices import choose_device

from . import _op_checks

__all__ = [
    "Sample",
    "assert_matches_baseline",
    "assert_op_works",
    "assert_pass_preserves",
    "samples",
]


def assert_matches_baseline(
    program: Program, batches: Iterable[Mapping[str, Any]] | None = None, **options: Any
) -> Report:
    """Assert that `sg.compare` passes, and return its report. A failure's message is the report.

    Args:
        program: The program to judge.
        batches: As for `sg.compare`.
        **options: The other options of `sg.compare`.

    Example:
        >>> report = sg.testing.assert_matches_baseline(forward.apply(P.FuseLinears()))
    """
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
    """Assert that an optimizing pass rewrites a program and changes none of its results.

    It returns the rewritten program, for assertions on its structure.

    Args:
        program: What the pass is applied to.
        tested: The pass. It is a failure if it finds nothing to do.
        then: Passes to apply after it, so that `[Backward()]` checks the gradients too.
        batches: As for `sg.compare`.
        **options: The other options of `sg.compare`.

    Example:
        >>> fused = sg.testing.assert_pass_preserves(forward, P.FuseLinears(), then=[P.Backward()])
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


def assert_op_works(op: Op, *, device: str | None = None, deterministic: bool = True) -> None:
    """Assert that an op does what it declares, on the inputs that `samples` has registered for it.

    Each implementation for the device must serve a sample. Its results and gradients must match
    float64, and its custom ops must pass `torch.library.opcheck`. The sharding rule and the count
    of operations must be true, and a program with the op must save and load.

    Args:
        op: What `sg.op` returned.
        device: Where to test; by default the GPU if there is one.
        deterministic: Ask for the same bits in a second run.

    Example:
        >>> @sg.op("example")
        ... def doubled(x):
        ...     return x + x
        >>> @sg.testing.samples(doubled, reference=lambda x: 2 * x)
        ... def rows(dtype):
        ...     yield sg.testing.Sample(torch.randn(3, 40, dtype=dtype))
        >>> sg.testing.assert_op_works(doubled)
    """
    __tracebackhide__ = True
    if not isinstance(op, Op):
        cause = f"assert_op_works takes an op, not {a_kind(op)}."
        raise StepgraphError(cause, "define it with sg.op")
    if next(_op_checks.cases(op, choose_device("cpu")), None) is None:
        raise AssertionError(f"{op.name} has no samples. Register some with sg.testing.samples.")
    _op_checks.check_on(op, choose_device(device), deterministic=deterministic)
    _op_checks.check_traits(op)
    _op_checks.check_file(op)
