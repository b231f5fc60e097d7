"""Keeps compiled runs on disk, so that a second start neither traces nor compiles.

An entry's name hashes everything that shaped it, so a stale one is never looked up. It starts
with a checksum, so a damaged one is rebuilt. Entries hold code: the folder is the user's alone.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from stepgraph._compat.inductor import settings_digest
from stepgraph._compat.tracing import tracing_settings
from stepgraph._ir.symbolic import FakeWorld
from stepgraph._ops.kernels import hopper_allowed

_log = logging.getLogger("stepgraph")
_LIMIT_BYTES = 4 << 30
# Torch and Triton read some of these only while they compile.
_VARIABLES = ("TORCHINDUCTOR_", "TRITON_", "TORCH_CUDNN_", "ATEN_", "CXX")


def folder() -> Path | None:
    """STEPGRAPH_CACHE, where an empty value means no cache; by default ~/.cache/stepgraph."""
    chosen = os.environ.get("STEPGRAPH_CACHE")
    if chosen is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepgraph")
    return Path(chosen).expanduser() if chosen else None


def key_of(device: torch.device, options: Mapping[str, Any], *parts: object) -> str | None:
    """`options` are Inductor's. None if some setting of torch's cannot be hashed."""
    if (compiler := settings_digest(FakeWorld({}, ()).mode, options)) is None:
        return None
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    environment: list[Any] = [
        _source_digest(),
        sys.version,
        compiler,
        tracing_settings(),
        variables,
    ]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        environment += [device, gpu.name, gpu.multi_processor_count, hopper_allowed()]
        environment.append(torch.backends.cudnn.version())
    else:
        environment += [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    return _digest((environment, parts))


def next_key(key: str) -> str:
    """For a further entry of the same kind."""
    return _digest(key)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def load(key: str) -> Any:
    """The entry, or None."""
    if (home := folder()) is None:
        return None
    try:
        data = (home / key).read_bytes()
    except OSError:
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(home / key)
    checksum, payload = data[:32], data[32:]
    if checksum != hashlib.sha256(key.encode() + payload).digest():
        _log.warning("The cache entry %s is damaged, and is being rebuilt.", home / key)
        return None
    return pickle.loads(payload)


def store(key: str, entry: Any) -> None:
    if (home := folder()) is None:
        return
    payload = pickle.dumps(entry)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=home, prefix=key)
        try:
            with open(descriptor, "wb") as file:
                file.write(hashlib.sha256(key.encode() + payload).digest() + payload)
            os.replace(partial, home / key)
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict(home)
    except OSError as error:
        _log.warning(
            "Compiled code is not cached (%s). Set STEPGRAPH_CACHE to another folder.", error
        )


def _evict(home: Path) -> None:
    """Drop the entries that were used least recently, beyond the limit."""
    entries, total = [], 0
    for path in home.glob("[0-9a-f]" * 64 + "*"):
        with suppress(FileNotFoundError):  # another process has renamed or dropped it
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _LIMIT_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def _source_digest() -> str:
    package, digest = Path(__file__).parents[3], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    # The kernels decide the sizes of their scratch tensors.
    if (kernels := importlib.util.find_spec("stepgraph._cuda")) and kernels.origin:
        digest.update(Path(kernels.origin).read_bytes())
    return digest.hexdigest()
