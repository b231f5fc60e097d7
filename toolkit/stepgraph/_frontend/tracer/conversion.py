"""Turns a trace into a program body."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._ir.body import Body, Table
from stepgraph._ir.nodes import Info, info, is_item, operand
from stepgraph._ir.op import op_name
from stepgraph._ir.ordering import ancestors
from stepgraph._ir.state.initializers import Missing
from stepgraph._ir.state.variables import Kind
from stepgraph._ir.verifier import verified
from stepgraph._mixtures.loops import Coordinate, PutBack
from stepgraph._mixtures.regroup import may_have_mixtures, regroup, regroup_loops
from stepgraph._rewrite.draft import Draft

from .dimensions import Dimensions
from .fingerprints import identity
from .ops import empty_selections
from .ops.idle_experts import never_all_idle
from .python.source import refusal
from .reached import bind_reached
from .recording import facts, is_leaf
from .state import Held, check_separate, taking_snapshots
from .tracing import Trace

Boundary = tuple[str, str, int]  # a module, "given" or "returned", and which of its calls


@dataclasses.dataclass(frozen=True)
class Converted:
    body: Body
    held: dict[str, Held]  # the real tensor behind each variable
    boundaries: dict[str, list[Boundary]]  # of the value at each site


def convert(trace: Trace, state: Sequence[Held], dimensions: Dimensions) -> Converted:
    """The body has a snapshot of the state."""
    needed = sorted(ancestors(trace.results().values()), key=lambda node: facts(node).position)
    read = [trace.state[node] for node in needed if node in trace.state]
    body = Body(feeds=dimensions.feed_types(), dims=dimensions.dims)
    names = _declare(body, state, read, trace)
    draft = Draft(body)
    nodes = {node: draft.placeholder(name) for name, node in trace.feeds.items()}
    nodes |= {n: draft.placeholder(names[trace.state[n]]) for n in needed if n in trace.state}

    def converted(argument: Any) -> Any:
        if isinstance(argument, complex):  # no literal, so a constant
            return draft.constant(torch.tensor(argument, dtype=torch.complex128))
        return nodes[argument] if isinstance(argument, Node) else dimensions.frozen(argument)

    position = -1
    for node in [node for node in needed if node not in nodes]:
        if is_leaf(node):
            nodes[node] = nodes[operand(node)]
            continue
        position += 1
        args, kwargs = map_aggregate((node.args, node.kwargs), converted)
        nodes[node] = draft.step.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        about, name = facts(node).info, op_name((operand(node) if is_item(node) else node).target)
        nodes[node].meta["info"] = dataclasses.replace(
            about, name=about.name or name, site=f"{name}_{position}"
        )
    for name, node in trace.outputs.items():
        draft.outputs[name] = nodes[node]
    for held, node in trace.writes.items():
        draft.assign(names[held], nodes[node], table=Table.WRITES)
    for flag, message in trace.checks.values():
        draft.check(nodes[flag], message)
    boundaries: dict[str, list[Boundary]] = {}
    calls = Counter[tuple[str, str]]()
    totals = Counter((path, side) for path, side, *_ in trace.boundaries)
    for path, side, at, counts in trace.boundaries:
        calls[path, side] += 1
        if path and side == "returned":
            about = info(nodes[at]) if at in nodes else Info()
            call = f"{path}#{calls[path, side]}" if totals[path, side] > 1 else path
            draft.body.modules[call] = about.site or about.name
            for dim, count in counts.items():
                site = info(nodes[count]).site if count in nodes else ""
                draft.body.modules[f"{call}[{dim}]"] = site
        if at in nodes and nodes[at].op != "placeholder":
            boundaries.setdefault(info(nodes[at]).site, []).append((path, side, calls[path, side]))
    body = verified(draft.body, in_place=True)
    kept = [put for put in trace.puts if nodes.keys() >= {*put[:3], *put.indices}]
    puts: Any = [map_arg(put, nodes.__getitem__) for put in kept]
    joins = {nodes[join] for join in trace.joins if join in nodes}
    if (asked := [mask for put in kept for mask in put.asked]) or joins:
        covers = [[nodes[mask] for mask in cover] for cover in never_all_idle(asked)]
        bind_reached(draft, joins, puts, covers)
        body = verified(draft.body, in_place=True)
    body = _regrouped(body, trace, nodes, puts)
    return Converted(body, {n: held for held, n in names.items()}, boundaries)


def _regrouped(
    body: Body, trace: Trace, nodes: Mapping[Node, Node], puts: Sequence[PutBack]
) -> Body:
    """With its mixtures of experts at sparse cost, and gates on the selections that are left."""
    coordinates = {
        nodes[index]: Coordinate(nodes[mask], dim)
        for index, (mask, dim) in trace.coordinates.items()
        if index in nodes
    }
    if len(puts) < 2 and not trace.counts and not may_have_mixtures(body):
        return body
    draft = Draft(body, take_graph=True)
    regroup_loops(draft, coordinates, puts)
    regroup(draft)
    empty_selections.gate(draft, trace, nodes)
    return verified(draft.body)


def _declare(body: Body, state: Sequence[Held], read: list[Held], trace: Trace) -> dict[Held, str]:
    """All parameters and buffers, and other tensors that the graph uses. Returns their names."""
    # An unread buffer that has no value, and that no file could give one, is of no use.
    registered = [
        h for h in state if h.kind is not Kind.CONSTANT and (h.keys or not h.tensor.is_meta)
    ]
    kept = dict.fromkeys([*registered, *read, *trace.writes])
    check_separate(kept, {held for held in kept if held.trainable or held in trace.writes})
    with taking_snapshots(kept):  # some may have come to light only in the trace
        values = {held: held.snapshot() for held in kept if not held.tensor.is_meta}
    names: dict[Held, str] = {}
    constants: dict[Hashable, str] = {}
    for held in kept:
        name, kind = held.name, held.kind
        if kind is Kind.CONSTANT and held in trace.writes:
            kind = Kind.BUFFER  # a plain attribute that the model writes
        elif kind is Kind.CONSTANT:
            name = constants.setdefault(identity(held), f"@constant{len(constants)}")
        if name in body.feeds:
            raise refusal(f"has state named {name!r}, like a feed", "rename the feed, with fn=", "")
        names[held] = name
        body.variables.setdefault(name, held.variable(name, kind))
        if held.tensor.is_meta:
            body.initializers[name] = Missing(name, bool(held.keys))
        elif name not in body.values:
            body.values[name] = values[held]
    return names
