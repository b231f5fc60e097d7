"""Runs a candidate beside its baseline for one test, each run from the same state."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.parallel.placement import Partial
from stepgraph._ir.state.variables import LEARNING_RATE, SKIPPED, Kind, gradient_name
from stepgraph._lowering.schedule import Blocks, make_schedule
from stepgraph._runtime.randomness import derived_seed, seeded

from .batches import Batch, Batches
from .jobs import Job, Outcome
from .locating import Sketches, first_divergence
from .measures import Meter, Sample, Stage
from .sides import Observation, Side, public_state
from .tolerances import Logic, Test
from .variants import GIVEN, POISON

# The first update hides wrong betas and bias corrections; a CUDA graph starts at the second run.
UPDATES = 3
_MOST_OVERFLOWS = 40  # windows, for a loss scale to fall far enough
_MOST_LONE_OVERFLOWS = 5  # windows in which the candidate overflows and the baseline does not


class Trial:
    """The first body leads. The others start each run from its state, and use its gradients.

    Collective under torch.distributed: all ranks take the same steps, and get the same outcome.
    """

    def __init__(
        self,
        job: Job,
        test: Test,
        bodies: Sequence[Body],
        device: torch.device,
        backend: str,
        draws: Mapping[str, Node],
    ) -> None:
        self._job, self._test, self._bodies, self._draws = job, test, bodies, draws
        self._device, self._batches = device, Batches(job.candidate, job.batches)
        self._sketches = [Sketches() for _ in bodies] if job.locate else []
        dealt_out = bodies[0].on_one_rank() | bodies[1].on_one_rank()
        self._sides = [
            Side(body, bodies[0].axes, device, "reference" if i else backend, watcher, dealt_out)
            for i, (body, watcher) in enumerate(itertools.zip_longest(bodies, self._sketches))
        ]
        self._leader = self._sides[0]
        # An expert's partial sum covers its whole group on one side; the update then shows it.
        sums = {
            name for name, v in bodies[0].variables.items() if v.kind is Kind.WINDOW
        } & dealt_out
        ours = set(public_state(bodies[0])) - sums
        self._state = [name for name in public_state(bodies[1]) if name in ours]
        self._state = [name for name in self._state if _is_reduced_alike(name, bodies)]
        self._samples: list[Sample] = []
        self._faults: list[str] = []
        self._runs = self._updates = self._overflows = self._lone_overflows = 0
        self._failed = self._saw_gradients = False

    def run(self, outcome: Outcome) -> None:
        self._compare_state(Stage.START)
        self._run_windows()
        if not self._failed and self._is_exercised():
            self._run_last()
            self._run_smallest()
        self._conclude(outcome)

    def _run_windows(self) -> None:
        """Whole merge windows, until enough updates have applied. The second is made to skip."""
        body, ranks = self._bodies[0], self._leader.data_size
        least_runs = max(-(-len(self._job.batches) // ranks), UPDATES)
        to_poison, trains = POISON in body.feeds, SKIPPED in body.variables
        most_runs = max(least_runs, (UPDATES + 1) * body.every) * 2
        while not self._failed and (self._runs < least_runs or not self._is_exercised()):
            if self._runs >= most_runs + min(self._overflows, _MOST_OVERFLOWS) * body.every:
                return
            poisoned = to_poison and self._updates == 1
            to_poison &= not poisoned
            for place in range(body.every):
                stage = Stage.SKIP if poisoned and place == body.every - 1 else Stage.STATE
                self._run_once(self._next_batch(), stage, poisoned=poisoned and not place)
                if self._failed:
                    return
                if self._runs == 1:
                    self._disturb_state()
            self._updates += trains and not self._leader.scope[SKIPPED].item()

    def _run_last(self) -> None:
        """One run of another size, which also leaves part of a window to flush."""
        batch, merges = self._next_batch(), self._bodies[0].every > 1
        if isinstance(self._test, Logic) and (self._recovers or not self._job.batches):
            larger = self._batches.enlarged(batch, self._job.baseline)
            self._run_once(larger, Stage.STATE, optional=True)
        elif merges:
            self._run_once(batch, Stage.STATE)
        if self._failed or not merges or _why_no_flush(self._bodies[1]):
            return
        if reason := _why_no_flush(self._bodies[0]):
            self._faults.append(f"the baseline can flush, but the program cannot: {reason}")
        else:
            self._compare_state(Stage.FLUSH)

    def _run_smallest(self) -> None:
        """Last of all, since one row may well leave NaN in the state, on both sides."""
        if self._failed or self._faults or not self._recovers:
            return
        batch = self._next_batch()
        smaller = self._batches.shrunk(batch, self._job.baseline)
        if smaller is not batch:
            for side in self._sides:
                side.doubt_indices()
            self._run_once(smaller, Stage.STATE, optional=True)

    def _is_exercised(self) -> bool:
        body = self._bodies[0]
        updated = self._updates >= UPDATES or SKIPPED not in body.variables
        return updated and (self._saw_gradients or not body.table(Table.RAW))

    @property
    def _recovers(self) -> bool:
        """Whether an error in a run can be examined. Other ranks would be left waiting."""
        return isinstance(self._test, Logic) and self._leader.mesh.world_size == 1

    def _next_batch(self) -> Batch:
        return self._batches.batch(self._runs * self._leader.data_size + self._leader.data_rank)

    def _run_once(
        self, batch: Batch, stage: Stage, *, poisoned: bool = False, optional: bool = False
    ) -> None:
        leader, meter = self._leader, Meter(self._runs + 1)
        # One rank's NaN must stop the update on all.
        poison = math.nan if poisoned and leader.data_rank == leader.data_size - 1 else 0.0
        draws = self._batches.draw(
            self._draws, batch, self._runs * leader.data_size + leader.data_rank
        )
        feeds = batch | draws | {POISON: torch.tensor(poison)}
        for sketches in self._sketches:
            sketches.run = self._runs + 1
        try:
            seen = [self._observe(leader, feeds, None)]
        except (RuntimeError, StepgraphError) as error:
            if not self._recovers or isinstance(error, torch.OutOfMemoryError):
                raise
            self._blame_error(error, feeds, optional)
            return
        self._measure_changes(meter)
        seen += [self._observe(side, feeds, seen[0]) for side in self._sides[1:]]
        self._runs += 1
        for name in seen[1].outputs:
            kind = Stage.GRADIENT if name.endswith(gradient_name("")) else Stage.OUTPUT
            meter.add(kind, name, [side.outputs[name] for side in seen])
        scales = [side.loss_scale for side in seen]
        for name in seen[1].gradients if not poisoned else ():
            meter.add(Stage.GRADIENT, name, [side.gradients[name] for side in seen], scales)
        del seen
        self._measure_state(meter, stage)
        self._take(meter.read(), scaled=max(scales) > 1)

    def _observe(self, side: Side, feeds: Batch, leader: Observation | None) -> Observation:
        # What users fetch as `NAME@GRAD` lies a step beyond the raw gradient, so look at it once.
        first = isinstance(self._test, Logic) and not self._runs
        trained = side.body.logical_names(side.body.table(Table.RAW))
        also = [gradient_name(name) for name in trained] if first else []
        with seeded(self._device, derived_seed("compare", self._runs)):
            return side.observe(feeds, leader, also)

    def _blame_error(self, error: Exception, feeds: Batch, optional: bool) -> None:
        """The candidate raised `error`. That is a difference if the baseline runs."""
        body = self._bodies[1]
        dims = self._batches.dims({name: feeds[name] for name in self._job.candidate.feeds})
        given = {
            n: torch.zeros(t.shape_at(dims)) for n, t in body.feeds.items() if n.endswith(GIVEN)
        }
        try:
            self._observe(self._sides[1], feeds | given, None)
        except (RuntimeError, StepgraphError):
            if optional:
                return
            raise
        sizes = "".join(f", {name} = {size}" for name, size in dims.items())
        reason = str(error).strip().partition("\n")[0]
        self._faults.append(f"the baseline runs, but the program fails{sizes}: {reason}")
        self._failed = True

    def _compare_state(self, stage: Stage) -> None:
        meter = Meter(self._runs)
        if stage is Stage.FLUSH:
            for side in self._sides:
                with seeded(self._device, derived_seed("compare", self._runs)):
                    side.flush()
                if side is self._leader:
                    self._measure_changes(meter)
        self._measure_state(meter, stage)
        self._take(meter.read(), scaled=False)

    def _measure_changes(self, meter: Meter) -> None:
        """Only the leader has run, so the baseline still holds the state that it began with."""
        with self._leader.reading_state():
            for name in self._state:
                meter.add_change(name, self._leader.scope[name], self._sides[1].scope[name])

    def _measure_state(self, meter: Meter, stage: Stage) -> None:
        """One tensor at a time, so that no side's state is ever copied whole."""
        with self._leader.reading_state():
            for name in self._state:
                values = [side.scope[name] for side in self._sides]
                meter.add(stage, name, values)
                for side in self._sides[1:]:
                    side.scope._assign(name, values[0])  # even what a wrong pass put out of range

    def _take(self, samples: list[Sample], *, scaled: bool) -> None:
        gradients = [sample for sample in samples if sample.stage is Stage.GRADIENT]
        ours, theirs = (any(sample.nonfinite[i] for sample in gradients) for i in (0, 1))
        overflowed = scaled and (ours or theirs)
        if overflowed:  # that is how a loss scale finds its level, and says nothing
            samples = [sample for sample in samples if sample.stage is not Stage.GRADIENT]
            self._lone_overflows += not theirs
        if self._lone_overflows >= _MOST_LONE_OVERFLOWS * self._bodies[0].every:
            self._faults.append(
                "the program's gradients keep overflowing where the baseline's do not"
            )
        self._samples += samples
        telling = not (ours or theirs) and any(sample.size for sample in gradients)
        failed = bool(self._faults) or self._test.has_failed(samples)
        flags = [
            any(flag) for flag in zip(*_from_all_ranks((failed, telling, overflowed)), strict=True)
        ]
        self._failed |= flags[0]
        self._saw_gradients |= flags[1]
        self._overflows += flags[2]

    def _disturb_state(self) -> None:
        """Assign as a user may: biases of zero and gains of one would hide a pass's mistakes."""
        baseline, scope = self._job.baseline, self._leader.scope
        values: dict[str, Tensor] = {}
        if LEARNING_RATE in self._state:
            rate = scope[LEARNING_RATE]
            values[LEARNING_RATE] = torch.where(rate == 0, 1e-3, rate * 0.75)
        for name in self._state if self._job.rtol is None else ():
            variable, initial = baseline.variables[name], baseline.values.get(name)
            of_model = variable.kind is Kind.PARAMETER or variable.keys
            if of_model and initial is not None and _is_blank(initial):
                value = scope[name]
                noise = _small_noise(name, value.shape).to(value)
                # Towards zero, so that a probability of 1 stays a probability.
                values[name] = value * (1 - noise.abs()) if initial.any() else value + noise
        for side in self._sides:
            for name, value in values.items():
                side.scope[name] = value

    def _conclude(self, outcome: Outcome) -> None:
        rank = self._leader.mesh.world_rank
        findings = [dataclasses.replace(f, rank=rank) for f in self._test.judge(self._samples)]
        failures = [finding for finding in findings if not finding.ok]
        ran = [side.placed for side in self._sides]
        first = first_divergence(failures, ran, self._sketches, self._test) if failures else None
        everyone = _from_all_ranks((findings, self._faults, first, self._unseen(), self._zeros()))
        findings_by_rank, faults, firsts, unseen, zeros = zip(*everyone, strict=True)
        outcome.findings += [finding for of_rank in findings_by_rank for finding in of_rank]
        outcome.faults += dict.fromkeys(fault for of_rank in faults for fault in of_rank)
        outcome.divergence = min(filter(None, firsts), key=lambda found: found.run, default=None)
        outcome.test, outcome.backend = self._test.name, self._leader.backend_name
        outcome.runs, outcome.updates = max(outcome.runs, self._runs), self._updates
        outcome.kernels, outcome.ranks = self._leader.kernels, self._leader.mesh.world_size
        if not outcome.diverged:
            self._report_gaps(outcome, set.intersection(*unseen), set.intersection(*zeros))

    def _unseen(self) -> set[str]:
        """Results that never had a finite element, and so agree whatever the programs do."""
        assigned = self._bodies[1].assigned()
        kept = (s for s in self._samples if s.stage is Stage.STATE and s.name in assigned)
        outputs = (s for s in self._samples if s.stage is Stage.OUTPUT)
        results = [s for s in (*outputs, *kept) if s.count]
        return {s.name for s in results} - {s.name for s in results if s.nonfinite[1] < s.count}

    def _zeros(self) -> set[str]:
        gradients = [sample for sample in self._samples if sample.stage is Stage.GRADIENT]
        return {s.name for s in gradients} - {s.name for s in gradients if s.size}

    def _report_gaps(self, outcome: Outcome, unseen: set[str], zeros: set[str]) -> None:
        body, gaps = self._bodies[0], []
        if body.table(Table.RAW) and not self._saw_gradients:
            gaps.append(f"in {self._runs} runs, the gradients were always zero or not finite")
        elif not self._is_exercised():
            gaps.append(f"in {self._runs} runs, only {self._updates} of {UPDATES} updates applied")
        elif zeros and not isinstance(self._test, Logic):
            outcome.notes.append(
                f"these gradients were zero in every run: {listing(sorted(zeros))}"
            )
        if names := sorted(name for name in unseen if "@" not in name or not gaps):
            gaps.append(f"{listing(names)} had no finite element in any run, on either side")
        if not any(s.count and s.stage is not Stage.START for s in self._samples):
            gaps.append("the programs have no results")
        outcome.gaps += gaps


def _is_blank(initial: Tensor) -> bool:
    return (
        initial.is_floating_point() and initial.numel() > 0 and bool(initial.min() == initial.max())
    )


def _small_noise(name: str, shape: torch.Size) -> Tensor:
    """Positive for vectors, which may be variances; for matrices, small beside a usual start."""
    noise = torch.rand(
        shape, generator=torch.Generator().manual_seed(derived_seed(name)), device="cpu"
    )
    return 0.1 * noise if len(shape) < 2 else 0.2 * (noise - 0.5) / math.sqrt(shape[1:].numel())


def _is_reduced_alike(name: str, bodies: Sequence[Body]) -> bool:
    """One side may merge gradients after their reduction. The update then shows its sums."""
    return len({bool(body.variables[name].placements.find(Partial)) for body in bodies[:2]}) == 1


def _why_no_flush(body: Body) -> str:
    try:
        make_schedule(body, Blocks.UPDATE, (), overlap=False)
    except StepgraphError as error:
        return error.cause
    return ""


def _from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, value)
    return gathered
