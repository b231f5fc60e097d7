"""`sg.compare`: checks its arguments, and gives the verdict."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, a_kind, listing
from stepgraph._ir.evaluation import plain_torch
from stepgraph._ir.parallel.mesh import TENSOR
from stepgraph._ir.progress import progress
from stepgraph._rewrite.program import Program
from stepgraph._runtime.backends import check_backend
from stepgraph._runtime.devices import choose_device

from .batches import MOST_BATCHES, collect
from .culprits import find_culprit
from .examination import examine
from .jobs import Job
from .report import Report
from .workers import on_ranks


def compare(
    program: Program,
    batches: Iterable[Mapping[str, Any]] | None = None,
    *,
    baseline: Program | None = None,
    device: torch.device | str | None = None,
    backend: str = "auto",
    ranks: int = 1,
    rtol: float | None = None,
) -> Report:
    """Run a program beside its baseline, and return a Report that names the pass that broke it.

    Outputs, buffers and gradients are compared from the same state, then updates from the same
    gradients: first in float64, for logic, then as they are, for rounding.

    Args:
        program: The program to judge.
        batches: At most 64 feeds; by default the example. When they run out, they are repeated with
            variations.
        baseline: Another program of the same model, in place of `program.baseline()`. No pass is
            then blamed.
        device: As for Executor.
        backend: As for Executor. The baseline always runs on the reference back end.
        ranks: Start so many local workers. Under torchrun leave it out, and call on every rank.
        rtol: Ask only that each tensor, and each parameter's update, lie within this relative
            distance of the baseline's.

    Example:
        >>> sg.compare(program).ok
        True
    """
    for given in (program, program if baseline is None else baseline):
        if not isinstance(given, Program):
            cause = f"compare takes programs, not {a_kind(given)}."
            raise StepgraphError(cause, "make one with sg.export(model, inputs)")
    check_backend(backend)
    program, baseline = program._materialized(), baseline and baseline._materialized()
    body, reference = program._body, program._baseline if baseline is None else baseline._body
    _check_ranks(ranks, body)
    if rtol is not None and not (isinstance(rtol, int | float) and 0 <= rtol < math.inf):
        raise StepgraphError(f"compare cannot take rtol={rtol!r}.", "pass a number such as 1e-2")
    if baseline is not None:
        _check_comparable(body, reference)
    with progress("comparing") as update, plain_torch(choose_device(device)):
        feeds = [] if batches is None else collect(body, batches)
        place = None if device is None else str(device)
        job = Job(body, reference, feeds[:MOST_BATCHES], place, backend, rtol, baseline is None)
        outcome = on_ranks(ranks, examine, job)
        own = program if job.own_baseline else None
        culprit = outcome.culprit
        if outcome.diverged and not culprit:
            update(description="comparing: looking for the pass at fault")
            culprit = find_culprit(own, job, outcome, ranks)
    if len(feeds) > MOST_BATCHES:
        outcome.notes.append(f"only the first {MOST_BATCHES} batches were used")
    if body is reference and outcome.backend == "reference" and not outcome.diverged:
        outcome.notes.append("no pass optimizes the program, so it was compared with itself")
    elif body.reduced and outcome.ranks == 1 and not outcome.diverged:
        outcome.notes.append("on one rank nothing is communicated; ranks=2 checks the collectives")
    return Report(outcome, culprit)


def _check_ranks(ranks: int, body: Body) -> None:
    launched = dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1
    if type(ranks) is not int or ranks < 1 or (ranks > 1 and launched):
        raise StepgraphError(
            f"compare cannot start ranks={ranks!r}.",
            "pass a whole number of at least 1; under torchrun leave it out, and all ranks compare",
        )
    others = (size for axis, size in body.axes.items() if axis != TENSOR)
    least = body.axes.get(TENSOR, 1) * math.lcm(*others)
    if not launched and ranks % least:
        cause = f"The program is sharded over {least} ranks, so it cannot run on {ranks}."
        raise StepgraphError(cause, f"pass ranks={least}, or a multiple of it")


def _check_comparable(candidate: Body, baseline: Body) -> None:
    if unshared := candidate.feeds.keys() ^ baseline.feeds.keys():
        cause = f"Only one of the two programs has the feed {listing(sorted(unshared))}."
        raise StepgraphError(cause, "compare two programs of the same model")
    if (candidate.every, candidate.trains()) != (baseline.every, baseline.trains()):
        cause = "The two programs do not update their parameters on the same runs."
        raise StepgraphError(cause, "give both an optimizer and the same GradientMerge, or neither")
