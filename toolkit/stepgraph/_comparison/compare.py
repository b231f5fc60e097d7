"""`sg.compare`: the verdict, and the search for the culprit."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.program import Program
from stepgraph._runtime.backends import check_backend

from .report import Report
from .trials import Job, Outcome
from .workers import examine_until_divergence

_MOST_BATCHES = 64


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
    """Run `program` on `backend` and its baseline on the reference back end, and judge them.

    Outputs, buffers and gradients are compared from the same state, then updates from the same
    gradients: first in float64, for logic, then as they are, for rounding. With `rtol`, the one
    test is that each tensor lies within that relative distance of `baseline`'s.
    `batches` are feeds, by default the example. `ranks` starts that many local workers.
    """
    for given in (program, baseline or program):
        if not isinstance(given, Program):
            cause = f"compare takes programs, not a {type(given).__name__}."
            raise StepgraphError(cause, "make one with sg.export(model, inputs)")
    check_backend(backend)
    if not isinstance(ranks, int) or ranks < 1 or (ranks > 1 and dist.is_initialized()):
        raise StepgraphError(
            f"compare cannot start ranks={ranks!r}.",
            "pass a whole number of at least 1; under torchrun leave it out, and all ranks compare",
        )
    if rtol is not None and not (isinstance(rtol, int | float) and 0 <= rtol < float("inf")):
        raise StepgraphError(f"compare cannot take rtol={rtol!r}.", "pass a number such as 1e-2")
    reference = program._baseline if baseline is None else baseline._body
    _check_comparable(program._body, reference)
    job = Job(program._body, reference, _listed(batches), device and str(device), backend, rtol)
    (outcome,) = examine_until_divergence([job], ranks)
    if len(job.batches) == _MOST_BATCHES:
        outcome.notes.append(f"only the first {_MOST_BATCHES} batches were used")
    blames_passes = baseline is None
    culprit = _culprit(program, job, outcome, ranks, blames_passes) if outcome.diverged else None
    return Report(outcome, culprit)


def _listed(batches: Iterable[Mapping[str, Any]] | None) -> list[Mapping[str, Any]]:
    if batches is None:
        return []
    listed = [batches] if isinstance(batches, Mapping) else itertools.islice(batches, _MOST_BATCHES)
    if not (found := list(listed)):
        raise StepgraphError("batches is empty.", "pass at least one feed, or None for the example")
    return found


def _check_comparable(candidate: Body, baseline: Body) -> None:
    if unshared := candidate.feeds.keys() ^ baseline.feeds.keys():
        cause = f"Only one of the two programs has the feed {listing(sorted(unshared))}."
        raise StepgraphError(cause, "compare two programs of the same model")
    if (candidate.every, candidate.trains()) != (baseline.every, baseline.trains()):
        cause = "The two programs do not update their parameters on the same runs."
        raise StepgraphError(cause, "give both an optimizer and the same GradientMerge, or neither")


def _culprit(
    program: Program, job: Job, outcome: Outcome, ranks: int, blames_passes: bool
) -> str | None:
    """The back end, if the program is right without it; else the first pass that makes it wrong."""
    job = dataclasses.replace(job, backend="reference")
    if outcome.backend != "reference" and not examine_until_divergence([job], ranks)[0].diverged:
        return outcome.backend
    suspects = [applied.name for applied in program._body.history if not applied.defining]
    if not blames_passes or not suspects:
        return None
    lineage = program._lineage
    if lineage is None or len(suspects) == 1:
        return suspects[0] if len(suspects) == 1 else None
    # Replay all the defining passes with the first 0, 1, 2... optimizing ones.
    places = [place for place, given in enumerate(lineage.passes) if not given.defining]
    inherited = len(suspects) - len(places)  # applied before the program was loaded
    jobs = []
    for place in places[0 if inherited else 1 :]:
        kept = (p for index, p in enumerate(lineage.passes) if p.defining or index < place)
        jobs.append(dataclasses.replace(job, candidate=lineage.origin.apply(*kept)._body))
    outcomes = examine_until_divergence(jobs, ranks)
    sound = sum(not found.diverged for found in outcomes)
    if inherited and not sound:
        return suspects[0] if inherited == 1 else None
    return suspects[max(inherited - 1, 0) + sound]
