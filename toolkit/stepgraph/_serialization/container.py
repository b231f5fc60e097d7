"""The outside of a program file: safetensors that holds a JSON document, a version and a checksum.

Every version of the format keeps the stamp where it is, so any stepgraph can say "too new".
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stepgraph._ir.errors import StepgraphError

from .files import cannot_write, first_bytes, replacing
from .migrations import current_version, migrate

MAX_HEADER_BYTES = 32 << 20
MAX_DOCUMENT_BYTES = 128 << 20

_STAMP = "stepgraph"  # the only key of the metadata: safetensors writes several in any order
_DOCUMENT = "program.json"
_COMPLEX = "complex:"  # safetensors lacks these dtypes, so such a tensor is stored as pairs
_FOREIGN = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a NumPy array",
    b"version https://git-lfs": "a Git LFS pointer, and `git lfs pull` fetches the real file",
    **{bytes([0x80, protocol, 0x95]): "a pickle, which is never opened" for protocol in (4, 5)},
}


def write(path: Path, document: Any, tensors: Mapping[str, Tensor]) -> None:
    text = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    _check_size(path, "description", len(text), MAX_DOCUMENT_BYTES)
    stored = {_DOCUMENT: torch.frombuffer(bytearray(text), dtype=torch.uint8)}
    storages = set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        if tensor.is_complex():
            key, tensor = _COMPLEX + key, torch.view_as_real(tensor)
        storage = tensor.untyped_storage()
        shares = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
        stored[key] = tensor.clone() if shares else tensor  # safetensors refuses views
        storages.add(storage.data_ptr())
    stamp = json.dumps({"version": current_version(), "sha256": checksum(stored)})
    with replacing(path) as partial:
        try:
            save_file(stored, partial, {_STAMP: stamp})
        except (SafetensorError, KeyError) as error:
            raise cannot_write(path, error) from error
        _check_size(path, "header", _header_size(first_bytes(partial, 8)), MAX_HEADER_BYTES)


def read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    """The document in the current version, and tensors that no longer depend on the file."""
    version, stated = _read_stamp(path)
    try:
        with safe_open(path, "pt") as file:
            stored = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        _damaged(path, f"its tensors cannot be read ({error})")
    if checksum(stored) != stated:
        _damaged(path, "its contents do not match their checksum")
    try:
        document = _parse(_bytes(stored.pop(_DOCUMENT)).tobytes())
        migrate(document, version)
        for key in [key for key in stored if key.startswith(_COMPLEX)]:
            stored[key.removeprefix(_COMPLEX)] = torch.view_as_complex(stored.pop(key))
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        _damaged(path, f"its description cannot be read ({error})")
    return document, stored


def _read_stamp(path: Path) -> tuple[int, object]:
    """Refuse all that the header alone can show to be wrong. Returns its version and checksum."""
    start = first_bytes(path, 32)
    if start[8:10] != b'{"':
        what = next((what for magic, what in _FOREIGN.items() if start.startswith(magic)), "")
        _foreign(path, what)
    size, available = _header_size(start), path.stat().st_size - 8
    _check_size(path, "header", size, MAX_HEADER_BYTES)
    if size > available:
        _damaged(path, "it is cut short within its header")
    try:
        header = _parse(first_bytes(path, 8 + size)[8:])
        if _STAMP not in (header.get("__metadata__") or {}):
            _foreign(path, "a safetensors file of tensors alone")
        stamp = _parse(header.pop("__metadata__")[_STAMP].encode())
        if type(version := stamp["version"]) is not int or version < 1:
            raise ValueError("it has no version")
        if version > (newest := current_version()):
            raise StepgraphError(
                f"{path} has format version {version}, and this stepgraph reads up to {newest}.",
                "upgrade stepgraph",
            )
        begin, end = header[_DOCUMENT]["data_offsets"]
        _check_size(path, "description", end - begin, MAX_DOCUMENT_BYTES)
        if (
            needed := max(entry["data_offsets"][1] for entry in header.values())
        ) > available - size:
            _damaged(path, f"it is cut short, at {8 + available} of {8 + size + needed} bytes")
        return version, stamp["sha256"]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        _damaged(path, f"its header cannot be read ({error})")


def _header_size(start: bytes) -> int:
    return int.from_bytes(start[:8], "little")


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode(), object_pairs_hook=_unambiguous)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key appears twice")
    return found


def checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        about = [key, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
        digest.update(json.dumps(about).encode())
        digest.update(_bytes(tensor).data)
    return digest.hexdigest()


def _bytes(tensor: Tensor) -> numpy.ndarray[Any, Any]:
    # A dimension of length 0 or 1 may have any stride, which a view as bytes would refuse.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def same_bits(a: Tensor, b: Tensor) -> bool:
    if a is b or (a.dtype, a.shape) != (b.dtype, b.shape):
        return a is b
    return numpy.array_equal(_bytes(a.resolve_conj()), _bytes(b.resolve_conj()))


def _check_size(path: Path, part: str, size: int, limit: int) -> None:
    if size > limit:
        cause = f"The {part} of {path} takes {size} bytes, and the limit is {limit >> 20} MiB."
        raise StepgraphError(cause, "copy the file again if it is damaged, or split the model")


def _foreign(path: Path, what: str) -> NoReturn:
    raise StepgraphError(
        f"{path} is not a stepgraph program file{f': it is {what}' if what else ''}.",
        "name a file that program.save or `stepgraph export` wrote; sg.from_onnx reads ONNX",
    )


def _damaged(path: Path, what: str) -> NoReturn:
    raise StepgraphError(f"{path} is damaged: {what}.", "copy or save it again") from None
