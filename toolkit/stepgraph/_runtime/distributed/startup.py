"""Checks that all ranks hold one program, and that it can run on as many."""

from __future__ import annotations

import hashlib
import itertools
import json

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.parallel.mesh import DATA, Mesh
from stepgraph._ir.printer import program_text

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
