"""One kind of run as CUDA graphs, with the calls between them that depend on a batch's shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.cuda import CUDAGraph
from torch.fx import Node

from stepgraph._compat.cuda import unowned
from stepgraph._compat.tensors import copy_all
from stepgraph._ir.context import Context
from stepgraph._ir.sizes import evaluate
from stepgraph._lowering.values import strided_type

from .capture import capture
from .executable import Executable, Piece


class Recorded(NamedTuple):
    """Apart from feeds, its tensors lie in the pool, which other graphs overwrite."""

    graph: CUDAGraph
    taken: list[Tensor]
    given: list[Tensor]


class Replay:
    """Making one runs nothing. Its graphs pass their values to each other in place."""

    def __init__(
        self,
        code: Executable,
        inputs: Mapping[str, Tensor],
        context: Context,
        pool: Any,
        stream: torch.cuda.Stream,
    ) -> None:
        self._code, self.recorded = code, dict[Piece, Recorded]()
        values = code.bound(inputs)
        for piece in code.pieces:
            if piece.is_captured:
                feeds = {n: torch.empty_like(values[n]) for n in piece.taken if n in values}
                record = functools.partial(self._record, piece, feeds, values, context)
                graph, (taken, given) = capture(record, pool, stream)
                self.recorded[piece] = Recorded(graph, taken, given)
            _forget(piece.dying, values)

    def _record(
        self, piece: Piece, feeds: dict[Node, Tensor], values: dict[Node, Any], context: Context
    ) -> tuple[list[Tensor], list[Tensor]]:
        values |= {n: feeds[n] if n in feeds else _room_for(n, context) for n in piece.taken}
        taken = [feeds[n] if n in feeds else unowned(values[n]) for n in piece.taken]
        self._code.run_nodes(piece.nodes, values, context)
        given = [values[node].resolve_conj().resolve_neg() for node in piece.given]
        # Their memory goes back to the pool, for other graphs, and stays there while these live.
        return taken, list(map(unowned, given))

    def run(
        self, inputs: Mapping[str, Tensor], context: Context, before_writing: Callable[[], None]
    ) -> list[Tensor]:
        code = self._code
        values = code.bound(inputs, code.read_outside)
        for piece in code.pieces:
            if not piece.is_captured:
                before_writing() if piece.writes else None
                code.run_nodes(piece.nodes, values, context)
                continue
            graph, taken, given = self.recorded[piece]
            own = [torch.empty_like(result) for result in given]  # may fail, so first
            copy_all(taken, [values[node] for node in piece.taken])
            _forget(piece.dying, values)
            before_writing() if piece.writes else None
            graph.replay()
            copy_all(own, given)
            values.update(zip(piece.given, own, strict=True))
        return code.owned(code.results(values, context), inputs, code.read_outside)


def _forget(nodes: list[Node], values: dict[Node, Any]) -> None:
    """Those that lie on the other side of a cut were never there."""
    for node in nodes:
        values.pop(node, None)


def _room_for(node: Node, context: Context) -> Tensor:
    type = strided_type(node)
    strides = [evaluate(stride, context.dims) for stride in type.strides]
    like = torch.empty_strided(type.shape_at(context.dims), strides, device="meta")
    return torch.empty_like(like, dtype=type.dtype, device=type.device)
