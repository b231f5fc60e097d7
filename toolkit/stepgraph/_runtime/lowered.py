"""`sg.lower`: what will really run."""

from __future__ import annotations

import dataclasses
import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from stepgraph._ir.body import Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, a_kind, suggest
from stepgraph._ir.evaluation import plain_torch
from stepgraph._ir.nodes import is_computation
from stepgraph._ir.op import op_name
from stepgraph._ir.parallel.mesh import DATA
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.passes.rematerialize import saved_bytes
from stepgraph._lowering.pipeline import expand, run_passes
from stepgraph._lowering.placing import place
from stepgraph._lowering.previews import previews
from stepgraph._lowering.printer import lowered_text
from stepgraph._lowering.registry import skipped_passes
from stepgraph._lowering.schedule import Blocks, make_schedule
from stepgraph._lowering.values import boundary
from stepgraph._rewrite.program import Program

from .devices import choose_device
from .distributed.groups import imagined_mesh
from .feeds import checked_feeds
from .sizing import initial_sizes
from .storage import state_layouts


class Lowered:
    """One run of a program on a device, with the backward's own ops and each op's kernel.

    Example:
        >>> sg.lower(forward.apply(P.Backward(), P.Sgd(0.1))).op_counts()["gelu_backward"]
        1
    """

    def __init__(self, graph: LoweredGraph) -> None:
        self._graph = graph

    @property
    def history(self) -> tuple[str, ...]:
        """A line for each pass of the lowering: its name, and what it did."""
        return tuple(self._graph.history)

    @property
    def kernels(self) -> Mapping[str, str]:
        """For each fused op, the implementations that serve it, and why others do not."""
        direct = previews(self._graph).items()
        chosen = {op_name(node.target): told.kernel for node, told in direct if told.kernel}
        return self._graph.context.kernels | chosen

    @property
    def collectives(self) -> tuple[str, ...]:
        """Each transfer between ranks, in order: `reduce_scatter of f32[4096] among 8 ranks`."""
        direct = previews(self._graph).values()
        return tuple(str(collective) for told in direct for collective in told.collectives)

    @property
    def saved_bytes(self) -> int:
        """The size of the values that the forward computes and the backward reads."""
        return saved_bytes(self._graph)

    def op_counts(self) -> Counter[str]:
        calls = filter(is_computation, self._graph.nodes)
        return Counter(op_name(node.target) for node in calls if node.target is not boundary)

    def __str__(self) -> str:
        return lowered_text(self._graph)

    def __repr__(self) -> str:
        return f"<Lowered: {self.op_counts().total()} ops for {self._graph.context.device}>"


def lower(
    program: Program,
    feed: Mapping[str, Any] | None = None,
    *,
    device: torch.device | str | None = None,
    fetch: Sequence[str] | None = None,
    ranks: int | None = None,
    update: bool = True,
    skip: Iterable[str] | None = None,
    show: Literal["program", "diff"] | None = None,
) -> Lowered:
    """Show what the compiled back end really runs. Nothing is run, compiled or allocated.

    Args:
        program: Any program.
        feed: A batch whose sizes are used; by default the example.
        device: As for Executor. It must be present, since the choice of kernels depends on it.
        fetch: As for `Executor.run`.
        ranks: Lower for the first of so many ranks; by default the fewest that the program needs.
            None is started.
        update: False gives a run that only merges its gradients.
        skip: Names of lowered passes to leave out; by default those in `STEPGRAPH_SKIP_PASSES`.
        show: "program" prints the graph after each pass that changes it, and "diff" the changes.

    Example:
        >>> sg.lower(program, ranks=2).collectives[0].split()[0]
        'all_reduce'
    """
    if not isinstance(program, Program):
        cause = f"lower takes a Program, not {a_kind(program)}."
        raise StepgraphError(cause, "make one with sg.export(model, inputs)")
    if show not in (None, "program", "diff"):
        raise StepgraphError(f"lower cannot show {show!r}.", "pass 'program' or 'diff'")
    skipped, body = skipped_passes(None if skip is None else _names(skip)), program._body
    if feed is None and body.example.keys() == body.feeds.keys():
        feed = body.example  # `body.dims` has 2 for a size of 1
    dims = body.dims if feed is None else checked_feeds(body, feed)[1]
    mesh = imagined_mesh(body.axes, ranks)
    context = Context(
        choose_device(device), dims, mesh, body.variables, body.buffers, guards_indices=True
    )
    body, placed = place(body, context)
    context = dataclasses.replace(context, variables=body.variables, buffers=body.buffers)
    blocks = Blocks.BOTH if update else Blocks.STEP
    schedule = make_schedule(body, blocks, _outputs(body, fetch), overlap=mesh.size(DATA) > 1)
    context = dataclasses.replace(context, dims={**dims, **initial_sizes(body, schedule, feed)})
    with plain_torch(context.device):
        graph = expand(body, schedule, state_layouts(body, context), context)
        graph.history[:0] = placed
        return Lowered(run_passes(graph, skipped, show and _Dump(graph, show)))


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _outputs(body: Body, fetch: Sequence[str] | None) -> list[str]:
    outputs = body.table(Table.OUTPUTS)
    for name in (names := body.default_fetch() if fetch is None else _names(fetch)):
        if not (isinstance(name, str) and name in outputs):
            raise StepgraphError(f"The program has no output {name!r}.", suggest(name, outputs))
    return sorted(set(names))


class _Dump:
    def __init__(self, graph: LoweredGraph, show: str) -> None:
        self._as_diff, self._text = show == "diff", lowered_text(graph)
        if not self._as_diff:
            print(f"=== traced\n{self._text}", flush=True)

    def __call__(self, name: str, graph: LoweredGraph) -> None:
        before, self._text = self._text, lowered_text(graph)
        pair = before.splitlines(), self._text.splitlines()
        diff = difflib.unified_diff(*pair, "before", "after", n=2, lineterm="")
        text = "\n".join(diff) if self._as_diff else self._text
        print(f"=== {graph.history[-1]}\n{text}", flush=True)
