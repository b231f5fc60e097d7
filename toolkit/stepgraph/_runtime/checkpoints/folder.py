"""Replaces the checkpoint in a folder so that a failure at any moment leaves one that is whole.

Each save writes files with new names and syncs them. One rename, of the manifest, then switches
from the old files to the new. A folder that does not exist yet is built under another name.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stepgraph._ir.errors import StepgraphError

from .manifest import MANIFEST, Manifest, NotACheckpoint, read_manifest

# Nothing else in a folder is ever deleted.
_OUR_FILES = re.compile(r"state-[0-9a-f]{8}-(rank\d+-\d+\.safetensors|manifest)")


@dataclass(frozen=True)
class Replacement:
    """Rank 0 begins, commits and abandons it; every rank writes."""

    folder: Path
    token: str
    first: bool  # the folder does not exist yet

    @staticmethod
    def begin(folder: Path) -> Replacement:
        with _writing(folder):
            replacement = Replacement(folder, secrets.token_hex(4), not folder.exists())
            replacement.place.mkdir(parents=True, exist_ok=True)
            try:
                whole = (replacement.place / MANIFEST).exists() and not replacement.first
                # What killed saves left behind may be the room that this one needs.
                replacement._delete_all_but(read_manifest(folder).files if whole else ())
            except NotACheckpoint:
                raise
            except StepgraphError:
                pass  # it cannot be told which files count, so all stay until the commit
        return replacement

    @property
    def place(self) -> Path:
        """Where the files are written."""
        return self.folder.with_name(f".{self.folder.name}.partial") if self.first else self.folder

    def write(self, suffix: str, data: bytes) -> str:
        """Returns the file's name."""
        name = f"state-{self.token}-{suffix}"
        with _writing(self.folder), (self.place / name).open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return name

    def commit(self, manifest: Manifest) -> None:
        with _writing(self.folder):
            if unseen := manifest.files.keys() - set(os.listdir(self.place)):
                raise StepgraphError(
                    f"Rank 0 cannot see {min(unseen)}, which another rank wrote.",
                    "save to a file system that all the machines share",
                )
            staged = self.write("manifest", manifest.to_text().encode())
            _sync(self.place)
            os.replace(self.place / staged, self.place / MANIFEST)
            _sync(self.place)
            if self.first:
                os.rename(self.place, self.folder)
                _sync(self.folder.parent)
        self._delete_all_but(manifest.files)

    def abandon(self) -> None:
        """Give back the room that this save took, unless it failed only after the switch."""
        with suppress(OSError):
            manifest = self.place / MANIFEST
            if self.first:
                manifest.unlink(missing_ok=True)
            if not (manifest.exists() and f"state-{self.token}-".encode() in manifest.read_bytes()):
                for path in self.place.glob(f"state-{self.token}-*"):
                    path.unlink()
            if self.first:
                self.place.rmdir()

    def _delete_all_but(self, names: Collection[str]) -> None:
        place = self.folder if self.folder.exists() else self.place
        with suppress(OSError):  # the next save tries again
            for path in place.iterdir():
                if _OUR_FILES.fullmatch(path.name) and path.name not in names:
                    path.unlink()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepgraphError(
            f"The checkpoint could not be written to {str(folder)!r}: {error}. "
            "If the folder held a checkpoint, it still holds a whole one.",
            "free some space, or name a folder that every rank can write to",
        ) from error


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
