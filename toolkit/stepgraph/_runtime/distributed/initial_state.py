"""Fills a new executor's state, alike on every rank."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import WORLD
from stepgraph._ir.state.given_values import check_no_overflow, may_overflow
from stepgraph._ir.state.initializers import FromCodes, FromFile, FromFiles, lack_of_values
from stepgraph._ir.state.variables import Kind
from stepgraph._runtime.scope import Scope
from stepgraph._runtime.storage import Storage

from .communicator import Communicator

_DOING = "Executor()"
_SAMPLE = 64  # elements


def check_values(body: Body, scope: Scope) -> None:
    """Before any memory is taken."""
    missing = [
        each
        for name, each in body.missing().items()
        if not any(key in scope for key in (name, *body.variables[name].keys))
    ]
    if missing:
        raise lack_of_values(missing)


def fill(body: Body, storage: Storage, scope: Scope, communicator: Communicator) -> None:
    """Take what the scope has, and give the rest its initial value.

    Each rank reads its own share of a value in a file. Any other value is rank 0's.
    """
    device, mesh = storage.context.device, storage.context.mesh
    constants = [name for name, v in body.variables.items() if v.kind is Kind.CONSTANT]
    lacking: list[str] = []

    def attach() -> Any:
        lacking.extend(scope._attach(storage))
        return {name: _origin(body, name) for name in lacking}

    narrowed: list[str] = []

    def check_narrowed() -> None:
        for name in narrowed:  # in this rank's share, which is all that it reads of a file
            check_no_overflow(name, storage.piece(name)[1])  # type: ignore[arg-type]

    origins = communicator.agree(_DOING, attach, _first_origins)
    for name in (*constants, *lacking):
        variable, initializer = body.variables[name], body.initializers.get(name)
        if isinstance(initializer, FromFile | FromFiles):
            storage.write(name, stored := initializer.read())
            if may_overflow(variable, stored.dtype) and variable.in_graph:
                narrowed.append(name)
        elif isinstance(initializer, FromCodes):
            codes = collectives.broadcast(initializer.rows.to(device), mesh, WORLD)
            storage.write(variable.graph_name, codes)
        elif initializer or name in body.values:
            value = (
                _made_on_rank_0(body, name, communicator, device)
                if initializer
                else body.values[name]
            )
            # Pageable memory has been read when the call returns, so the host need not wait.
            is_pageable = device.type == "cuda" and value.is_cpu and not value.is_pinned()
            value = value.to(device, non_blocking=is_pageable)
            value = value.to(variable.type.dtype)  # in one call, the host would convert
            storage.write(name, collectives.broadcast(value, mesh, WORLD))
        elif variable.source:
            storage.write(name, storage.read(variable.source))
        elif number := origins.get(name, variable.fill):
            value = torch.tensor(number, dtype=torch.float64, device=device)
            storage.write(name, value.expand(variable.whole_shape))
    communicator.agree(_DOING, check_narrowed)


def _made_on_rank_0(
    body: Body, name: str, communicator: Communicator, device: torch.device
) -> Tensor:
    """The other ranks get room for it, or the function's error."""
    variable, made = body.variables[name], list[Tensor]()
    communicator.agree(_DOING, decide=lambda _: made.append(body.initializers[name].read()))
    shape, dtype = variable.whole_shape, variable.type.dtype
    return made[0] if made else torch.empty(shape, dtype=dtype, device=device)


def _origin(body: Body, name: str) -> str | float:
    """Where the value comes from, which the ranks must agree on; or the number that fills it."""
    initializer = body.initializers.get(name)
    if isinstance(initializer, FromFiles):
        initializer = initializer.sources[0]
    if isinstance(initializer, FromFile):
        # Enough to tell two models apart, without reading what other ranks need.
        sample = initializer.read().flatten()[:_SAMPLE].tolist()
        return (
            f"a file (its first values have the checksum {zlib.crc32(repr(sample).encode()):08x})"
        )
    if initializer:
        return "a tensor" if isinstance(initializer, FromCodes) else "a function"
    return "a tensor" if name in body.values else body.variables[name].fill


def _first_origins(reports: list[dict[str, str | float]]) -> dict[str, str | float]:
    def told(report: dict[str, str | float], name: str) -> str:
        origin = report.get(name, "its scope")
        return origin if isinstance(origin, str) else "the program's default"

    for rank, report in enumerate(reports):
        for name in sorted({*report, *reports[0]}):
            if (ours := told(reports[0], name)) != (theirs := told(report, name)):
                raise StepgraphError(
                    f"Rank 0 takes {name!r} from {ours}, but rank {rank} from {theirs}.",
                    "give every rank's scope, and with_state, the same names and the same files",
                )
    return reports[0]
