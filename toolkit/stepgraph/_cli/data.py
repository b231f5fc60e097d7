"""Data files: an array for each feed, cut into batches along dimension 0."""

from __future__ import annotations

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

import numpy
import torch
from safetensors import safe_open
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.state.given_values import keeps_its_values
from stepgraph._ir.types import TensorType
from stepgraph._rewrite.program import Program
from stepgraph._runtime.feeds import checked_feeds
from stepgraph._serialization.files import first_bytes

from .terminal import note

_FORMS = "save it with numpy.savez(path, NAME=array, ...) or safetensors"


class Data:
    """Feeds without a batch dimension, such as scalars, go whole into every batch."""

    def __init__(self, path: Path, program: Program, batch_size: int | None) -> None:
        self._path, self._body = path, program._body
        feeds = self._body.feeds
        arrays = read_arrays(path, feeds)
        self._arrays = {name: self._converted(name, arrays[name], feeds[name]) for name in feeds}
        leading = {name: type.shape[0] for name, type in feeds.items() if type.shape}
        if not leading:
            raise StepgraphError("No feed of the program has rows.", "run it from Python instead")
        dynamic = [name for name, dim in leading.items() if isinstance(dim, Size)]
        first = dynamic[0] if dynamic else next(iter(leading))
        self._batched = dynamic or [name for name in leading if leading[name] == leading[first]]
        self.rows = self._count_rows()
        example = self._body.example.get(first)
        usual = evaluate(leading[first], self._body.dims) if example is None else len(example)
        if not dynamic and batch_size not in (None, usual):
            cause = f"The program takes batches of exactly {usual} rows."
            raise StepgraphError(cause, "leave --batch-size out, or export with another example")
        self.batch_size: int = batch_size or usual
        try:
            checked_feeds(self._body, self.batch(slice(self.batch_size)))
        except StepgraphError as error:
            cause = f"A batch of {path} does not fit the program. {error.cause}"
            raise StepgraphError(cause, error.fix) from None

    def batch(self, rows: Tensor | slice) -> dict[str, Tensor]:
        return {n: x[rows] if n in self._batched else x for n, x in self._arrays.items()}

    def takes(self, count: int) -> bool:
        """Whether the program runs on so few rows: a fixed size or a batch norm may not."""
        try:
            checked_feeds(self._body, self.batch(slice(count)))
        except StepgraphError:
            return False
        return count > 0

    def first_batches(self, count: int) -> list[dict[str, Tensor]]:
        size = min(self.batch_size, self.rows)
        return [
            self.batch(slice(i * size, (i + 1) * size))
            for i in range(min(count, self.rows // size))
        ]

    def _converted(self, name: str, array: Tensor, type: TensorType) -> Tensor:
        if array.dim() != len(type.shape):
            cause = f"{name!r} in {self._path} has shape {list(array.shape)}, not that of {type}."
            raise StepgraphError(cause, "save it with the feed's dimensions")
        if type.dtype.is_complex or (type.dtype.is_floating_point and not array.is_complex()):
            self._check_finite(name, array, type)
            return array  # each batch is converted, so that bytes of images stay bytes
        if not keeps_its_values(array, type.dtype):
            self._refuse_values(name, type)
        return array.to(type.dtype)

    def _check_finite(self, name: str, array: Tensor, type: TensorType) -> None:
        """Infinities may be meant, as in a mask. Numbers that would become them are not."""
        if not (array.is_floating_point() and type.dtype.is_floating_point and array.numel()):
            return
        largest = torch.finfo(type.dtype).max
        if all(abs(bound.item()) <= largest for bound in array.aminmax()):
            return
        if (array.to(type.dtype).isinf() & array.isfinite()).any():
            self._refuse_values(name, type)
        gaps = torch.atleast_1d(array).isnan().unsqueeze(-1).flatten(1).any(1)
        if rows := gaps.nonzero().flatten().tolist():
            note(f"warning: {name!r} in {self._path} has NaN in row {listing(rows)}")

    def _refuse_values(self, name: str, type: TensorType) -> NoReturn:
        cause = f"{name!r} in {self._path} has values that the feed, {type}, cannot hold."
        raise StepgraphError(cause, "check that it is the right array, and convert it")

    def _count_rows(self) -> int:
        counts = {name: len(self._arrays[name]) for name in self._batched}
        if len(set(counts.values())) > 1:
            found = listing(f"{name!r} has {count}" for name, count in counts.items())
            cause = f"The arrays in {self._path} have uneven numbers of rows: {found}."
            raise StepgraphError(cause, "save one row of each for every example")
        if not (rows := max(counts.values())):
            raise StepgraphError(f"The arrays in {self._path} have no rows.", "save some")
        return rows


def read_arrays(path: Path, names: Collection[str] | None = None) -> dict[str, Tensor]:
    """The named arrays, or all. The file's content tells its format."""
    start = first_bytes(path, 16)
    try:
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                members = {
                    m.removesuffix(".npy"): m for m in archive.namelist() if m.endswith(".npy")
                }
                if not members:
                    cause = f"{path} holds no arrays; torch.save writes pickles, which are refused."
                    raise StepgraphError(cause, _FORMS)
                return {n: _member(archive, members[n]) for n in _chosen(path, members, names)}
        if start[8:9] == b"{":
            with safe_open(path, "pt") as file:
                return {n: file.get_tensor(n).clone() for n in _chosen(path, file.keys(), names)}
    except StepgraphError:
        raise
    except MemoryError:
        cause = f"{path} does not fit in memory."
        raise StepgraphError(cause, "use a part of it, or feed sg.Executor from a loader") from None
    except Exception as error:  # zipfile, zlib, numpy and safetensors each have several kinds
        cause = f"{path} is damaged or cut short ({error})."
        raise StepgraphError(cause, "copy or save it again") from None
    raise StepgraphError(f"{path} is neither an .npz nor a .safetensors file.", _FORMS)


def _chosen(path: Path, found: Collection[str], names: Collection[str] | None) -> Collection[str]:
    for name in names or ():
        if name not in found:
            near = suggest(name, [other for other in found if other not in (names or ())], "")
            raise StepgraphError(
                f"{path} has no array {name!r}; it has {listing(map(repr, found))}.",
                f"save an array for each feed: {listing(names or ())}"
                + (f" ({near})" if near else ""),
            )
    return found if names is None else names


def _member(archive: zipfile.ZipFile, member: str) -> Tensor:
    about = f"The array {member.removesuffix('.npy')!r} in {archive.filename}"
    with archive.open(member) as file:
        try:
            array: Any = numpy.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            if "Object arrays" not in str(error):
                raise
            raise StepgraphError(
                f"{about} holds pickled objects, which are never opened.",
                "save numbers, with rows of one length: pad them if they differ",
            ) from None
        if file.read(1):  # only reading to the end checks the archive's checksum
            raise ValueError(f"{member} is longer than its header says")
    if array.dtype.kind not in "biufc":
        raise StepgraphError(f"{about} holds {array.dtype}, not numbers.", "save numbers")
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1 and array.max(initial=0) < 2**63:
        dtype = numpy.dtype(f"i{min(8, dtype.itemsize * 2)}")  # torch can barely index the unsigned
    elif dtype == numpy.longdouble:
        dtype = numpy.dtype("f8")
    return torch.from_numpy(array.astype(dtype, order="C", copy=False))
