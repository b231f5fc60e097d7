"""What direct ops will do. They are not traced, so each that communicates says so itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._ir.dispatch import apply, choose
from stepgraph._ir.nodes import operand, value_type
from stepgraph._ir.op import Op

from .graph import LoweredGraph
from .values import EXCHANGE

_F = TypeVar("_F", bound=Callable[..., "Preview"])
_PREVIEWS: dict[Op, Callable[..., Preview]] = {}
_EXCHANGES = {
    "sum": "all_reduce",
    "max": "all_reduce",
    "gather": "all_gather",
    "first": "broadcast",
}


@dataclass(frozen=True)
class Collective:
    kind: str  # as torch.distributed calls it
    what: str
    ranks: int

    def __str__(self) -> str:
        return f"{self.kind} of {self.what} among {self.ranks} ranks"


@dataclass(frozen=True)
class Preview:
    collectives: Sequence[Collective] = ()  # those among one rank are dropped
    result: Any = None  # stands for a result that is no tensor, in its readers' previews
    nbytes: int = 0  # that its result takes, beyond the state
    keeps_inputs: bool = False  # its result points at them
    kernel: str = ""


def preview(*ops: Op) -> Callable[[_F], _F]:
    """Decorator: the function gets those arguments that it names, with types for the tensors."""

    def register(function: _F) -> _F:
        _PREVIEWS.update(dict.fromkeys(ops, function))
        return function

    return register


def previews(graph: LoweredGraph) -> dict[Node, Preview]:
    """For each direct op and each collective, in order."""
    found: dict[Node, Preview] = {}

    def stand_in(node: Node) -> Any:
        return (node in found and found[node].result) or value_type(node)

    for node in graph.nodes:
        if node.target is EXCHANGE:
            _, kind, _, ranks = list[Any](node.args)
            what = str(value_type(operand(node)))
            found[node] = Preview([Collective(_EXCHANGES.get(kind, kind), what, ranks)])
        elif isinstance(op := node.target, Op):
            args, kwargs = map_arg((node.args, node.kwargs), stand_in)
            call = op.bind(graph.context, *args, **kwargs)
            told = apply(_PREVIEWS[op], call) if op in _PREVIEWS else Preview()
            kernel = str(choose(op.implementations, call)) if op.implementations else ""
            collectives = [each for each in told.collectives if each.ranks > 1]
            found[node] = dataclasses.replace(told, collectives=collectives, kernel=kernel)
    return found
