"""What a pass of this level is, and the order in which the registered ones run."""

from __future__ import annotations

import graphlib
import os
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import ClassVar, TypeVar

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, suggest

from .graph import LoweredGraph

SWITCH = "STEPGRAPH_SKIP_PASSES"


class MeshPass:
    """Completes a program for its mesh and device, before the backward is expanded.

    Every back end runs the result. The run would be wrong without it, so it has no switch.
    """

    after: ClassVar[tuple[str, ...]] = ()  # the names of passes that must run first

    def rewrite(self, body: Body, context: Context) -> str:
        """Edit `body`, a private copy. Returns a note for the history; empty if nothing changed."""
        raise NotImplementedError


class Stage(IntEnum):
    OPS = 1  # which ops run
    MEMORY = 2  # which values are kept, and which are computed again
    ORDER = 3  # where ops stand, barriers among them
    TRANSFERS = 4  # where a rank waits for the collectives that it has started
    LAUNCHES = 5  # what shares a launch within a segment
    SEGMENTS = 6  # which code is compiled together


class LoweredPass:
    """Rewrites a lowered graph. It promises the same results, and `sg.compare` holds it to that.

    A kernel that it adds, removes or gives other arguments needs a `meaning` for that test.
    """

    stage: ClassVar[Stage] = Stage.OPS
    after: ClassVar[tuple[str, ...]] = ()  # the names of passes of its stage that must run first
    optional: ClassVar[bool] = True  # whether the graph can run without it

    def rewrite(self, graph: LoweredGraph) -> str:
        """Edit `graph`. Returns a note for the history; empty if nothing changed."""
        raise NotImplementedError


MESH_PASSES: dict[str, MeshPass] = {}
LOWERED_PASSES: dict[str, LoweredPass] = {}
_M = TypeVar("_M", bound=MeshPass)
_L = TypeVar("_L", bound=LoweredPass)
_P = TypeVar("_P", MeshPass, LoweredPass)


def mesh_pass(kind: type[_M]) -> type[_M]:
    """Class decorator: run this pass for every program."""
    MESH_PASSES[kind.__name__] = kind()
    return kind


def lowered_pass(kind: type[_L]) -> type[_L]:
    """Class decorator: run this pass on every lowered graph."""
    LOWERED_PASSES[kind.__name__] = kind()
    return kind


def in_order(passes: Mapping[str, _P]) -> dict[str, _P]:
    """By stage, then by `after`, then by name: never by the order of imports."""
    needs = {name: passes[name].after for name in sorted(passes)}
    names = [name for name in graphlib.TopologicalSorter(needs).static_order() if name in passes]
    return {n: passes[n] for n in sorted(names, key=lambda n: getattr(passes[n], "stage", 0))}


def skipped_passes(given: Iterable[str] | None = None) -> frozenset[str]:
    """The `given` names, by default those that the environment lists."""
    names = os.environ.get(SWITCH, "").replace(",", " ").split() if given is None else list(given)
    optional = [name for name, each in in_order(LOWERED_PASSES).items() if each.optional]
    for name in names:
        if name not in optional:
            where = SWITCH if given is None else "skip"
            cause = f"{where} names {name!r}, which is not a pass that lowering can do without."
            choices = f"choose from: {', '.join(optional)}"
            raise StepgraphError(cause, suggest(name, optional, choices))
    return frozenset(names)
