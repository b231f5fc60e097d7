"""Writes a checkpoint. Each rank writes its shards, and a share of what all ranks hold."""

from __future__ import annotations

import copy
import functools
import json
import os
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.parallel.mesh import DATA, WORLD
from stepgraph._ir.parallel.placement import FlatShard, Partial, Placements, Shard, Varying
from stepgraph._ir.state.encodings import Packed
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._ir.types import TensorType
from stepgraph._runtime.distributed.communicator import Communicator

from ..randomness import random_state
from ..storage import Storage
from . import contents, nonfinite
from .digests import digests
from .folder import Replacement
from .manifest import MAX_NESTING, RANDOM_STATE, Chunk, Entry, Frozen, Manifest, check_nesting
from .reader import checksum

CHUNK_ELEMENTS = 2**20  # a reader checks whole chunks, so this bounds what it reads in vain
FILE_BYTES = 2**28  # a file is built in memory, so this bounds what a save takes of it

_Piece = tuple[str, int, int, int, Tensor | Packed]
_Item = tuple[str, Chunk, Tensor]

# By folder, of all executors: one that saves is often not the one that loads.
_in_background = weakref.WeakValueDictionary[str, Future[None]]()


def wait_for(folder: Path) -> None:
    """Until this process no longer writes to the folder. A failure is left to who saved."""
    if writing := _in_background.get(os.path.realpath(folder)):
        wait([writing])


def save(
    folder: Path,
    extra: Any,
    body: Body,
    storage: Storage,
    communicator: Communicator,
    merged_runs: int,
    *,
    frozen: bool,
    background: bool,
) -> Future[None] | None:
    """In the `background`, it returns once the state is on the host. Only rank 0's result fails."""
    wait_for(folder)
    doing, mesh = f"save({str(folder)!r})", storage.context.mesh
    kept, left_out = contents.kept(body, mid_merge=merged_runs > 0), dict[str, Frozen]()
    if not frozen:
        doing, names = f"save({str(folder)!r}, frozen=False)", contents.frozen(body)
        with communicator.together(doing):
            found = digests(storage, names - contents.optional(body))
        left_out = {name: Frozen(list(kept[name].keys), digest) for name, digest in found.items()}
        kept = {name: variable for name, variable in kept.items() if name not in names}
    share = _Share(body, storage, kept)

    def inspect() -> list[nonfinite.Finding]:
        _check_extra(extra)
        return nonfinite.find(body, storage, kept)

    def begin(reports: list[list[nonfinite.Finding]]) -> tuple[str, bool]:
        findings = dict.fromkeys((name, kind) for report in reports for name, kind in report)
        nonfinite.check_replaceable(folder, findings)
        begun = Replacement.begin(folder)
        return begun.token, begun.first

    # The working directory may change while a thread writes.
    replacement = Replacement(folder.absolute(), *communicator.agree(doing, inspect, begin))

    def commit(reports: list[dict[str, Any]]) -> None:
        files = {name: size for report in reports for name, size in report["files"].items()}
        for name, *chunk in (row for report in reports for row in report["chunks"]):
            share.entries[name].chunks.append(Chunk(*chunk))
        ranks = mesh.size(DATA)
        replacement.commit(
            Manifest(share.entries, files, ranks, body.every, merged_runs, extra, left_out)
        )

    def finish(ranks: Communicator) -> None:
        try:
            ranks.agree(doing, lambda: share.write(replacement), commit)
        except StepgraphError:
            if ranks.rank == 0:
                replacement.abandon()
            raise

    def finish_later(ranks: Communicator) -> None:
        try:
            finish(ranks)
        except Exception as error:
            if ranks.rank == 0:  # which tells the others, in a call that they all make
                raise _late_failure(error) from None

    if not background:
        finish(communicator)
        return None
    extra = copy.deepcopy(extra)
    share.copy_to_host()
    thread = ThreadPoolExecutor(1, "stepgraph-save")  # Python waits for it at exit
    result = thread.submit(finish_later, communicator.apart(replacement.token))
    thread.shutdown(wait=False)
    _in_background[os.path.realpath(folder)] = result
    return result


def _late_failure(error: Exception) -> StepgraphError:
    cause, fix = repr(error), "save again"
    if isinstance(error, StepgraphError):
        cause, fix = error.cause, error.fix
    return StepgraphError(f"An earlier save failed in the background. {cause}", fix)


class _Share:
    """What the checkpoint will hold, and the chunks of it that fall to this rank."""

    def __init__(self, body: Body, storage: Storage, kept: Mapping[str, Variable]) -> None:
        self._mesh, self._device = storage.context.mesh, storage.context.device
        self._copied: deque[_Item] | None = None
        self._arrived: torch.cuda.Event | None = None
        self.entries: dict[str, Entry] = {}
        # By the axes that cut them: the name, replica, part, start and values of each piece.
        self._pieces: dict[tuple[str | None, ...], list[_Piece]] = {}
        optional = contents.optional(body)
        for name, variable in kept.items():
            self._add(variable, storage.piece(name), storage.placements[name], name in optional)
        for device_type, state in random_state(storage.context.device).items():
            variable = Variable(RANDOM_STATE + device_type, TensorType.of(state), Kind.STATE)
            self._add(variable, (0, state), Placements({WORLD: Varying()}), True)

    def copy_to_host(self) -> None:
        """From then on the state may change. The GPU's next run queues behind the copies."""
        self._copied = deque(self._own_chunks(non_blocking=True))
        self._pieces.clear()
        if self._device.type == "cuda":
            self._arrived = torch.cuda.current_stream(self._device).record_event()

    def write(self, replacement: Replacement) -> dict[str, Any]:
        files: dict[str, int] = {}
        rows: list[tuple[Any, ...]] = []
        if self._arrived:
            self._arrived.synchronize()
        for index, batch in enumerate(self._batches()):
            data = _as_safetensors({chunk.key(name): values for name, chunk, values in batch})
            file = replacement.write(f"rank{self._mesh.world_rank}-{index}.safetensors", data)
            files[file] = sum(map(len, data))
            rows += [(n, *chunk._replace(file=file, crc32=checksum(x))) for n, chunk, x in batch]
        return {"files": files, "chunks": rows}

    def _add(
        self,
        variable: Variable,
        piece: tuple[int, Tensor | Packed],
        placements: Placements,
        optional: bool,
    ) -> None:
        mesh, name, split_axis = self._mesh, variable.name, variable.split_axis
        part_axis = placements.axis_of(Shard)  # an expert's tensor is one part
        shard_axis, replica_axis = (
            placements.axis_of(FlatShard),
            placements.axis_of(Partial, Varying),
        )
        parts, replicas = mesh.size(part_axis), mesh.size(replica_axis)
        encoding = piece[1].encoding if isinstance(piece[1], Packed) else None
        self.entries[name] = Entry(variable, parts, replicas, optional, [], encoding)
        pieces = self._pieces.setdefault((shard_axis, split_axis, replica_axis), [])
        pieces.append((name, mesh.rank(replica_axis), mesh.rank(part_axis), *piece))

    def _own_chunks(self, *, non_blocking: bool = False) -> Iterator[_Item]:
        """The ranks that hold the same pieces deal out their chunks alike, without talking."""
        for axes, pieces in self._pieces.items():
            loads = dict.fromkeys(self._mesh.holders(axes), 0)
            for name, replica, part, start, piece in pieces:
                for offset in range(0, len(piece), CHUNK_ELEMENTS):
                    view = piece[offset : offset + CHUNK_ELEMENTS]
                    writer = min(loads, key=loads.__getitem__)
                    loads[writer] += view.nbytes
                    if writer == self._mesh.world_rank:
                        stored = view.to_bytes() if isinstance(view, Packed) else view
                        values = stored.to("cpu", copy=True, non_blocking=non_blocking)
                        place = (replica, part, start + offset, len(view))
                        if values.is_complex():  # safetensors lacks these dtypes
                            values = torch.view_as_real(values)
                        yield name, Chunk(*place, "", 0), values

    def _batches(self) -> Iterator[list[_Item]]:
        batch, size, copied = [], 0, self._copied
        # What is written is freed.
        for item in (
            (copied.popleft() for _ in range(len(copied))) if copied else self._own_chunks()
        ):
            batch.append(item)
            size += item[2].nbytes
            if size >= FILE_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _as_safetensors(tensors: Mapping[str, Tensor]) -> list[memoryview]:
    """The parts of a file. The library would copy them, and hold up all threads meanwhile."""
    header, parts, end = {}, [], 0
    for key, x in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # for alignment
        offsets = [end, end := end + x.nbytes]
        header[key] = {"dtype": _dtype_name(x.dtype), "shape": x.shape, "data_offsets": offsets}
        parts.append(x.view(-1).view(torch.uint8).numpy().data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *parts]


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    empty = safetensors.torch.save({"x": torch.empty(0, dtype=dtype, device="cpu")})
    return str(json.loads(empty[8:])["x"]["dtype"])


def _check_extra(extra: Any) -> None:
    def check_keys(value: Any) -> None:
        if isinstance(value, dict):
            if odd := [key for key in value if not isinstance(key, str)]:
                raise TypeError(f"the key {odd[0]!r} would come back as a string")
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else ():
            check_keys(item)

    try:
        json.dumps(extra)
        check_nesting(extra, MAX_NESTING)
        check_keys(extra)
    except (RecursionError, TypeError, ValueError) as error:
        raise StepgraphError(
            f"extra cannot be stored as JSON: {error}.",
            "use only None, numbers, strings, lists, and dicts with string keys",
        ) from None
