"""Finds what makes a program differ from its baseline: the back end, or one of its passes."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

import torch

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._rewrite.passes import NOTHING_TO_DO
from stepgraph._rewrite.program import Program

from .examination import examine
from .jobs import Job, Outcome
from .tolerances import Logic
from .workers import on_ranks

# A program on the way to the candidate, and the passes that it has and the one before it lacks.
_Step = tuple[Program, list[str]]


def find_culprit(program: Program | None, job: Job, outcome: Outcome, ranks: int) -> str | None:
    """Also refines `outcome`'s first divergence. Without `program`, no pass is blamed."""
    steps = _steps(program) if program else [(Program(job.candidate, job.baseline), [])]
    logic_only = outcome.test == Logic.name
    job = dataclasses.replace(job, backend="reference", logic_only=logic_only, locate=True)
    # Each meets its own baseline, since a defining pass may draw other numbers when replayed.
    pairs = [(step._body, step._baseline) for step, _ in steps]
    index, found = on_ranks(ranks, _first_to_diverge, job, pairs)
    if not found.diverged:
        return outcome.backend if outcome.backend != "reference" else None
    outcome.divergence = found.divergence or outcome.divergence
    suspects = steps[index][1]
    if len(suspects) > 1:
        outcome.notes.append(
            f"the culprit is one of {listing(suspects)}; to learn which, compare the program in "
            "the process that applies them"
        )
    return suspects[0] if len(suspects) == 1 else None


def _steps(program: Program) -> list[_Step]:
    """All the defining passes with the first 1, 2, 3... optimizing ones. The last is `program`."""
    history, lineage = program._body.history, program._lineage
    passes = lineage.passes if lineage else ()
    inherited = len(history) - len(passes)  # applied before the program was loaded
    places = [
        place
        for place, applied in enumerate(history)
        if not applied.defining and not applied.note.startswith(NOTHING_TO_DO)
    ]
    steps: list[_Step] = []
    suspects: list[str] = []
    for place, following in itertools.pairwise(places):
        suspects.append(history[place].name)
        if lineage and following >= inherited:
            kept = [p for i, p in enumerate(passes, inherited) if p.defining or i < following]
            try:
                with torch.random.fork_rng(devices=[]):
                    steps.append((lineage.origin.apply(*kept), suspects))
            except StepgraphError:  # a later defining pass needs the next optimizing one
                continue
            suspects = []
    return [*steps, (program, suspects + [history[place].name for place in places[-1:]])]


def _first_to_diverge(job: Job, pairs: Sequence[tuple[Body, Body]]) -> tuple[int, Outcome]:
    """By bisection. If even the last agrees, its outcome says so."""
    outcomes: dict[int, Outcome] = {}

    def diverges(index: int) -> bool:
        candidate, baseline = pairs[index]
        outcomes[index] = examine(dataclasses.replace(job, candidate=candidate, baseline=baseline))
        return outcomes[index].diverged

    last = len(pairs) - 1
    index = bisect.bisect_left(range(last), True, key=diverges) if diverges(last) else last
    return index, outcomes[index]
