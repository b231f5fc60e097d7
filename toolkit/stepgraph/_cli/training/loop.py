"""Epochs over arrays, on any number of ranks, that resume where they stopped."""

from __future__ import annotations

import dataclasses
import math
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.parallel.mesh import DATA
from stepgraph._ir.progress import progress
from stepgraph._ir.state.variables import LEARNING_RATE, UPDATE_COUNT
from stepgraph._rewrite.program import Program
from stepgraph._runtime.executor import Executor
from stepgraph._runtime.monitor import TooManySkipsError
from stepgraph._runtime.randomness import derived_seed
from stepgraph._serialization.files import check_writable

from ..data import Data
from ..terminal import note, say
from . import folder as folders
from .folder import Progress
from .ranks import Ranks
from .schedule import DECAYS, Schedule
from .validation import Validation


@dataclass(frozen=True)
class Plan:
    name: str  # of the program, for a folder that the user does not name
    epochs: int
    checkpoint: Path | None
    start_from: Path | None
    save_every: int | None
    weights: Path | None
    frozen: bool
    shuffle: bool
    seed: int
    schedule: dict[str, Any]  # the fields of Schedule that the user gave
    device: str | None
    backend: str

    def check(self, program: Program) -> None:
        """Refuse now what would otherwise fail after an epoch's work."""
        if not (program._body.trains() and program._body.loss):
            raise StepgraphError(
                "The program does not train: it needs a backward and an optimizer.",
                "add them with stepgraph opt --passes \"training(AdamW(1e-3), precision='fp32')\"",
            )
        if self.schedule and LEARNING_RATE not in program._body.variables:
            cause = "The program's optimizer has no learning rate to set."
            raise StepgraphError(cause, "leave out --lr, --warmup, --decay and --final-lr")
        if (decay := self.schedule.get("decay", "constant")) not in DECAYS:
            raise StepgraphError(f"There is no decay {decay!r}.", suggest(decay, DECAYS))
        for rate in (self.schedule.get(name, 0) for name in ("lr", "final_lr")):
            if not math.isfinite(rate):
                cause = f"A learning rate of {rate} would ruin the training."
                raise StepgraphError(cause, "give a finite one")
        folders.check_writable_folder(self.checkpoint or Path())
        if self.checkpoint and not self.weights:
            folders.check_own_weights(self.checkpoint / folders.WEIGHTS)
        if self.weights and self.weights.suffix != ".safetensors":
            cause = f"The weights are written as safetensors, which {self.weights} does not say."
            raise StepgraphError(cause, "end its name in .safetensors")
        if self.weights and self.weights.parent != self.checkpoint:
            check_writable(self.weights)


def train(program: Program, data: Data, validation: Validation | None, plan: Plan) -> None:
    torch.manual_seed(plan.seed)
    with progress("starting"):
        exe = Executor(program, device=plan.device, backend=plan.backend)
        if validation:
            validation.start(exe, plan.backend)
    ranks, folder = Ranks(), plan.checkpoint
    if folder is None:
        folder = ranks.from_first(folders.new_folder(plan.name) if ranks.is_first else None)
    try:
        run = _Run(exe, ranks, data, validation, plan, folder)
        with ranks.catching_signals():
            run.finish()
    finally:
        if plan.checkpoint is None and ranks.is_first:
            with suppress(OSError):
                folder.rmdir()  # only if nothing was saved


class _Run:
    def __init__(
        self,
        exe: Executor,
        ranks: Ranks,
        data: Data,
        validation: Validation | None,
        plan: Plan,
        folder: Path,
    ) -> None:
        self._exe, self._ranks, self._data, self._validation = exe, ranks, data, validation
        self._plan, self._folder = plan, folder
        self._batch: dict[str, Tensor] = {}  # the latest
        self._loss, self._every = str(exe.program._body.loss), exe.program._body.every
        unused = data.rows - sum(self._shares(0)) * exe.data_size
        if unused == data.rows:
            cause = f"{data.rows} rows are too few for a batch on each of {exe.data_size} ranks."
            raise StepgraphError(cause, "use more data, or fewer ranks")
        if unused:
            note(f"note: each epoch leaves out its last {unused} rows, which make no usable batch")
        self._identity = folders.identity(exe.program)
        # The user may hand another run's folder over to this one, by starting from it.
        self._takes_over = bool(plan.start_from and plan.start_from.resolve() == folder.resolve())
        own_rate, saved = self._learning_rate(), self._resume()
        self._epoch, self._row = saved.epochs, saved.row
        self._updates = int(exe.scope[UPDATE_COUNT]) if saved.updates is None else saved.updates
        self._schedule = None if own_rate is None else self._choose_schedule(saved, own_rate)
        later_epochs = (plan.epochs - self._epoch - 1) * self._updates_from(0)
        self._total = self._updates + self._updates_from(self._row) + later_epochs

    def finish(self) -> None:
        data, plan, folder = self._data, self._plan, self._folder
        if self._epoch >= plan.epochs:
            say(f"the run has finished {self._epoch} epochs; ask for more with --epochs")
            if not folders.holds_checkpoint(folder):  # it started from another folder
                self._save()
        else:
            where = f"on {self._exe.device}, saving to {folder}"
            say(f"training on {data.rows:,} rows in batches of {data.batch_size}, {where}")
        while self._epoch < plan.epochs:
            try:
                self._run_epoch()
            except TooManySkipsError as error:
                if self._exe._world:  # the search is collective, and the others may be in a run
                    raise
                raise self._with_source(error) from None
        state, path = (
            self._exe.state_dict(frozen=plan.frozen),
            plan.weights or folder / folders.WEIGHTS,
        )
        if self._ranks.is_first:
            folders.write_weights(state, path)
        say(f"wrote {path}")

    @property
    def _order(self) -> dict[str, Any]:
        """With these, a count of rows says which rows an epoch has seen."""
        return {"rows": self._data.rows, "shuffle": self._plan.shuffle, "seed": self._plan.seed}

    def _resume(self) -> Progress:
        if not self._takes_over:
            folders.check_belongs_to(self._folder, self._identity)
        source = self._folder if folders.holds_checkpoint(self._folder) else self._plan.start_from
        if source is None:
            return Progress()
        if (saved := Progress.of(self._exe.load(source))) is None:
            note(f"note: `stepgraph train` did not write {source}, so its epochs count from here")
            return Progress(updates=0)
        if saved.row and saved.order != self._order:
            note(f"note: the rows or their order changed, so epoch {saved.epochs + 1} restarts")
            saved.row = 0
        if saved.epochs < self._plan.epochs:
            say(f"resuming from {source}, in epoch {saved.epochs + 1} after {saved.row} rows")
        return saved

    def _learning_rate(self) -> float | None:
        """A user's own optimizer may have none."""
        scope = self._exe.scope
        return float(scope[LEARNING_RATE]) if LEARNING_RATE in scope else None

    def _choose_schedule(self, saved: Progress, own_rate: float) -> Schedule:
        given = self._plan.schedule
        schedule = Schedule(**{"lr": self._learning_rate(), **(saved.schedule or {}), **given})
        if "lr" not in given and not math.isclose(schedule.lr, own_rate, rel_tol=1e-6):
            rate = f"the checkpoint's learning rate, {schedule.lr:g}"
            note(f"note: {rate}, holds; --lr {own_rate:g} overrides it")
        if "final_lr" in given and schedule.decay == "constant":
            raise StepgraphError(
                "--final-lr is where a decay ends.", "add --decay linear or cosine"
            )
        return schedule

    def _run_epoch(self) -> None:
        exe, plan = self._exe, self._plan
        order, shares = self._rows(), self._shares(self._row)
        title = f"epoch {self._epoch + 1}/{plan.epochs}"
        total = torch.zeros((), dtype=torch.float64, device=exe.device)
        applied, began = int(exe.scope[UPDATE_COUNT]), time.monotonic()
        updates = self._updates_from(self._row)
        with progress(title, updates, at_once=True) as show:
            for done in range(1, updates + 1):
                if self._schedule:
                    exe.scope[LEARNING_RATE] = self._schedule.rate(self._updates, self._total)
                for share in shares[(done - 1) * self._every : done * self._every]:
                    own = order[self._row + exe.data_rank * share :][:share]
                    self._batch = self._data.batch(own)
                    total += exe.run(self._batch)[self._loss].sum() * share
                    self._row += share * exe.data_size
                self._updates += 1
                show(completed=done)
                if done < updates:
                    number = self._ranks.stop_signal()
                    if number or (plan.save_every and done % plan.save_every == 0):
                        self._save()
                    self._stop_for(number)
            exe.flush()
        rows = sum(shares) * exe.data_size
        loss = float(all_reduce(total, exe._mesh, DATA)) / max(rows, 1)
        speed = rows / (time.monotonic() - began)
        skipped = updates - (int(exe.scope[UPDATE_COUNT]) - applied)
        if skipped == updates > 0 and not math.isfinite(loss):
            cause = f"In epoch {self._epoch + 1} the loss is {loss}, and every update was skipped."
            fix = "check the data for NaN and huge values, or lower --lr"
            raise self._with_source(StepgraphError(cause, fix))
        self._epoch, self._row = self._epoch + 1, 0
        self._save()
        held_out = f", validation {self._validation.loss():.6g}" if self._validation else ""
        lost = f", {skipped} skipped for non-finite gradients" if skipped > 0 else ""
        say(f"{title}: loss {loss:.6g}{held_out}, {updates} updates{lost}, {speed:,.0f} rows/s")
        self._stop_for(self._ranks.stop_signal())

    def _with_source(self, error: StepgraphError) -> StepgraphError:
        """The error, with where the latest batch's inf or NaN begins. Collective."""
        try:
            found = self._exe.find_nonfinite(self._batch)
        except (StepgraphError, torch.OutOfMemoryError):  # op by op, a run needs more memory
            found = None
        if found is None:
            return error
        fix = {
            "feed": "mend the data",
            "state": "start from weights and buffers that are finite",
        }.get(
            found.op,
            "keep that op's argument in range, as by adding a small number under a root; "
            "if it is huge, check the data, or lower --lr",
        )
        return StepgraphError(f"{error.cause} In the last batch, {found}.", fix)

    def _stop_for(self, number: int) -> None:
        if number:
            place = f"epoch {self._epoch + 1} after {self._row} rows"
            resume = f"the same command, with --checkpoint {self._folder}, goes on from there"
            note(f"note: stopped by {signal.Signals(number).name}, and saved in {place}; {resume}")
            raise typer.Exit(128 + number)

    def _rows(self) -> Tensor:
        if not self._plan.shuffle:
            return torch.arange(self._data.rows)
        generator = torch.Generator().manual_seed(
            derived_seed(self._plan.seed, "rows", self._epoch)
        )
        return torch.randperm(self._data.rows, generator=generator)

    def _shares(self, row: int) -> list[int]:
        """The rows that each rank takes in each run: all alike, so that means are true."""
        size = self._data.batch_size
        whole, rest = divmod((self._data.rows - row) // self._exe.data_size, size)
        return [size] * whole + [rest] * self._data.takes(rest)

    def _updates_from(self, row: int) -> int:
        return -(-len(self._shares(row)) // self._every)

    def _save(self) -> None:
        if not self._takes_over:  # another run may have started in the folder at the same time
            folders.check_belongs_to(self._folder, self._identity)
        schedule = dataclasses.asdict(self._schedule) if self._schedule else None
        place = Progress(
            self._epoch, self._row, self._order, self._updates, schedule, self._identity
        )
        self._exe.save(self._folder, place.as_extra(), frozen=self._plan.frozen)
