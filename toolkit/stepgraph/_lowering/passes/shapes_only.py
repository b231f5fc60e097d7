"""Autograd saves the input of a pool or a pad, though the backward reads only its shape."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.nodes import Role, info, operand
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import base, readers, strided_type

aten = torch.ops.aten
_POOLS = "avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d", "max_pool{}d_with_indices"
_PADS = "reflection_pad{}d", "replication_pad{}d"
_BACKWARDS = [
    getattr(aten, f"{name.format(dims)}_backward").default
    for names, ranks in ((_POOLS, (2, 3)), (_PADS, (1, 2, 3)))
    for name in names
    for dims in ranks
]
for _op in _BACKWARDS:  # some add in no fixed order, which would show in their own precision
    meaning(_op)(lambda _op=_op, **given: _op(*given.values()))


@lowered_pass
class KeepOnlyShapes(LoweredPass):
    """Give the backward of a pool or a pad an empty tensor in place of the forward's input."""

    def rewrite(self, graph: LoweredGraph) -> str:
        calls = [call for op in _BACKWARDS for call in graph.calls(op) if _would_gain(call)]
        for call in calls:
            like = strided_type(operand(call, 1))
            layout = list(like.shape), list(like.strides)
            options = {"dtype": like.dtype, "device": like.device}
            call.update_arg(1, graph.emit(call, aten.empty_strided.default, *layout, **options))
        return f"{len(calls)} pools and pads do not keep their inputs" if calls else ""


def _would_gain(call: Node) -> bool:
    """A library's kernel needs real room, so it had better read what is kept anyway."""
    source = base(operand(call, 1))
    late = (reader for reader in readers(source) if info(reader).role is Role.BACKWARD)
    is_kept = any(not (each.target in _BACKWARDS or is_generated(each.target)) for each in late)
    return source.op != "placeholder" and not is_kept
