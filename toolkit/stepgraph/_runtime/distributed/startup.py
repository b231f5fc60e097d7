"""Checks that all ranks hold one program, and fills a new executor's state alike on each."""

from __future__ import annotations

import hashlib
import itertools
import json
from typing import Any

import torch

from stepgraph._ir import collectives
from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.mesh import DATA, WORLD, Mesh
from stepgraph._ir.printer import program_text
from stepgraph._ir.variables import Kind
from stepgraph._runtime.scope import Scope
from stepgraph._runtime.storage import Storage

from .communicator import Communicator

_DOING = "Executor()"


def check_same_program(body: Body, communicator: Communicator) -> None:
    """Only digests travel, unless they differ. Collective."""
    facts = _facts(body)

    def odd_rank(digests: list[str]) -> int:
        return next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0)

    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    if other := communicator.agree(_DOING, lambda: digest, odd_rank):

        def refuse(reports: list[dict[str, str]]) -> None:
            raise StepgraphError(
                f"The ranks hold different programs: {_difference(reports, other)}.",
                "build the same model, and apply the same passes, on every rank",
            )

        communicator.agree(
            _DOING, lambda: facts if communicator.rank in (0, other) else None, refuse
        )


def check_ranks(body: Body, mesh: Mesh) -> None:
    if mesh.size(DATA) > 1 and body.trains() and not body.reduced:
        raise StepgraphError(
            f"The program trains on {mesh.size(DATA)} ranks without AllReduce, "
            "so they would drift apart.",
            "insert AllReduce() before the optimizer",
        )


def fill(body: Body, storage: Storage, scope: Scope, communicator: Communicator) -> None:
    """Take what the scope has, and give the rest its initial value: rank 0's, on every rank."""
    device, mesh = storage.context.device, storage.context.mesh
    constants = [name for name, v in body.variables.items() if v.kind is Kind.CONSTANT]
    lacking: list[str] = []

    def attach() -> Any:
        lacking.extend(scope._attach(storage))
        return {
            name: None if name in body.values else body.variables[name].fill for name in lacking
        }

    fills = communicator.agree(_DOING, attach, _first_fills)
    for name in (*constants, *lacking):
        variable = body.variables[name]
        if name in body.values:
            value = body.values[name].to(device, variable.type.dtype)
            storage.write(name, collectives.broadcast(value, mesh, WORLD))
        elif variable.source:
            storage.write(name, storage.read(variable.source))
        elif number := fills.get(name, variable.fill):
            value = torch.tensor(number, dtype=torch.float64, device=device)
            storage.write(name, value.expand(variable.whole_shape))


def _first_fills(reports: list[dict[str, float | None]]) -> dict[str, float | None]:
    stored = [{(name, fill is None) for name, fill in report.items()} for report in reports]
    for rank, names in enumerate(stored):
        if odd := names ^ stored[0]:
            raise StepgraphError(
                f"Only one of ranks 0 and {rank} was given a value for {min(odd)[0]!r}.",
                "give every rank's scope, and with_state, the same names",
            )
    return reports[0]


def _facts(body: Body) -> dict[str, str]:
    """All that the ranks must agree on, with what is easiest to understand first."""
    facts = {"the merge length": str(body.every)}
    facts |= {f"the feed {name!r}": str(type) for name, type in body.feeds.items()}
    facts |= {f"the parameter {name!r}": str(v.type) for name, v in body.parameters().items()}
    facts |= {
        f"the order of parameters differs: number {place}": repr(name)
        for place, name in enumerate(body.parameters(), 1)
    }
    lines = program_text(body, comments=False).splitlines()
    return facts | {f"line {n} of the text": f"`{line.strip()}`" for n, line in enumerate(lines, 1)}


def _difference(facts: list[dict[str, str]], other: int) -> str:
    ours, theirs = facts[0], facts[other]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(ours, theirs))
    what = next(key for key in in_turn if key and ours.get(key) != theirs.get(key))
    return (
        f"{what} is {ours.get(what, 'missing')} on rank 0, "
        f"but {theirs.get(what, 'missing')} on rank {other}"
    )
