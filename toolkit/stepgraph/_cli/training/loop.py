"""`stepgraph train`: epochs over arrays, on any number of ranks, that resume where they stopped."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.collectives import all_reduce
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.mesh import DATA
from stepgraph._ir.variables import LEARNING_RATE, UPDATE_COUNT
from stepgraph._rewrite.program import Program
from stepgraph._runtime.checkpoints.manifest import MANIFEST
from stepgraph._runtime.executor import Executor
from stepgraph._runtime.randomness import derived_seed

from .data import Data
from .terminal import note, progress, say


@dataclass(frozen=True)
class Plan:
    epochs: int
    checkpoint: Path | None
    save_every: int | None
    shuffle: bool
    seed: int
    lr: float | None

    def check(self, program: Program) -> None:
        """Refuse now what would otherwise fail after an epoch's work."""
        if not (program._body.trains() and program._body.loss):
            raise StepgraphError(
                "The program does not train: it needs a backward and an optimizer.",
                "add them with stepgraph opt --passes \"training(AdamW(1e-3), precision='fp32')\"",
            )
        if self.checkpoint is None:
            if self.save_every:
                raise StepgraphError("--save-every has nowhere to save.", "add --checkpoint FOLDER")
            return
        folder = self.checkpoint.absolute()
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
            cause = f"The checkpoint cannot be saved: {existing} is not a writable folder."
            raise StepgraphError(cause, "name another with --checkpoint")


def train(program: Program, data: Data, plan: Plan, device: str | None, backend: str) -> None:
    torch.manual_seed(plan.seed)
    with progress("starting"):
        exe = Executor(program, device=device, backend=backend)
        run, own_rate = _Run(exe, data, plan), _learning_rate(exe)
        done, row = run.resume()
    if plan.lr is not None:
        exe.scope[LEARNING_RATE] = plan.lr
    elif (rate := _learning_rate(exe)) != own_rate:
        note(
            f"note: the checkpoint's learning rate, {rate:g}, holds; --lr {own_rate:g} overrides it"
        )
    if plan.checkpoint is None:
        note("note: without --checkpoint, the trained weights are not kept")
    elif done >= plan.epochs:
        say(f"{plan.checkpoint} has finished {done} epochs; ask for more with --epochs")
    elif done or row:
        say(f"resuming from {plan.checkpoint}, in epoch {done + 1} after {row} rows")
    if done < plan.epochs:
        say(f"training on {data.rows:,} rows in batches of {data.batch_size}, on {exe.device}")
    for epoch in range(done, plan.epochs):
        run.epoch(epoch, row if epoch == done else 0)


def _learning_rate(exe: Executor) -> float | None:
    """A user's own optimizer may have none."""
    return float(exe.scope[LEARNING_RATE]) if LEARNING_RATE in exe.scope else None


class _Run:
    """Progress is counted in rows, so a run can resume with another batch size or rank count."""

    def __init__(self, exe: Executor, data: Data, plan: Plan) -> None:
        self._exe, self._data, self._plan = exe, data, plan
        self._loss, self._every = str(exe.program._body.loss), exe.program._body.every
        # With these, a count of rows says which rows an epoch has seen.
        self._order = {"rows": data.rows, "shuffle": plan.shuffle, "seed": plan.seed}
        unused = data.rows - sum(self._shares(0)) * exe.data_size
        if unused == data.rows:
            cause = f"{data.rows} rows are too few for a batch on each of {exe.data_size} ranks."
            raise StepgraphError(cause, "use more data, or fewer ranks")
        if unused:
            note(f"note: each epoch leaves out its last {unused} rows, which make no usable batch")

    def resume(self) -> tuple[int, int]:
        """The epochs that are finished, and the rows of the next that are."""
        folder = self._plan.checkpoint
        if folder is None or not (folder / MANIFEST).exists():
            if folder and any(folder.glob("state-*.safetensors")):
                cause = f"{folder} holds parts of a checkpoint, but no {MANIFEST}."
                raise StepgraphError(cause, "copy the whole folder again, or name another")
            return 0, 0
        match self._exe.load(folder):
            case {"stepgraph train": {"epochs": int(epochs), "row": int(row), "order": order}}:
                if row and order != self._order:
                    note(f"note: the rows or their order changed, so epoch {epochs + 1} restarts")
                    return epochs, 0
                return epochs, row
        note(f"note: `stepgraph train` did not write {folder}, so its epochs count from here")
        return 0, 0

    def epoch(self, epoch: int, row: int) -> None:
        exe, plan = self._exe, self._plan
        order, shares = self._rows(epoch), self._shares(row)
        title, first_row = f"epoch {epoch + 1}/{plan.epochs}", row
        total = torch.zeros((), dtype=torch.float64, device=exe.device)
        applied, began = int(exe.scope[UPDATE_COUNT]), time.monotonic()
        with progress(title, len(shares)) as update:
            for runs, share in enumerate(shares, 1):
                own = order[row + exe.data_rank * share :][:share]
                total += exe.run(self._data.batch(own))[self._loss].sum() * share
                row += share * exe.data_size
                update(completed=runs)
                due = plan.save_every and runs % (plan.save_every * self._every) == 0
                if due and runs < len(shares):
                    self._save(epoch, row)
            exe.flush()
        loss = float(all_reduce(total, exe._mesh, DATA)) / max(row - first_row, 1)
        speed = (row - first_row) / (time.monotonic() - began)
        updates = -(-len(shares) // self._every)
        skipped = updates - (int(exe.scope[UPDATE_COUNT]) - applied)
        if skipped == updates > 0 and not math.isfinite(loss):
            cause = f"In epoch {epoch + 1} the loss is {loss}, and every update was skipped."
            raise StepgraphError(cause, "check the data for NaN and huge values, or lower --lr")
        self._save(epoch + 1, 0)
        lost = f", {skipped} skipped for non-finite gradients" if skipped > 0 else ""
        say(f"{title}: loss {loss:.6g}, {updates} updates{lost}, {speed:,.0f} rows/s")

    def _rows(self, epoch: int) -> Tensor:
        if not self._plan.shuffle:
            return torch.arange(self._data.rows)
        generator = torch.Generator().manual_seed(derived_seed(self._plan.seed, "rows", epoch))
        return torch.randperm(self._data.rows, generator=generator)

    def _shares(self, row: int) -> list[int]:
        """The rows that each rank takes in each run: all alike, so that means are true."""
        size = self._data.batch_size
        whole, rest = divmod((self._data.rows - row) // self._exe.data_size, size)
        return [size] * whole + [rest] * self._data.takes(rest)

    def _save(self, epochs: int, row: int) -> None:
        if self._plan.checkpoint:
            place: dict[str, Any] = {"epochs": epochs, "row": row, "order": self._order}
            self._exe.save(self._plan.checkpoint, {"stepgraph train": place})
