"""The last step of a bias's or a norm's gradient: adding the partial sums that a kernel left."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.nodes import Info, Role, is_item
from stepgraph._ir.ordering import reachable
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph, Origin
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import is_alias

from .kernels import DTYPE_CODES, address, dense, extension, stream

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def column_sums(partials: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """`partials` holds rows of that width, in fp32, in any shape."""
    sums: Tensor = _finish([partials], [width], [DTYPE_CODES[dtype]])[0]
    return sums


@torch.library.custom_op("stepgraph::column_sums", mutates_args=())
def _finish(
    partials: Sequence[Tensor], widths: Sequence[int], dtypes: Sequence[int]
) -> list[Tensor]:
    """It takes many, because FinishSumsTogether joins its calls into one."""
    held, results, native = (
        list(map(dense, partials)),
        _results(partials, widths, dtypes),
        extension(),
    )
    native.finish_column_sums(
        [
            native.ColumnSums(address(x), address(sums), x.numel() // len(sums), len(sums), dtype)
            for x, sums, dtype in zip(held, results, dtypes, strict=True)
        ],
        stream(held[0].device),
    )
    return results


@_finish.register_fake
def _results(
    partials: Sequence[Tensor], widths: Sequence[int], dtypes: Sequence[int]
) -> list[Tensor]:
    shapes = zip(widths, dtypes, strict=True)
    return [partials[0].new_empty(width, dtype=_DTYPES[dtype]) for width, dtype in shapes]


_FINISH = torch.ops.stepgraph.column_sums.default


@meaning(_FINISH)
def _summed(partials: Sequence[Tensor], widths: Sequence[int]) -> list[Tensor]:
    return [x.reshape(-1, width).sum(0) for x, width in zip(partials, widths, strict=True)]


@lowered_pass
class FinishSumsTogether(LoweredPass):
    """One launch, at a segment's end, finishes the column sums that it only casts or hands on."""

    stage = Stage.LAUNCHES

    def rewrite(self, graph: LoweredGraph) -> str:
        count = launches = 0
        for segment in graph.segments():
            late, end = _handed_on(segment), segment[-1].next
            if len(late) < 2:
                continue
            columns = zip(*(typing.cast(list[list[Any]], call.args) for call in late), strict=True)
            together = graph.emit(end, _FINISH, *([x for (x,) in column] for column in columns))
            together.meta.update(info=Info(Role.BACKWARD), origin=Origin("column_sums"))
            for index, (call, readers) in enumerate(late.items()):
                for item in list(call.users):
                    item.args = (together, index)
                for reader in sorted(readers):
                    end.prepend(reader)
            count, launches = count + len(late), launches + 1
        return f"{count} column sums take {launches} launches" if count else ""


def _handed_on(segment: Sequence[Node]) -> dict[Node, set[Node]]:
    """The calls that the segment does not compute with, each with what follows it there."""
    inside, cast = set(segment), torch.ops.aten._to_copy.default
    calls = (node for node in segment if node.target is _FINISH)
    found = {c: reachable([c], lambda n: inside.intersection(n.users)) - {c} for c in calls}
    return {
        call: readers
        for call, readers in found.items()
        if all(is_item(n) or is_alias(n) or n.target is cast for n in readers)
    }
