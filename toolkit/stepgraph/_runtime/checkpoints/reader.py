"""Reads ranges of a checkpoint's tensors, checking each chunk that it touches."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.parallel.placement import Shard
from stepgraph._ir.state.encodings import ENCODINGS, Packed, copy_into, unpacked
from stepgraph._ir.state.variables import unflatten

from .manifest import RANDOM_STATE, Chunk, Entry, damaged, read_manifest


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self._files: dict[str, Any] = {}

    def check_sizes(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                size = (self.folder / name).stat().st_size
            except OSError as error:
                raise self._damaged(f"{name} is missing ({error.strerror})") from None
            if size != self.manifest.files[name]:
                what = f"{name} has {size} bytes instead of {self.manifest.files[name]}"
                raise self._damaged(what)

    def range(
        self, entry: Entry, replica: int, part: int, start: int, count: int
    ) -> Tensor | Packed:
        """Elements of one part, flat and in stored order."""
        memory = torch.empty(_nbytes(entry, count), dtype=torch.uint8, device="cpu")
        result, filled = _elements(entry, memory, count), start
        for chunk in sorted(c for c in entry.chunks if (c.replica, c.part) == (replica, part)):
            end = min(start + count, chunk.start + chunk.count)
            if chunk.start <= filled < end:
                values = self._chunk(entry, chunk)[filled - chunk.start : end - chunk.start]
                copy_into(result[filled - start : end - start], values)
                filled = end
        if filled != start + count:
            raise self._damaged(f"a part of {entry.variable.name!r} is missing")
        return result

    def whole(self, entry: Entry, replica: int = 0) -> Tensor:
        variable = entry.variable
        if layout := variable.quantization:
            rows = unpacked(self.range(entry, replica, 0, 0, entry.stored_type.numel()))
            return layout.dequantize(rows.view(entry.stored_type.shape_at({})))
        parts = [
            unflatten(
                unpacked(self.range(entry, replica, part, 0, variable.type.numel())), variable
            )
            for part in range(entry.parts)
        ]
        shard = variable.placements.find(Shard)
        return (shard.whole(torch.stack(parts)) if shard else parts[0]).contiguous()

    def _chunk(self, entry: Entry, chunk: Chunk) -> Tensor | Packed:
        name = entry.variable.name
        try:
            if chunk.file not in self._files:
                self._files[chunk.file] = safe_open(self.folder / chunk.file, "pt")
            values = self._files[chunk.file].get_tensor(chunk.key(name))
        except (OSError, SafetensorError) as error:
            raise self._damaged(f"{chunk.file} cannot be read ({error})") from None
        if values.nbytes != _nbytes(entry, chunk.count) or checksum(values) != chunk.crc32:
            raise self._damaged(f"{name!r} in {chunk.file} does not match its checksum")
        return _elements(entry, values.view(-1).view(torch.uint8), chunk.count)

    def _damaged(self, what: str) -> StepgraphError:
        if read_manifest(self.folder).files == self.manifest.files:
            return damaged(self.folder, what)
        cause = f"A save replaced the checkpoint in {str(self.folder)!r} while it was being read."
        return StepgraphError(f"{cause} Nothing was loaded.", "load it again")


def _nbytes(entry: Entry, count: int) -> int:
    if entry.encoding:
        return ENCODINGS[entry.encoding].nbytes(count)
    return count * entry.stored_type.dtype.itemsize


def _elements(entry: Entry, memory: Tensor, count: int) -> Tensor | Packed:
    if entry.encoding:
        return Packed.over(memory, entry.encoding, count)
    dtype = entry.stored_type.dtype
    return memory.view(dtype) if count else memory.to(dtype)


def checksum(values: Tensor) -> int:
    return zlib.crc32(values.view(-1).view(torch.uint8).numpy().data)


def as_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise StepgraphError(f"{folder!r} is not the name of a folder.", "pass a str or a Path")
    return Path(folder)


def read_checkpoint(folder: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Every whole tensor by logical name, on the CPU. Of per-rank state, it is rank 0's."""
    reader = Reader(as_folder(folder))
    reader.check_sizes(reader.manifest.files)
    tensors = reader.manifest.tensors.items()
    return {n: reader.whole(entry) for n, entry in tensors if not n.startswith(RANDOM_STATE)}
