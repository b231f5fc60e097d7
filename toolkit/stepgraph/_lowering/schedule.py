"""Which of a program's nodes one kind of run needs, and in which order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from torch.fx import Node

from stepgraph._ir.body import SKIP, Body, Table, in_update
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import Role, describe, info, is_item, operand
from stepgraph._ir.op import Op
from stepgraph._ir.ordering import ancestors, reachable


class Blocks(Enum):
    STEP = "step"
    BOTH = "step and update"
    UPDATE = "update"  # a flush


@dataclass(frozen=True)
class Write:
    name: str
    value: Node
    # For a write that a skip turns off: what the variable then holds. None means what it held.
    guarded: bool = False
    otherwise: Node | None = None


@dataclass(frozen=True, eq=False)
class Schedule:
    blocks: Blocks
    inputs: dict[Node, str]  # nodes whose values are feeds or state
    nodes: list[Node]  # the nodes to run
    fetches: dict[str, Node]
    writes: list[Write]
    skipped: Node | None
    overwritten: dict[Node, list[str]]  # for a direct op, the flat buffers that it leaves assigned

    @property
    def input_names(self) -> list[str]:
        """The feeds and state that the run reads or assigns."""
        return list(dict.fromkeys([*self.inputs.values(), *(write.name for write in self.writes)]))

    @property
    def results(self) -> list[Node]:
        """The nodes whose values are needed when the last node has run."""
        written = (n for write in self.writes for n in (write.value, write.otherwise))
        return [n for n in (*self.fetches.values(), *written, self.skipped) if n is not None]


def make_schedule(body: Body, blocks: Blocks, fetch: Sequence[str], *, overlap: bool) -> Schedule:
    """With `overlap`, transfers start as soon as their inputs exist, during the backward."""
    outputs, every_run = body.table(Table.OUTPUTS), body.table(Table.WRITES)
    inputs = {node: name for name, node in body.placeholders().items()}
    writes: dict[str, Write] = {}
    if blocks is Blocks.UPDATE:  # what the step wrote is in the state by now
        inputs |= {node: name for name, node in every_run.items()}
    else:
        writes = {name: Write(name, node) for name, node in every_run.items()}
    roots = [*(outputs[name] for name in fetch), *(write.value for write in writes.values())]
    if blocks is not Blocks.STEP:
        for name, node in body.table(Table.UPDATES).items():
            writes[name] = Write(name, node, True, writes[name].value if name in writes else None)
        writes |= {name: Write(name, node) for name, node in body.table(Table.ALWAYS).items()}
    skipped = body.table(Table.SIGNALS)[SKIP] if any(w.guarded for w in writes.values()) else None
    roots += [write.value for write in writes.values()] + ([skipped] if skipped else [])
    needed = reachable(roots, lambda node: () if node in inputs else node.all_input_nodes)
    nodes = [node for node in body.graph.nodes if node in needed and node not in inputs]
    inputs = {node: name for node, name in inputs.items() if node in needed}
    if blocks is Blocks.UPDATE:
        _check_flushable(body, nodes, inputs)
    overwritten: dict[Node, list[str]] = {}
    for name in writes.keys() & body.buffers.keys():
        value = writes[name].value
        overwritten.setdefault(operand(value) if is_item(value) else value, []).append(name)
    return Schedule(
        blocks,
        inputs,
        _transfers_early(nodes) if overlap else nodes,
        {name: outputs[name] for name in fetch},
        [write for write in writes.values() if write.name not in body.buffers],  # done in place
        skipped,
        overwritten,
    )


def _check_flushable(body: Body, nodes: list[Node], inputs: dict[Node, str]) -> None:
    fed = [node for node, name in inputs.items() if name in body.feeds]
    if fed:
        culprit = next((node for node in reversed(nodes) if not in_update(node)), fed[0])
        raise StepgraphError(
            f"The update reads {describe(culprit)} of the current run, so it cannot run alone.",
            "finish the merge window with runs instead of flush(), or keep that value in state",
        )


def _transfers_early(nodes: list[Node]) -> list[Node]:
    """Move each transfer, and the gradient work that it needs, to just after its last input."""
    transfers = [node for node in nodes if isinstance(node.target, Op) and node.target.overlaps]
    scheduled = set(nodes)
    movable = {
        node
        for node in ancestors(transfers) & scheduled
        if info(node).role in (Role.GRADIENT, Role.UPDATE)
    }
    waiting = Counter({n: sum(i in scheduled for i in n.all_input_nodes) for n in movable})
    position = {node: index for index, node in enumerate(nodes)}
    order: list[Node] = []
    free = [node for node in nodes if node in movable and not waiting[node]]
    for start in (*free, *(node for node in nodes if node not in movable)):
        ready = [start]
        while ready:
            order.append(ready.pop())
            waiting.subtract(user for user in order[-1].users if user in movable)
            unblocked = (u for u in order[-1].users if u in movable and not waiting[u])
            ready += sorted(unblocked, key=position.__getitem__, reverse=True)
    return order
