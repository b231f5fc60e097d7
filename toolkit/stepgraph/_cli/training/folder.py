"""A run's folder: whose checkpoint it holds, how far that run got, and its final weights."""

from __future__ import annotations

import itertools
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stepgraph._ir.body import Phase
from stepgraph._ir.errors import StepgraphError
from stepgraph._rewrite.program import Program
from stepgraph._runtime.checkpoints.manifest import MANIFEST, read_manifest
from stepgraph._serialization.container import checksum
from stepgraph._serialization.files import cannot_write, replacing

WEIGHTS = "model.safetensors"
_KEY = "stepgraph train"


@dataclass
class Progress:
    """A checkpoint's `extra`. It counts rows, so a run can resume with another batch size."""

    epochs: int = 0  # finished
    row: int = 0  # of the next epoch
    order: Any = None  # what decides which rows those are
    # stepgraph 0.1 wrote none of the rest.
    updates: int | None = None  # skipped ones included
    schedule: dict[str, Any] | None = None
    run: dict[str, str] | None = None

    @staticmethod
    def of(extra: Any) -> Progress | None:
        match extra:
            case {"stepgraph train": {"epochs": int(), "row": int()} as fields}:
                return Progress(**{name: fields.get(name) for name in asdict(Progress())})
        return None

    def as_extra(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}


def identity(program: Program) -> dict[str, str]:
    """What makes a run the same one. Its options, and the passes that optimize it, may change."""
    body = program._materialized()._baseline
    weights = {name: body.values[name] for name in body.parameters()}
    passes = (applied.name for applied in body.history if applied.phase is Phase.OPTIMIZER)
    return {"initial weights": checksum(weights), "optimizer": ", ".join(passes)}


def holds_checkpoint(folder: Path) -> bool:
    if (folder / MANIFEST).exists():
        return True
    # A first save that was killed still has its manifest, under another name.
    if any(folder.glob("state-*.safetensors")) and not any(folder.glob("state-*-manifest")):
        cause = f"{folder} holds parts of a checkpoint, but no {MANIFEST}."
        raise StepgraphError(cause, "copy the whole folder again, or name another")
    return False


def check_belongs_to(folder: Path, run: dict[str, str]) -> None:
    if not holds_checkpoint(folder):
        return
    if (progress := Progress.of(read_manifest(folder).extra)) is None:
        whose = "a checkpoint that `stepgraph train` did not write"
    elif other := [what for what in run if (progress.run or run).get(what) != run[what]]:
        whose = f"another run, which differs from this one in its {' and '.join(other)}"
    else:
        return
    raise StepgraphError(
        f"{folder} holds {whose}.",
        f"name a new folder with --checkpoint; to go on from that state, add --start-from {folder}",
    )


def check_writable_folder(folder: Path) -> None:
    existing = next(p for p in (folder.absolute(), *folder.absolute().parents) if os.path.exists(p))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        cause = f"The checkpoint cannot be saved: {existing} is not a writable folder."
        raise StepgraphError(cause, "name another with --checkpoint")


def new_folder(stem: str) -> Path:
    """The first of `stem-run1`, `stem-run2`... that no other run has taken."""
    numbers = itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (folder := Path(f"{stem}-run{next(numbers)}")).mkdir()
            return folder


def check_own_weights(path: Path) -> None:
    """The folder may be where a model's original weights lie, under the same customary name."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        if _KEY in (file.metadata() or {}):
            return
    if os.path.lexists(path):
        cause = f"The final weights would replace {path}, which `stepgraph train` did not write."
        raise StepgraphError(cause, "name another file with --output, or another folder")


def write_weights(state: dict[str, Tensor], path: Path) -> None:
    """Tied tensors are stored under each name, so that `load_state_dict` finds them all."""
    # A module's extra state need not be a tensor, and the format holds nothing else.
    tensors = {k: x.to("cpu", copy=True) for k, x in state.items() if isinstance(x, Tensor)}
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, {"format": "pt", _KEY: "final weights"})
        except (SafetensorError, KeyError) as error:
            raise cannot_write(path, error) from error
