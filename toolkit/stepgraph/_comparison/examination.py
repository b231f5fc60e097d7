"""Puts one candidate and its baseline through the tests."""

from __future__ import annotations

import torch

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import listing
from stepgraph._ir.state.variables import SKIPPED, Kind
from stepgraph._mixtures.regions import read_for_others
from stepgraph._runtime.backends import lowers
from stepgraph._runtime.devices import choose_device

from . import variants
from .draws import pair_draws, without_randomness
from .folding import unrounded_constants
from .jobs import Job, Outcome
from .lowering import examine_lowering
from .tolerances import Closeness, Logic, Rounding
from .trials import Trial


def examine(job: Job) -> Outcome:
    """Collective under torch.distributed; all ranks get the same outcome."""
    device = choose_device(job.device)
    outcome = Outcome(device=torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU")
    outcome.faults = _structural_faults(job)
    if outcome.faults:
        return outcome
    paired = pair_draws(job.candidate, job.baseline)
    if paired.switched_off:
        names = listing(paired.switched_off, 3)
        outcome.notes.append(f"off in all tests, since the programs draw them otherwise: {names}")
    skips, dealt_out = (
        SKIPPED in job.candidate.variables,
        job.candidate.dealt_out() | read_for_others(job.candidate),
    )
    victim = variants.choose_victim(job.baseline, dealt_out) if skips else None
    candidate = variants.leading(paired.candidate, victim)
    baseline = variants.following(
        paired.baseline, _empty(job.baseline) - job.candidate.table(Table.RAW).keys()
    )
    if job.rtol is None:
        wide = [variants.in_float64(candidate), variants.in_float64(baseline)]
        wide[0].values |= unrounded_constants(candidate, baseline, wide[1])
        Trial(job, Logic(baseline.table(Table.WRITES)), wide, device, "reference", {}).run(outcome)
        if outcome.diverged or outcome.gaps or job.logic_only:
            return outcome
        if lowers(job.backend, device):
            examine_lowering(job, device, outcome)
            if outcome.diverged:
                return outcome

    if paired.has_dropout:
        tested = "; the logic test had it on" if job.rtol is None else ""
        outcome.notes.append(f"dropout was off in the programs' own precision{tested}")
    candidate, _ = without_randomness(candidate, paired.sites)
    baseline, draws = without_randomness(baseline, paired.sites)
    if job.rtol is None:
        bodies = [candidate, baseline, variants.in_float64(baseline) if paired.sites else wide[1]]
        Trial(job, Rounding(baseline, device), bodies, device, job.backend, draws).run(outcome)
    else:
        test = Closeness(job.rtol, baseline.parameters(), baseline.table(Table.WRITES))
        Trial(job, test, [candidate, baseline], device, job.backend, draws).run(outcome)
    return outcome


def _empty(body: Body) -> set[str]:
    """Parameters without elements. A pass may drop their use, and with it their gradients."""
    return {name for name, variable in body.parameters().items() if not variable.type.numel()}


def _lost_state(job: Job) -> list[str]:
    """Another baseline may hold fixed weights under other names, and with `rtol` other passes."""
    kinds = (Kind.PARAMETER, Kind.BUFFER, *([Kind.STATE] if job.rtol is None else []))
    assigned = job.baseline.assigned()
    return [
        name
        for name, variable in job.baseline.variables.items()
        if variable.kind in kinds and name not in job.candidate.variables and variable.type.numel()
        if name in assigned or (job.own_baseline and (variable.keys or "@" in name))
    ]


def _structural_faults(job: Job) -> list[str]:
    """What would make tensors go uncompared."""
    candidate, baseline = job.candidate, job.baseline
    ours, theirs = (
        set(body.logical_names(body.table(Table.RAW))) for body in (candidate, baseline)
    )
    theirs -= _empty(baseline) - ours
    reshaped = [
        name
        for name, variable in baseline.variables.items()
        if name in candidate.variables
        and variable.kind not in (Kind.CONSTANT, Kind.COPY)
        and candidate.variables[name].whole_shape != variable.whole_shape
    ]
    differences = {
        "the program lacks the output": baseline.model_outputs().keys() - candidate.model_outputs(),
        "the program lacks the state": _lost_state(job),
        "the programs differ in the shape of": reshaped,
        "only the baseline has a gradient for": theirs - ours,
        "only the program has a gradient for": ours - theirs,
    }
    faults = [f"{what} {listing(sorted(names))}" for what, names in differences.items() if names]
    if candidate.every != baseline.every:
        every = f"every {candidate.every} runs, and the baseline every {baseline.every}"
        faults.append(f"the program updates {every}")
    return faults
