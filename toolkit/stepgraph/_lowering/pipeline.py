"""From a schedule to the graph that runs.

place      mesh passes on the program (placing.py), once for an executor
schedule   the ops that one kind of run needs, in order (schedule.py)
trace      each op's kernel is chosen, and its backward expanded (tracing.py)
passes     named rewrites of that graph, each verified (registry.py, passes/, and ops' folders)
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.state.variables import sizes_of
from stepgraph._rewrite.passes import NOTHING_TO_DO, collecting_once

from . import passes as passes  # importing them registers them
from .fakes import Fakes
from .gathers import Unit, member_views, sharded_members
from .graph import LoweredGraph
from .memory import budget as budget
from .registry import LOWERED_PASSES, SWITCH, in_order
from .schedule import Schedule
from .tracing import trace
from .verifier import interface, verify

# It is shown the graph after each pass that has changed it, with that pass's name.
Watcher = Callable[[str, LoweredGraph], None]


@collecting_once()
def expand(
    body: Body,
    schedule: Schedule,
    state: Mapping[str, Tensor],
    context: Context,
    symbols: Collection[str] = (),
) -> LoweredGraph:
    """The graph before any pass: for the context's sizes, and for other values of the `symbols`
    where it can be. Of the `state` it reads only the layouts."""
    fakes = Fakes(context.device, context.dims, symbols)
    graph = LoweredGraph(dataclasses.replace(context, kernels={}), fakes, list(schedule.fetches))
    graph.budget, graph.feeds = body.budget, body.feeds.keys()
    graph.counted = body.size_limits().keys()
    graph.state_bytes = sizes_of(state, body.buffers)
    names = dict.fromkeys(schedule.input_names)
    holders = {name: flat for name, flat in body.buffers.items() if names.keys() & flat.members}
    names |= dict.fromkeys(holders)
    # Sharded weights lie in what is gathered, which is an input too until ReadGatheredWeights.
    sharded, state = sharded_members(context, names), dict(state)
    for unit in dict.fromkeys(place.unit for place in sharded.values()):
        flat = holders.pop(unit.buffer, None)
        if flat and unit.member is None:
            holders[unit.name], state[unit.name] = flat, _room_for(unit, context)
    state |= member_views(sharded, lambda unit: _room_for(unit, context), context)
    types = {
        name: fakes.contiguous(body.feeds[name])
        if name in body.feeds
        else dataclasses.replace(fakes.type_of(state[name]), offset=0, device=context.device)
        for name in names | holders
    }
    trace(graph, schedule, types)
    inputs = graph.inputs
    graph.places = {
        inputs[member]: (inputs[name], int(state[member].storage_offset()))
        for name, flat in holders.items()
        for member in flat.members
        if member in inputs and state[member].is_contiguous()
    }
    return graph


def _room_for(unit: Unit, context: Context) -> Tensor:
    return torch.empty(unit.size, dtype=context.buffers[unit.buffer].dtype, device="meta")


@collecting_once()
def run_passes(
    graph: LoweredGraph, skip: Collection[str] = (), watcher: Watcher | None = None
) -> LoweredGraph:
    expected = interface(graph)
    for name, each in in_order(LOWERED_PASSES).items():
        if name in skip and each.optional:
            graph.history.append(f"{name}: skipped")
            continue
        try:
            if note := each.rewrite(graph):
                graph.prune()
                graph.unpack_early()
                verify(graph, expected)
        except StepgraphError as error:
            cause = f"The lowering pass {name} failed. {error.cause}"
            switch = f"; or set {SWITCH}={name}" if each.optional else ""
            raise StepgraphError(cause, error.fix + switch) from error
        graph.history.append(f"{name}: {note or NOTHING_TO_DO}")
        if note and watcher:
            watcher(name, graph)
    return graph
