"""Replaces the checkpoint in a folder so that a failure at any moment leaves one that is whole.

Each save writes files with new names and syncs them. One rename, of the manifest, then switches
from the old files to the new. A folder that does not exist yet is built under another name.

Two jobs may save to one folder. Shared file systems often lack locks, so a save instead begins by
creating its manifest, empty and under its own name, and can commit only by renaming that very file.
Whoever deletes the file first knows that the save will never commit, and may delete the rest of it.
"""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stepgraph._ir.errors import StepgraphError

from .manifest import MANIFEST, Manifest, NotACheckpoint, read_manifest

# Nothing else in a folder is ever deleted.
_OUR_FILES = re.compile(r"state-([0-9a-f]{8})-(rank\d+-\d+\.safetensors|manifest)")


@dataclass(frozen=True)
class Replacement:
    """Rank 0 begins, commits and abandons it; every rank writes."""

    folder: Path
    token: str
    first: bool  # the folder does not exist yet

    @staticmethod
    def begin(folder: Path) -> Replacement:
        """Ends any other save to the folder: it may be dead, and hold the room that this needs."""
        replacement = Replacement(folder, secrets.token_hex(4), first=False)
        with replacement._writing():
            replacement._delete_partial_folders()
            if folder.exists():
                replacement._delete_unused(unfinished=True)
            else:
                replacement = Replacement(folder, replacement.token, first=True)
                replacement.place.mkdir(parents=True)
            replacement._staged(replacement.token).touch(exist_ok=False)
        return replacement

    @property
    def place(self) -> Path:
        """Where the files are written."""
        return self._partial_folder if self.first else self.folder

    def write(self, suffix: str, data: Iterable[memoryview]) -> str:
        """Returns the file's name."""
        path = self.place / f"state-{self.token}-{suffix}"
        with self._writing():
            _write(path, "xb", *data)
        return path.name

    def commit(self, manifest: Manifest) -> None:
        with self._writing():
            unseen = manifest.files.keys() - set(os.listdir(self.place))
            _write(self._staged(self.token), "r+b", manifest.to_text().encode())
            if unseen:
                raise StepgraphError(
                    f"Rank 0 cannot see {min(unseen)}, which another rank wrote.",
                    "save to a file system that all the machines share",
                )
            _sync(self.place)
            os.replace(self._staged(self.token), self.place / MANIFEST)
            _sync(self.place)
            if self.first:
                os.rename(self.place, self.folder)
                _sync(self.folder.parent)
                return
        with suppress(OSError, StepgraphError):  # the next save tries again
            self._delete_unused(unfinished=False)

    def abandon(self) -> None:
        """Give back the room that this save took, unless it failed only after the switch."""
        if self.first:
            shutil.rmtree(self.place, ignore_errors=True)
            return
        with suppress(OSError):
            manifest = self.folder / MANIFEST
            if not (manifest.exists() and f"state-{self.token}-".encode() in manifest.read_bytes()):
                for path in self.folder.glob(f"state-{self.token}-*"):
                    path.unlink(missing_ok=True)

    @property
    def _partial_folder(self) -> Path:
        folder = self.folder.absolute()
        return folder.parent / f".{folder.name}.{self.token}.partial"

    def _staged(self, token: str) -> Path:
        return self.place / f"state-{token}-manifest"

    def _delete_partial_folders(self) -> None:
        own = self._partial_folder
        names = re.compile(rf"\.{re.escape(self.folder.name)}(\.[0-9a-f]{{8}})?\.partial")
        for path in own.parent.glob(".*.partial"):
            if names.fullmatch(path.name):
                with suppress(OSError):
                    os.rename(path, own)  # so that its save cannot rename it when it is half gone
                    shutil.rmtree(own)

    def _delete_unused(self, *, unfinished: bool) -> None:
        """The files of saves that were replaced, and if asked, of those that have not committed."""
        tokens = {n: m[1] for n in os.listdir(self.folder) if (m := _OUR_FILES.fullmatch(n))}
        for token in set(tokens.values()) if unfinished else ():
            self._staged(token).unlink(missing_ok=True)
        ended = [name for name, token in tokens.items() if not self._staged(token).exists()]
        # Only now: none of these can commit any more, so the manifest says which of them did.
        try:
            used = read_manifest(self.folder).files if (self.folder / MANIFEST).exists() else {}
        except NotACheckpoint:
            raise
        except StepgraphError:
            return  # it cannot be told which files count, so all stay until the commit
        for name in ended:
            if name not in used:
                (self.folder / name).unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno == errno.ENOTEMPTY:
                why = "another job saved to that folder meanwhile, or the folder is not there"
                fix = "give each job a folder of its own, on a file system that all its ranks share"
            else:
                why, fix = str(error), "free some space, or name a folder that all ranks can write"
            raise StepgraphError(
                f"The checkpoint could not be written to {str(self.folder)!r}: {why}. "
                "If the folder held a checkpoint, it still holds a whole one.",
                fix,
            ) from error


def _write(path: Path, mode: str, *data: bytes | memoryview) -> None:
    with path.open(mode) as file:
        file.writelines(data)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
