"""Finds the first tensor that diverges, among all the values of a run.

Keeping every value would take more memory than training does. Each is kept as a sketch instead:
its elements, with fixed random signs, summed into a few bins. That preserves L2 distances roughly.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.builtin import grad
from stepgraph._ir.nodes import grad_parts, info, is_item, item_index, operand
from stepgraph._ir.op import op_name
from stepgraph._ir.ordering import reachable
from stepgraph._ir.state.variables import gradient_name
from stepgraph._rewrite.patterns import uncast

from .measures import UNMASKED, Stage
from .sites import shared_sites
from .tolerances import Finding, Test

_BINS = 32


@dataclass(frozen=True)
class Divergence:
    """The first tensor that differs: its name, and the op, module and source line that made it."""

    name: str
    op: str
    module: str
    source: str
    run: int

    def __str__(self) -> str:
        parts = [self.name, self.op and f"= {self.op}", self.module and f"in {self.module}"]
        parts += [self.source and f"({self.source})"]
        return " ".join(filter(None, parts)) + (
            f", run {self.run}" if self.run else ", at the start"
        )


@dataclass(frozen=True)
class _Sketch:
    shape: tuple[int, ...]
    bins: Tensor


class Sketches:
    """A watcher that keeps a sketch of each value of each run."""

    def __init__(self) -> None:
        self.by_run: dict[int, dict[Node, _Sketch]] = {}
        self.run = 0

    def __call__(self, node: Node, value: Any) -> None:
        if not isinstance(value, Tensor) or value.is_complex():
            return
        generator = torch.Generator(value.device).manual_seed(0)
        flat = value.reshape(-1).double()
        signs = torch.empty_like(flat, dtype=torch.int8).random_(2, generator=generator) * 2 - 1
        # Masks count as large numbers, and NaN as another, so that they are seen but hide little.
        signed = flat.clamp(-1e4, None).nan_to_num(3e4, 2e4) * signs
        bins = F.pad(signed, (0, -len(flat) % _BINS)).view(-1, _BINS).sum(0)
        self.by_run.setdefault(self.run, {})[node] = _Sketch(tuple(value.shape), bins)


def first_divergence(
    failures: Sequence[Finding], bodies: Sequence[Body], sketches: Sequence[Sketches], test: Test
) -> Divergence:
    """Walks back from the earliest failed results, as far as values that still agree.

    Without sketches, as on a compiled back end, it names the first of those results.
    """
    run, body = min(failure.run for failure in failures), bodies[0]
    failures = sorted(
        (f for f in failures if f.run == run), key=lambda f: list(Stage).index(f.stage)
    )
    results = _result_nodes(body, failures)
    agrees = _verdicts(bodies, [side.by_run.get(run, {}) for side in sketches], test)
    suspects = reachable(results.values(), lambda n: () if agrees.get(n) else n.all_input_nodes)
    first = next((n for n in body.graph.nodes if n in suspects and agrees.get(n) is False), None)
    if first is not None:
        names = {node: name for name, node in results.items()}
        return _described(names.get(first, info(first).name), first, run)
    name = _shown_name(failures[0])
    return _described(name, results.get(name), run)


def _shown_name(failure: Finding) -> str:
    raw = failure.stage is Stage.GRADIENT and "@" not in failure.name
    return gradient_name(failure.name) if raw else failure.name


def _result_nodes(body: Body, failures: Collection[Finding]) -> dict[str, Node]:
    state = {name: node for table in ASSIGNMENTS for name, node in body.table(table).items()}
    state |= {n: state[home.name] for n, home in body.homes().items() if home.name in state}
    tables = {Stage.START: {}, Stage.OUTPUT: body.table(Table.OUTPUTS)}
    tables[Stage.GRADIENT] = tables[Stage.OUTPUT] | body.table(Table.RAW)
    found = ((f, tables.get(f.stage, state).get(f.name.removesuffix(UNMASKED))) for f in failures)
    return {_shown_name(failure): node for failure, node in found if node is not None}


def _verdicts(
    bodies: Sequence[Body], sketches: Sequence[dict[Node, _Sketch]], test: Test
) -> dict[Node, bool]:
    """Whether each value of the candidate's agrees with the baseline's, where that has one."""
    if not sketches:
        return {}
    is_shared = shared_sites(bodies[0], bodies[1])
    others = [{_identity(node): sketch for node, sketch in side.items()} for side in sketches[1:]]
    nodes, rows = [], []
    for node, found in sketches[0].items():
        identity = _identity(node)
        partners = [side[identity] for side in others if identity in side]
        comparable = len(partners) == len(others) and all(p.shape == found.shape for p in partners)
        if comparable and all(site and is_shared(site) for site in identity):
            own, reference = partners[0].bins, partners[-1].bins
            nodes.append(node)
            rows.append(torch.stack([found.bins - reference, own - reference, reference]))
    norms = torch.stack(rows).norm(dim=-1).tolist() if rows else []
    return {
        node: error <= test.allowed_inside(own_error, size) and math.isfinite(error)
        for node, (error, own_error, size) in zip(nodes, norms, strict=True)
    }


def _identity(node: Node) -> tuple[str, ...]:
    """Sites that say which value this is. A gradient is known by its forward op and input."""
    if is_item(node) and operand(node).target is grad:
        forward, _, wrt = grad_parts(operand(node))
        return info(forward).site, info(uncast(wrt[item_index(node)])).site
    return (info(node).site,)


def _described(name: str, node: Node | None, run: int) -> Divergence:
    if node is None or node.op == "placeholder":
        return Divergence(name, "", _owner(name), "", run)
    maker = uncast(node) if uncast(node).op != "placeholder" else node
    maker = operand(maker) if is_item(maker) else maker
    op = (
        f"grad[{op_name(operand(maker).target)}]" if maker.target is grad else op_name(maker.target)
    )
    about = info(maker)
    return Divergence(name or op, op, about.module or _owner(name), about.source, run)


def _owner(name: str) -> str:
    """The module that holds the state `name`."""
    return name.partition("@")[0].rpartition(".")[0]
