"""Runs a candidate beside its baseline for one test, each run from the same state."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.progress import progress
from stepgraph._ir.state.variables import LEARNING_RATE, SKIPPED, Kind, gradient_name
from stepgraph._lowering.schedule import Blocks, make_schedule
from stepgraph._runtime.distributed.checksums import checksum
from stepgraph._runtime.randomness import derived_seed, seeded

from . import sides
from .batches import Batch, Batches, most_rows
from .blocks import Watcher
from .jobs import Job, Outcome
from .locating import Sketches, first_divergence
from .measures import Meter, Sample, Stage
from .sides import Setting, Show, Side
from .tally import UPDATES, Tally, from_all_ranks
from .tolerances import Logic, Test
from .variants import POISON

_MOST_OVERFLOWS = 40  # windows, for a loss scale to fall far enough
_MOST_VALUE_BYTES = 2**32  # in float64; a head and its loss hold four of that size
_QUICK_FORWARD_BYTES = 2**35

_log = logging.getLogger("stepgraph")
_Results = dict[tuple[Stage, str], Tensor]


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
        self._device, self._batches = device, Batches(job.candidate, job.batches, self._most_rows())
        self._sketches = [Sketches() for _ in bodies] if job.locate else []
        setting, self._sides = Setting.of(job.candidate, job.baseline, device), list[Side]()
        for body, watcher in itertools.zip_longest(bodies, self._sketches):
            self._sides.append(self._side(body, setting, backend, watcher))
        self._leader = self._sides[0]
        self._names = setting.compared
        # A write to what all sides read in one place would not show as a difference.
        self._shared = {
            name: checksum(self._sides[1].borrowed[name])
            for name in self._names
            if all(name in side.borrowed for side in self._sides[1:])
        }
        self._state = [name for name in self._names if name not in self._shared]
        elements = sum(bodies[1].variables[name].type.numel() for name in self._state)
        self._waits_on_host = elements > sides.LARGE_STATE
        self._waiting_room: _Results = {}  # for the baseline's results, until its float64 form's
        self._round_state()
        self._advance: Callable[..., None] = lambda **changes: None
        self._notes: list[str] = []
        self._tally = Tally(test, *bodies[:2])

    def run(self, outcome: Outcome) -> None:
        with progress(f"Comparing: the {self._test.name} test") as self._advance:
            self._compare_start()
            self._run_windows()
            if not self._tally.failed and self._tally.is_exercised:
                self._run_last()
                self._run_smallest()
        self._conclude(outcome)
        if not outcome.diverged:
            self._tally.report_gaps(outcome)

    def _side(self, body: Body, setting: Setting, backend: str, watcher: Watcher | None) -> Side:
        return Side(body, setting, "reference" if self._sides else backend, watcher, self._sides)

    def _most_rows(self) -> int | None:
        body, given = self._job.baseline, self._job.batches
        limits = [most_rows(body, given, max, _MOST_VALUE_BYTES)]
        if type(self._test) is Logic and len(given) <= 1:  # for its time; it still sees every row
            limits.append(most_rows(body, given, sum, _QUICK_FORWARD_BYTES, turns=UPDATES))
        return min(filter(None, limits), default=None)

    def _run_windows(self) -> None:
        """Whole merge windows, until enough updates have applied. The second is made to skip."""
        body, ranks, tally = self._bodies[0], self._leader.data_size, self._tally
        least_runs = max(-(-len(self._job.batches) // ranks), UPDATES)
        to_poison, trains = POISON in body.feeds, SKIPPED in body.variables
        most_runs = max(least_runs, (UPDATES + 1) * body.every) * 2
        while not tally.failed and (tally.runs < least_runs or not tally.is_exercised):
            if tally.runs >= most_runs + min(tally.overflows, _MOST_OVERFLOWS) * body.every:
                return
            poisoned = to_poison and tally.updates == 1
            to_poison &= not poisoned
            for place in range(body.every):
                stage = Stage.SKIP if poisoned and place == body.every - 1 else Stage.STATE
                self._run_once(self._next_batch(), stage, poisoned=poisoned and not place)
                if tally.failed:
                    return
                if tally.runs == 1:
                    self._disturb_state()
            tally.updates += trains and not self._leader.scope[SKIPPED].item()

    def _run_last(self) -> None:
        """One run of another size, which also leaves part of a window to flush."""
        batch, merges = self._next_batch(), self._bodies[0].every > 1
        if isinstance(self._test, Logic) and (self._recovers or not self._job.batches):
            larger = self._batches.enlarged(batch, self._job.baseline)
            if most_rows(self._job.baseline, [larger], max, _MOST_VALUE_BYTES):
                self._notes.append("the logic test tried no larger batch, for its size")
                larger = batch
            self._run_once(larger, Stage.STATE, optional=True)
        elif merges:
            self._run_once(batch, Stage.STATE)
        if self._tally.failed or not merges or _why_no_flush(self._bodies[1]):
            return
        if reason := _why_no_flush(self._bodies[0]):
            self._tally.faults.append(f"the baseline can flush, but the program cannot: {reason}")
        else:
            meter = Meter(self._tally.runs)
            self._observe(self._leader, None, _ignore)
            self._follow(None, {}, meter, Stage.FLUSH, scales=())
            self._tally.take(self._level(meter))

    def _run_smallest(self) -> None:
        """Last of all, since one row may well leave NaN in the state, on both sides."""
        if self._tally.failed or self._tally.faults or not self._recovers:
            return
        batch = self._next_batch()
        smaller = self._batches.shrunk(batch, self._job.baseline)
        if smaller is not batch:
            for side in self._sides:
                side.doubt_indices()
            self._run_once(smaller, Stage.STATE, optional=True)

    @property
    def _recovers(self) -> bool:
        """Whether an error in a run can be examined. Other ranks would be left waiting."""
        return isinstance(self._test, Logic) and self._leader.mesh.world_size == 1

    def _next_batch(self) -> Batch:
        return self._batches.batch(
            self._tally.runs * self._leader.data_size + self._leader.data_rank
        )

    def _run_once(
        self, batch: Batch, stage: Stage, *, poisoned: bool = False, optional: bool = False
    ) -> None:
        leader, tally, meter = self._leader, self._tally, Meter(self._tally.runs + 1)
        # One rank's NaN must stop the update on all.
        poison = math.nan if poisoned and leader.data_rank == leader.data_size - 1 else 0.0
        draws = self._batches.draw(
            self._draws, batch, tally.runs * leader.data_size + leader.data_rank
        )
        feeds = batch | draws | {POISON: torch.tensor(poison)}
        for sketches in self._sketches:
            sketches.run = tally.runs + 1
        ours: _Results = {}
        scales = [side.loss_scale for side in self._sides]

        try:
            self._observe(leader, feeds, lambda kind, name, x: ours.update({(kind, name): x}))
        except (RuntimeError, StepgraphError) as error:
            if not self._recovers or isinstance(error, torch.OutOfMemoryError):
                raise
            self._blame_error(error, feeds, optional)
            return
        gradients = {name: x for (kind, name), x in ours.items() if kind is Stage.GRADIENT}
        for side, scale in zip(self._sides[1:], scales[1:], strict=True):
            side.follow(gradients, scale / scales[0])
        del gradients
        self._follow(feeds, ours, meter, stage, () if poisoned else scales)
        tally.runs += 1
        self._advance(advance=1)
        _log.info("The %s test has made run %d.", self._test.name, tally.runs)
        tally.take(self._level(meter), scaled=max(scales) > 1)

    def _observe(
        self, side: Side, feeds: Batch | None, show: Show, state: Sequence[str] = ()
    ) -> None:
        # What users fetch as `NAME@GRAD` lies a step beyond the raw gradient, so look at it once.
        first = type(self._test) is Logic and not self._tally.runs
        with seeded(self._device, derived_seed("compare", self._tally.runs)):
            side.observe(feeds, show, state, fetched=first)

    def _follow(
        self,
        feeds: Batch | None,
        ours: _Results,
        meter: Meter,
        stage: Stage,
        scales: Sequence[float],
    ) -> None:
        """The others do what the leader has done. The last one's results are measured as they
        come, and none is kept. Without `scales`, raw gradients are not measured."""
        leader, *between, last = self._sides
        others: list[_Results] = [{} for _ in between]

        def measure(kind: Stage, name: str, value: Tensor) -> None:
            first = leader.peek(name) if kind is Stage.STATE else ours.pop((kind, name))
            values = [first, *(kept.pop((kind, name)).to(value.device) for kept in others), value]
            if kind is Stage.STATE:
                meter.add(stage, name, values, rounded=name in leader.rounded)
            elif kind is Stage.OUTPUT or name.endswith(gradient_name("")):
                meter.add(kind, name, values)
            elif scales:
                meter.add(kind, name, values, scales)

        with leader.reading_state():
            for name in self._state:  # the baseline still holds the state that the run began with
                meter.add_change(name, leader.peek(name), self._sides[1].peek(name))
            meter.settle()
            for side, results in zip(between, others, strict=True):
                self._observe(side, feeds, functools.partial(self._keep, results), self._state)
            self._observe(last, feeds, measure, self._state)

    def _keep(self, results: _Results, kind: Stage, name: str, value: Tensor) -> None:
        """Each run writes to the same pages of the host, since new ones are slow to come."""
        if self._waits_on_host and not value.is_cpu:
            place = self._waiting_room.get((kind, name))
            if place is None or (place.shape, place.dtype) != (value.shape, value.dtype):
                place = self._waiting_room[kind, name] = torch.empty_like(value, device="cpu")
            value = place.copy_(value)
        results[kind, name] = value

    def _round_state(self) -> None:
        if not all(side.assigns for side in self._sides):
            self._leader.round_state()

    def _level(self, meter: Meter) -> list[Sample]:
        """Read the meter, and then give all sides the leader's state."""
        samples = meter.read()
        self._round_state()
        with self._leader.reading_state():
            for name in self._state:
                value = self._leader.peek(name)
                for side in (side for side in self._sides[1:] if name not in side.borrowed):
                    side.put(name, value)
        return sorted(samples, key=lambda sample: list(Stage).index(sample.stage))

    def _blame_error(self, error: Exception, feeds: Batch, optional: bool) -> None:
        """The candidate raised `error`. That is a difference if the baseline runs."""
        baseline, variables = self._sides[1], self._bodies[1].variables
        dims = self._batches.dims({name: feeds[name] for name in self._job.candidate.feeds})
        zero, trained = torch.zeros((), device=self._device), self._bodies[1].table(Table.RAW)
        shapes = {
            n: variables[n].whole_shape if n in variables else feeds[n].shape for n in trained
        }
        baseline.follow({name: zero.expand(shape) for name, shape in shapes.items()}, 1)
        try:
            self._observe(baseline, feeds, _ignore)
        except (RuntimeError, StepgraphError):
            if optional:
                return
            raise
        sizes = "".join(f", {name} = {size}" for name, size in dims.items())
        reason = str(error).strip().partition("\n")[0]
        self._tally.faults.append(f"the baseline runs, but the program fails{sizes}: {reason}")
        self._tally.failed = True

    def _compare_start(self) -> None:
        meter = Meter(self._tally.runs)
        with self._leader.reading_state():
            for name in self._state:
                meter.add(Stage.START, name, [side.peek(name) for side in self._sides])
        self._tally.take(self._level(meter))

    def _disturb_state(self) -> None:
        """Assign as a user may: biases of zero and gains of one would hide a pass's mistakes."""
        baseline, scope = self._job.baseline, self._leader.scope
        values: dict[str, Tensor] = {}
        if LEARNING_RATE in self._state:
            rate = scope[LEARNING_RATE]
            values[LEARNING_RATE] = torch.where(rate == 0, 1e-3, rate * 0.75)
        for name in self._names if self._job.rtol is None else ():
            variable, initial = baseline.variables[name], baseline.values.get(name)
            of_model = variable.kind is Kind.PARAMETER or variable.keys
            if of_model and initial is not None and _is_blank(initial):
                value = scope[name]
                noise = _small_noise(name, value.shape).to(value)
                # Towards zero, so that a probability of 1 stays a probability.
                values[name] = value * (1 - noise.abs()) if initial.any() else value + noise
        for name, value in values.items():
            for side in self._sides:
                side.put(name, value)
            if name in self._shared:
                self._shared[name] = checksum(self._sides[1].borrowed[name])
        self._round_state()

    def _conclude(self, outcome: Outcome) -> None:
        rank, held, tally = self._leader.mesh.world_rank, self._sides[1].borrowed, self._tally
        if changed := [name for name, sum in self._shared.items() if checksum(held[name]) != sum]:
            tally.faults.append(f"the program writes to {listing(changed)}, which nothing assigns")
        findings = [dataclasses.replace(f, rank=rank) for f in self._test.judge(tally.samples)]
        failures = [finding for finding in findings if not finding.ok]
        ran = [side.placed for side in self._sides]
        first = first_divergence(failures, ran, self._sketches, self._test) if failures else None
        everyone = from_all_ranks((findings, tally.faults, first))
        findings_by_rank, faults, firsts = zip(*everyone, strict=True)
        outcome.findings += [finding for of_rank in findings_by_rank for finding in of_rank]
        outcome.faults += dict.fromkeys(fault for of_rank in faults for fault in of_rank)
        outcome.divergence = min(filter(None, firsts), key=lambda found: found.run, default=None)
        outcome.test, outcome.backend = self._test.name, self._leader.backend_name
        outcome.runs, outcome.updates = max(outcome.runs, tally.runs), tally.updates
        outcome.kernels, outcome.ranks = self._leader.kernels, self._leader.mesh.world_size
        outcome.notes += self._notes
        if rows := self._batches.most_rows:
            cut = f"the {self._test.name} test took {rows} of a batch's rows at a time"
            outcome.notes.append(cut)
        if self._leader.rounded:
            outcome.notes.append(
                "the state was stored in fp32, so an error in an update of less than a rounding "
                "shows only in tensors of many elements"
            )


def _ignore(kind: Stage, name: str, value: Tensor) -> None:
    pass


def _is_blank(initial: Tensor) -> bool:
    if not (initial.is_floating_point() and initial.numel()):
        return False
    ends_agree = initial[(0,) * initial.dim()] == initial[(-1,) * initial.dim()]
    return bool(ends_agree and initial.min() == initial.max())


def _small_noise(name: str, shape: torch.Size) -> Tensor:
    """Positive for vectors, which may be variances; for matrices, small beside a usual start."""
    noise = torch.rand(
        shape, generator=torch.Generator().manual_seed(derived_seed(name)), device="cpu"
    )
    return 0.1 * noise if len(shape) < 2 else 0.2 * (noise - 0.5) / math.sqrt(shape[1:].numel())


def _why_no_flush(body: Body) -> str:
    try:
        make_schedule(body, Blocks.UPDATE, (), overlap=False)
    except StepgraphError as error:
        return error.cause
    return ""
