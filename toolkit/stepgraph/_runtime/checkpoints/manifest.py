"""The list of what a checkpoint holds, and where. docs/checkpoints.md describes the format."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.parallel.placement import Placements, Shard
from stepgraph._ir.state.encodings import ENCODINGS, GROUP
from stepgraph._ir.state.quantization import Quantization
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._ir.types import DTYPE_NAMES, TensorType, dtype_name

FORMAT, VERSION = "stepgraph-checkpoint", 2
MANIFEST = "manifest.json"
RANDOM_STATE = "@random_state."  # followed by a device type
MAX_NESTING = 100  # of `extra`; far enough from Python's limit that what saves also loads

_NESTED = (dict, list, tuple)
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class Chunk(NamedTuple):
    """`count` elements from `start` of one part of one replica of a tensor, in stored order."""

    replica: int
    part: int
    start: int
    count: int  # type: ignore[assignment]
    file: str
    crc32: int

    def key(self, name: str) -> str:
        """Its name within the file."""
        return f"{name}/{self.replica}/{self.part}/{self.start}"


@dataclass(frozen=True)
class Entry:
    """One logical tensor. A replica is one data rank's value of state that differs between them."""

    variable: Variable
    parts: int
    replicas: int
    optional: bool  # a program may lack it, or have it without the checkpoint having it
    chunks: list[Chunk]
    encoding: str | None = None  # each chunk is then the bytes of a Packed; since version 2

    @property
    def stored_type(self) -> TensorType:
        """Of one part, as its chunks count it: a quantized weight's are bytes."""
        layout, type = self.variable.quantization, self.variable.type
        return layout.type_for(type) if layout else type

    def replicas_differ(self) -> bool:
        pieces = {(chunk.part, chunk.start) for chunk in self.chunks}
        return len({(chunk.part, chunk.start, chunk.crc32) for chunk in self.chunks}) > len(pieces)


class Frozen(NamedTuple):
    """A tensor that a checkpoint leaves out, since no run changes it."""

    keys: list[str]
    digest: str


@dataclass(frozen=True)
class Manifest:
    tensors: dict[str, Entry]
    files: dict[str, int]  # their sizes in bytes
    data_ranks: int
    merge_steps: int
    merged_runs: int
    extra: Any
    frozen: dict[str, Frozen] = field(default_factory=dict)  # since version 2

    def to_text(self) -> str:
        content = {**vars(self), "tensors": {n: _entry_fields(e) for n, e in self.tensors.items()}}
        document = {"format": FORMAT, "version": VERSION, "sha256": _digest(content)}
        return json.dumps(document | {"content": content}) + "\n"


def read_manifest(folder: Path) -> Manifest:
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        check_nesting(document, MAX_NESTING + 2)
    except (FileNotFoundError, NotADirectoryError):
        cause = f"There is no checkpoint in {str(folder)!r}: it has no {MANIFEST}."
        raise StepgraphError(cause, "name a folder that exe.save wrote") from None
    except RecursionError:
        raise damaged(folder, f"{MANIFEST} is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        cause = f"{str(folder / MANIFEST)!r} is not the manifest of a stepgraph checkpoint."
        raise NotACheckpoint(cause, "name another folder")
    if document.get("version") not in range(1, VERSION + 1):
        raise StepgraphError(
            f"The checkpoint in {str(folder)!r} has format version {document.get('version')}, and "
            f"this stepgraph reads up to {VERSION}.",
            "upgrade stepgraph",
        )
    content = document.get("content")
    if not isinstance(content, dict) or document.get("sha256") != _digest(content):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    try:
        tensors = {name: _entry(name, fields) for name, fields in content["tensors"].items()}
        frozen = {name: Frozen(*fields) for name, fields in content.get("frozen", {}).items()}
        manifest = dataclasses.replace(Manifest(**content), tensors=tensors, frozen=frozen)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder, f"{MANIFEST} is malformed ({error!r})") from None
    named = {chunk.file for entry in tensors.values() for chunk in entry.chunks}
    if any(name not in manifest.files or Path(name).name != name for name in named):
        raise damaged(folder, f"{MANIFEST} names a file that is not part of it")
    return manifest


def check_nesting(value: Any, most: int) -> None:
    """Raises RecursionError, as `json` does only at a depth that depends on who calls it."""
    level = [value]
    for _ in range(most + 1):
        lists = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, _NESTED))
        if not (level := [item for items in lists for item in items]):
            return
    raise RecursionError(f"it is nested deeper than the limit of {most}")


class NotACheckpoint(StepgraphError):
    """The folder has some other program's manifest."""


def damaged(folder: Path, what: str) -> StepgraphError:
    return StepgraphError(
        f"The checkpoint in {str(folder)!r} is damaged: {what}. Nothing was loaded.",
        "copy the whole folder again, or load an earlier checkpoint",
    )


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _entry_fields(entry: Entry) -> dict[str, Any]:
    variable = entry.variable
    shard = variable.placements.find(Shard)
    return {
        "kind": variable.kind.value,
        "dtype": dtype_name(variable.type.dtype),
        "part_shape": variable.type.shape_at({}),
        "keys": variable.keys,
        "order": variable.order,
        "split": shard and {"axis": variable.split_axis, **_given(shard)},
        "parts": entry.parts,
        "replicas": entry.replicas,
        "optional": entry.optional,
        "chunks": entry.chunks,
        **({"encoding": entry.encoding} if entry.encoding else {}),
        **({"bits": variable.quantization.bits} if variable.quantization else {}),
    }


def _entry(name: str, fields: dict[str, Any]) -> Entry:
    dtype = _DTYPES.get(fields["dtype"]) or getattr(torch, fields["dtype"])
    split = dict(fields["split"] or {})
    axis = split.pop("axis", None)
    split |= {"sections": tuple(split["sections"])} if "sections" in split else {}
    variable = Variable(
        name,
        TensorType(dtype, tuple(fields["part_shape"])),
        Kind(fields["kind"]),
        keys=tuple(fields["keys"]),
        placements=Placements({axis: Shard(**split)} if split else {}),
        order=fields["order"] and tuple(fields["order"]),
    )
    if "bits" in fields:
        layout = Quantization(fields["bits"], fields["part_shape"][-1], fields["dtype"])
        if not layout.exists or split or variable.order or len(variable.type.shape) < 2:
            raise ValueError(f"{name!r} cannot have {layout}")
        variable = replace(variable, quantization=layout)
    chunks = [Chunk(*chunk) for chunk in fields["chunks"]]
    encoding = fields.get("encoding")
    if encoding and (encoding not in ENCODINGS or any(chunk.start % GROUP for chunk in chunks)):
        raise ValueError(f"{name!r} cannot be encoded as {encoding!r}")
    return Entry(
        variable, fields["parts"], fields["replicas"], fields["optional"], chunks, encoding
    )


def _given(shard: Shard) -> dict[str, Any]:
    return {key: value for key, value in vars(shard).items() if value != ()}
