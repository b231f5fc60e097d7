"""Runs a candidate beside its baseline, in stages, each run from the same state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import listing
from stepgraph._ir.op import dropout_argument
from stepgraph._ir.variables import SKIPPED
from stepgraph._runtime.groups import choose_device
from stepgraph._runtime.randomness import derived_seed, seeded

from . import measures, variants
from .batches import Batches
from .measures import Finding
from .sides import Observation, Side

# The first update hides wrong betas and bias corrections, and a CUDA graph starts at the second run.
UPDATES = 3
_MOST_SKIPS = 40

Judge = Callable[[int, Sequence[Observation], Mapping[str, Tensor]], Iterable[Finding]]


@dataclass(frozen=True)
class Job:
    candidate: Body
    baseline: Body
    batches: Sequence[Mapping[str, Any]]
    device: str | None
    backend: str
    rtol: float | None


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what could not be exercised; each fails it
    notes: list[str] = field(default_factory=list)
    kernels: dict[str, str] = field(default_factory=dict)
    backend: str = "reference"
    device: str = ""
    ranks: int = 1
    runs: int = 0
    updates: int = 0

    @property
    def diverged(self) -> bool:
        return not all(finding.ok for finding in self.findings)


def examine(job: Job) -> Outcome:
    """Collective under torch.distributed; all ranks get the same outcome."""
    device = choose_device(job.device)
    outcome = Outcome(device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU")
    candidate, baseline = map(variants.showing_gradients, (job.candidate, job.baseline))
    given = set(candidate.table(Table.RAW))
    if unshared := given ^ set(baseline.table(Table.RAW)):
        outcome.gaps.append(
            f"only one of the programs has a gradient for {listing(sorted(unshared))}"
        )
    baseline = variants.given_gradients(baseline, given)
    trial = _Trial(job, device, outcome)
    if job.rtol is None:
        trial.run(
            map(variants.in_float64, (candidate, baseline)),
            "reference",
            lambda run, seen, before: measures.logic_findings(run, seen[0], seen[1], before),
        )
        if outcome.diverged:
            return outcome

    if any(dropout_argument(node) for node in variants.random_nodes(candidate)):
        tested = "; the logic test had it on" if job.rtol is None else ""
        outcome.notes.append(f"dropout was off in the programs' own precision{tested}")
    candidate, own_draws = variants.without_randomness(candidate)
    baseline, draws = variants.without_randomness(baseline)
    draws, rtol = {**own_draws, **draws}, job.rtol
    if rtol is not None:
        trial.run(
            (candidate, baseline),
            job.backend,
            lambda run, seen, _: measures.closeness_findings(run, seen[0], seen[1], rtol),
            draws,
        )
        return outcome
    precision = measures.Precision.of(baseline, device)
    trial.run(
        (candidate, baseline, variants.in_float64(baseline)),
        job.backend,
        lambda run, seen, _: measures.rounding_findings(run, seen[0], seen[1], seen[2], precision),
        draws,
    )
    return outcome


@dataclass(frozen=True)
class _Trial:
    job: Job
    device: torch.device
    outcome: Outcome

    def run(
        self,
        bodies: Iterable[Body],
        backend: str,
        judge: Judge,
        draws: Mapping[str, Node] | None = None,
    ) -> None:
        """The first body leads. The others start each run from its state, and use its gradients."""
        outcome, (first, *rest) = self.outcome, bodies
        leader = Side(first, first.axes, self.device, backend)
        followers = [Side(body, first.axes, self.device) for body in rest]
        outcome.backend, outcome.ranks = leader.backend_name, leader._mesh.world_size
        outcome.runs = outcome.updates = 0
        batches, ranks = Batches(self.job.candidate, self.job.batches), leader.data_size
        trains = SKIPPED in first.variables
        least_runs = max(-(-len(self.job.batches) // ranks), UPDATES * first.every)
        most_runs = least_runs + _MOST_SKIPS * first.every
        compared: set[str] = set()
        before = leader.state()
        for run in range(most_runs):
            feeds = batches.feeds(run, leader.data_rank, ranks, draws or {})
            seen: list[Observation] = []
            for side in (leader, *followers):
                # The first run shows that the programs also start alike.
                side.restore(before if seen and run else {})
                with seeded(self.device, derived_seed("compare", run)):
                    seen.append(side.observe(feeds, seen[0].gradients if seen else {}))
            rank = leader._mesh.world_rank
            found = [dataclasses.replace(f, rank=rank) for f in judge(run, seen, before)]
            exercised = _exercised(seen[0], found)
            for of_rank, stages in _from_all_ranks((found, exercised)):
                outcome.findings += of_rank
                compared |= stages
            before, outcome.runs = seen[0].state, run + 1
            if trains and outcome.runs % first.every == 0:
                outcome.updates += not before[SKIPPED]
            needed = {measures.GRADIENT if seen[0].gradients else measures.OUTPUT}
            enough = (outcome.updates >= UPDATES or not trains) and needed <= compared
            if outcome.diverged or (outcome.runs >= least_runs and (enough or not trains)):
                break
        outcome.kernels = leader.kernels
        if not enough and not outcome.diverged:
            applied = f", and {outcome.updates} of {UPDATES} updates were applied" if trains else ""
            finite = "some" if needed <= compared else "no"
            gap = (
                f"in {outcome.runs} runs, {finite} {min(needed)}s were finite and not zero{applied}"
            )
            outcome.gaps += [gap] if gap not in outcome.gaps else []


def _exercised(seen: Observation, findings: Sequence[Finding]) -> set[str]:
    """The stages in which something was compared that a bug could have changed."""
    stages = {finding.stage for finding in findings}
    telling = {
        measures.OUTPUT: any(x.isfinite().any() for x in seen.outputs.values()),
        measures.GRADIENT: not seen.overflowed and any(x.any() for x in seen.gradients.values()),
    }
    return {stage for stage, tells in telling.items() if tells and stage in stages}


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered
