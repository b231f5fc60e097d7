"""Opening the files that users name, and replacing them without ever leaving half of one."""

from __future__ import annotations

import fcntl
import glob
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stepgraph._ir.errors import StepgraphError, suggest

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise StepgraphError(f"{path!r} is not the name of a file.", "pass a str or a Path")
    return Path(path)


def first_bytes(path: Path, count: int) -> bytes:
    """The start of a file that exists, is a regular one, and is not empty."""
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(mode := path.stat().st_mode):
            what = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise StepgraphError(f"{path} is {what}, not a file.", "name a regular file")
        with path.open("rb") as file:
            start = file.read(count)
    except FileNotFoundError:
        raise StepgraphError(f"There is no file {path}.", _nearest_file(path)) from None
    except OSError as error:
        cause = f"{path} cannot be read: {error.strerror}."
        raise StepgraphError(cause, "check the path and its permissions") from None
    if not start:
        raise StepgraphError(f"{path} is empty.", "copy or write it again")
    return start


def _nearest_file(path: Path) -> str:
    with suppress(OSError):
        if (fix := suggest(path.name, os.listdir(path.parent))).startswith("did you mean"):
            return fix
    return "check the path"


def check_writable(path: Path) -> None:
    """Refuse a destination before the work that would fill it."""
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise StepgraphError(f"{path} exists, and is not a regular file.", "name a file to write")
    if not os.path.isdir(folder):
        raise StepgraphError(f"There is no folder to write {path} in.", f"create {path.parent}")
    if not all(os.access(p, os.W_OK) for p in (folder, path) if os.path.exists(p)):
        raise StepgraphError(f"{path} may not be written.", "check the permissions")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to fill, which then takes the place of `path` in one step, or is removed."""
    check_writable(path)
    target = Path(os.path.realpath(path))  # a link stays a link
    try:
        with _partial_folder(target) as folder:
            partial = folder / "file"
            partial.touch(exist_ok=False)
            mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)  # a writer may have swapped it for a private file of its own
            os.replace(partial, target)
    except OSError as error:
        raise cannot_write(path, error.strerror or error) from error


@contextmanager
def _partial_folder(target: Path) -> Iterator[Path]:
    """A place for one write, and for its writer's own temporary files. Removes those of the dead.

    All ranks of a job may be writing the same file, so a write holds a lock while it lives.
    """
    prefix = f".{target.name[:40]}."
    for other in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if other.is_file():
                other.unlink()
                continue
            with (other / "lock").open("rb+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
    folder = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    folder.mkdir()
    try:
        with (folder / "unlocked").open("xb") as lock:
            with suppress(OSError):  # on a file system without locks, nobody else removes it
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / "unlocked").rename(folder / "lock")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def cannot_write(path: Path, reason: object) -> StepgraphError:
    cause = f"{path} cannot be written, and is as it was: {reason}."
    return StepgraphError(cause, "check the path, the free space and the permissions")
