"""Holds a lowered graph to the budget that `FitMemory` has given its program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping

import torch
from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import Role, info, is_item, operand
from stepgraph._ir.sizes import Size
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.passes.rematerialize import recompute
from stepgraph._lowering.registry import (
    LOWERED_PASSES,
    LoweredPass,
    Stage,
    in_order,
    lowered_pass,
    skipped_passes,
)
from stepgraph._lowering.values import boundary, byte_text, is_barrier, producer
from stepgraph._lowering.verifier import interface, verify

from . import WORKSPACES, profile_of
from .choices import Plan, Planner
from .kernels import drop_unread_results, take_shortcuts

_ATTEMPTS, _MOST_DOUBLINGS = 4, 8
_MARGIN = 0.005  # a measured peak lies a little above the estimate


class OutOfMemory(StepgraphError, torch.OutOfMemoryError):
    """The state is usable. It is torch's error too, so code that retries on that one works."""


@lowered_pass
class MeetBudget(LoweredPass):
    """Run again in the backward what brings the peak within the budget in the least time.

    Later passes move the peak, so each plan is tried on a copy that they have finished.
    """

    stage = Stage.MEMORY
    after = ("ForgetTransients", "Rematerialize")

    def rewrite(self, graph: LoweredGraph) -> str:
        if not graph.budget:
            return ""
        budget, exact = graph.budget.nbytes, graph.context
        budget -= int(_MARGIN * max(budget - WORKSPACES, 0))
        finished, copies = graph.copy()
        _finish(finished)
        if _has_room(graph, finished, budget):
            return ""
        place = _places(graph, finished, copies)
        twins = take_shortcuts(graph)
        # Code for sizes that vary should serve somewhat larger ones too, if the budget allows.
        for dims in ({**exact.dims, **_rounded_up(graph)}, exact.dims):
            graph.context = finished.context = dataclasses.replace(exact, dims=dims)
            plan, peak = _best_plan(graph, Planner(graph, finished, place), twins, budget)
            if peak <= budget or dims == exact.dims:
                break
        graph.fakes.limits += [Size(f"{name} <= {dims[name]}") for name in graph.fakes.symbols]
        graph.context = exact
        _apply(graph, plan.again, twins)
        count = sum(not is_item(node) for node in plan.again)
        peaks = f"{byte_text(int(profile_of(finished).max()))} to {byte_text(peak)}"
        return f"{count} ops run again in about {1e3 * plan.seconds:.1f} ms; peak from {peaks}"


def check_budget(graph: LoweredGraph) -> None:
    """Before a finished graph runs. A budget is for a GPU; elsewhere it is only aimed at."""
    budget = graph.budget
    if not (budget and budget.binding and graph.context.device.type == "cuda"):
        return
    if (least := int(profile_of(graph).max())) > budget.nbytes:
        sizes = ", ".join(f"{name} = {size}" for name, size in graph.context.dims.items())
        raise OutOfMemory(
            f"FitMemory allows {byte_text(budget.nbytes)}, but the least that a step can take "
            f"is {byte_text(least)}{sizes and f' with {sizes}'}.",
            "feed smaller batches and merge their gradients, or raise the budget",
        )


def _finish(graph: LoweredGraph) -> None:
    passes, skipped, expected = in_order(LOWERED_PASSES), skipped_passes(), interface(graph)
    for name in list(passes)[list(passes).index(MeetBudget.__name__) + 1 :]:
        if name not in skipped and passes[name].rewrite(graph):
            graph.prune()
            graph.unpack_early()
            verify(graph, expected)


def _rounded_up(graph: LoweredGraph) -> dict[str, int]:
    """Each size that varies, by at most a quarter."""
    sizes = {name: graph.context.dims[name] for name in graph.fakes.symbols}
    units = {name: 1 << max(size.bit_length() - 3, 0) for name, size in sizes.items()}
    return {name: -(-size // units[name]) * units[name] for name, size in sizes.items()}


def _has_room(graph: LoweredGraph, finished: LoweredGraph, budget: int) -> bool:
    """Whether it fits as it is. If so, the graph is limited to sizes at which it still does."""
    sizes, fitting = _rounded_up(graph), None
    for doublings in range(_MOST_DOUBLINGS if sizes else 1):
        larger = {name: size << doublings for name, size in sizes.items()}
        finished.context = dataclasses.replace(graph.context, dims={**graph.context.dims, **larger})
        if profile_of(finished).max() > budget:
            break
        fitting = larger
    graph.fakes.limits += [Size(f"{name} <= {size}") for name, size in (fitting or {}).items()]
    return fitting is not None


def _places(
    graph: LoweredGraph, finished: LoweredGraph, copies: Mapping[Node, Node]
) -> Callable[[Node], int]:
    """A node that the finished graph lacks stands where the one before it does."""
    position = {node: index for index, node in enumerate(finished.nodes)}
    known = {node: position[copy] for node, copy in copies.items() if copy in position}

    def place(node: Node) -> int:
        while node not in known and node.op != "placeholder":
            node = node.prev
        return known.get(node, 0)

    return place


def _best_plan(
    graph: LoweredGraph, planner: Planner, twins: Mapping[Node, Node], budget: int
) -> tuple[Plan, int]:
    """With its true peak. The last resort does not depend on the budget, so a budget as large as
    the peak that a refusal names is met."""
    peaks: dict[frozenset[Node], int] = {}
    target = budget
    for attempt in range(_ATTEMPTS + 1):
        plan = planner.plan(target if attempt < _ATTEMPTS else 0)
        if plan.peak > target:
            plan = planner.plan(target := 0)
        if plan.again not in peaks:
            trial, copies = graph.copy()
            pairs = {copies[twin]: copies[result] for twin, result in twins.items()}
            _apply(trial, {copies[node] for node in plan.again}, pairs)
            _finish(trial)
            peaks[plan.again] = int(profile_of(trial).max())
        if peaks[plan.again] <= budget or not target:
            break
        target = plan.peak - (peaks[plan.again] - budget)
    return plan, peaks[plan.again]


def _apply(graph: LoweredGraph, again: Collection[Node], twins: Mapping[Node, Node]) -> None:
    """A shortcut serves only the backward, and only where it starts from a value that is kept."""
    again = set(again)
    for twin, result in reversed(list(twins.items())):
        if producer(result) in again and _start_of(twin, producer(result)) in again:
            twin.replace_all_uses_with(result)
            again |= {result} if twin in again else set()
    recompute(graph, again)
    if any(is_generated(node.target) for node in again):
        _part_the_backward(graph)
    for twin, result in reversed(list(twins.items())):
        twin.replace_all_uses_with(result)
    graph.prune()
    drop_unread_results(graph)
    graph.unpack_early()
    verify(graph, interface(graph))


def _part_the_backward(graph: LoweredGraph) -> None:
    """In one segment, Inductor could fuse an op that runs again with the maker of its input."""
    calls = (node for node in graph.nodes if node.op == "call_function" and not is_barrier(node))
    graph.emit(next(node for node in calls if info(node).role is Role.BACKWARD), boundary)


def _start_of(twin: Node, call: Node) -> Node:
    """The result of `call` that a shortcut is computed from."""
    while producer(twin) is not call:
        twin = operand(twin)
    return twin
