"""Keeps a run that has diverged from replacing the last checkpoint before it did."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.state.encodings import unpacked
from stepgraph._ir.state.variables import Kind

from ..storage import Storage
from . import contents
from .reader import Reader

Finding = tuple[str, str]  # a variable, and "NaN" or "inf"


def find(body: Body, storage: Storage, names: Iterable[str]) -> list[Finding]:
    """In this rank's pieces of the state that lasts. The overflow of a merge's sums does not."""
    assigned, optional, found = body.assigned(), contents.optional(body), []
    for name in names:
        variable = body.variables[name]
        if name not in optional and not contents.belongs_to_window(variable):
            for kind in _kinds(unpacked(storage.piece(name)[1])):
                may_be_mask = variable.kind is Kind.BUFFER and name not in assigned
                if kind == "NaN" or not (may_be_mask or _starts_infinite(body, name)):
                    found.append((name, kind))
    return found


def _starts_infinite(body: Body, name: str) -> bool:
    """As a running minimum does."""
    initial = body.values.get(name)
    return math.isinf(body.variables[name].fill) if initial is None else "inf" in _kinds(initial)


def check_replaceable(folder: Path, found: Collection[Finding]) -> None:
    """Refuses what the folder's checkpoint does not hold already."""
    if not found:
        return
    try:
        reader = Reader(folder)
        worse = [(name, kind) for name, kind in found if kind not in _stored_kinds(reader, name)]
    except StepgraphError:  # there is no good checkpoint to lose
        message = f"The checkpoint in {str(folder)!r} will hold {_described(found)}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return
    if worse:
        raise StepgraphError(
            f"The state now holds {_described(worse)}, which "
            f"the checkpoint in {str(folder)!r} does not. That checkpoint is kept.",
            "load it, and check the data and the learning rate; to keep this state as well, save "
            "it to another folder",
        )


def _described(found: Iterable[Finding]) -> str:
    return listing(f"{kind} in {name!r}" for name, kind in found)


def _stored_kinds(reader: Reader, name: str) -> set[str]:
    entry = reader.manifest.tensors.get(name)
    replicas = (reader.whole(entry, r) for r in range(entry.replicas)) if entry else ()
    return {kind for values in replicas for kind in _kinds(values)}


def _kinds(values: Tensor) -> list[str]:
    if not (values.is_floating_point() or values.is_complex()):
        return []
    values = values.half() if values.itemsize == 1 else values  # float8 has hardly any kernels
    if values.sum().isfinite():  # the usual case, in one pass and with no temporary
        return []
    tests = {"NaN": Tensor.isnan, "inf": Tensor.isinf}
    return [kind for kind, test in tests.items() if test(values).any()]
