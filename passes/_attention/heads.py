"""The ways in which models repeat the keys and values that several heads share."""

from __future__ import annotations

from torch.fx import Node

from stepgraph.ir import (
    Pattern,
    is_float,
    tensor_type,
    uncast,
)

_X, _any = Pattern.any("x"), Pattern.any
_REPEATED = Pattern("reshape", Pattern("expand", Pattern("unsqueeze", _X, 2)).named("copies"))
_INTERLEAVED = Pattern("repeat_interleave", _X, _any("times"), _any("dim"))


def unrepeated(heads: Node) -> Node:
    """The heads of which each is repeated here, for the queries that share it; or `heads`."""
    shape = tensor_type(heads).shape
    if parts := _REPEATED.match(uncast(heads)):
        copies = tensor_type(parts["copies"]).shape
        fits = len(copies) == 5 and copies[:2] == tensor_type(parts["x"]).shape[:2]
    elif parts := _INTERLEAVED.match(uncast(heads)):
        fits = isinstance(parts["times"], int) and parts["dim"] in (1, -3)
    if not (parts and fits and is_float(parts["x"])):
        return heads
    fewer = tensor_type(parts["x"]).shape
    return parts["x"] if (fewer[:1], fewer[2:]) == (shape[:1], shape[2:]) else heads
