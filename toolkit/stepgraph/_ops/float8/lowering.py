"""Moves float8's maxima, casts and transposes into the kernels that produce their values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.nodes import items
from stepgraph._ir.op import arguments, set_argument
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import readers, strided_type, with_aliases
from stepgraph._ops.linear import ACTIVATIONS
from stepgraph._ops.linear.lowering import ACTIVATION
from stepgraph._ops.mlp.gate import gated_activation
from stepgraph._ops.norm.cuda import keeps_normal
from stepgraph._ops.norm.lowering import NORM

from . import MULTIPLE
from .cuda import Source

aten, ours = torch.ops.aten, torch.ops.stepgraph
CAST = ours.float8_cast.default
GATE = ours.gate.default
_HALF, _NORMAL = 2, 5  # among a norm's results


@lowered_pass
class CastInProducers(LoweredPass):
    """What a gate, an activation or a norm gives only to float8 matmuls is computed inside their
    casts, and never written in 16 bits."""

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for result, source in _producers(graph) if graph.calls(CAST) else ():
            for each in readers(result):
                shape = [-1, strided_type(source.x).shape[-1]]
                x = graph.emit(each, aten.reshape.default, source.x, shape)
                each.args = x, *source[1:], *each.args[len(source) :]
            count += 1
        return f"{count} values are written only in float8" if count else ""


def _producers(graph: LoweredGraph) -> Iterator[tuple[Node, Any]]:
    """The values that are only cast, each with a Source of nodes that computes it."""
    source: Any = Source
    for call in graph.calls(GATE):
        z, cotangent, activation, gate, with_hidden = call.args
        result = items(call).get(0 if cotangent else 1)
        if result and _is_only_cast(result) and not (cotangent and with_hidden):
            yield result, source(z, None, None, activation, gate, cotangent)
    for call in filter(_is_only_cast, graph.calls(ACTIVATION)):
        yield call, source(call.args[0], None, *call.args[1:])
    for call in graph.calls(NORM):
        given, result = arguments(call), items(call).get(_HALF)
        carried = strided_type(given["residual"]).dtype
        if result and _is_only_cast(result) and keeps_normal(carried, given["narrow"]):
            set_argument(call, "half", False)
            set_argument(call, "keeps", True)  # which the backward reads anyway
            normal = graph.result(graph.retype(call), _NORMAL)
            yield result, source(normal, given["weight"], given["shift"])


def _is_only_cast(result: Node) -> bool:
    width = strided_type(result).shape[-1]
    has_rows = all(
        view.target is aten.reshape.default and strided_type(view).shape[-1] == width
        for view in with_aliases(result) - {result}
    )
    is_cast = {reader.target for reader in readers(result)} == {CAST}
    return has_rows and is_cast and not any(any(each.args[1:4]) for each in readers(result))


def _matrix(source: Source) -> Tensor:
    x, weight, shift, activation, gate, cotangent = source
    if gate is None:
        y = x * (1 if weight is None else weight) + (0 if shift is None else shift)
        return ACTIVATIONS[activation](y) if activation else y
    hidden, backward = torch.func.vjp(lambda z: gated_activation(z, activation, gate), x)[:2]
    return hidden if cotangent is None else backward(cotangent)[0]


@meaning(GATE)
def _gate(
    z: Tensor, cotangent: Tensor | None, activation: str, gate: int, with_hidden: bool
) -> tuple[Tensor, Tensor]:
    def result(is_wanted: bool, given: Tensor | None) -> Tensor:
        source = Source(z, None, None, activation, gate, given)
        return _matrix(source).contiguous() if is_wanted else z.new_empty(0)

    return result(cotangent is not None, cotangent), result(with_hidden, None)


@meaning(CAST)
def _cast(dtype: torch.dtype, by_rows: bool, by_columns: bool, **source: Any) -> tuple[Tensor, ...]:
    """Nothing is rounded."""
    x = _matrix(Source(**source)).contiguous()
    columns, absent = F.pad(x.t(), (0, -len(x) % MULTIPLE)).contiguous(), x.new_empty(0)
    return x if by_rows else absent, columns if by_columns else absent, x.new_ones(())


@meaning(ours.float8_matmul.default)
def _matmul(
    left: Tensor, right: Tensor, right_scale: Tensor, bias: Tensor | None, low: Any, b: Any
) -> Tensor:
    y = F.linear(left, right * right_scale, bias)  # only a weight's copy has a scale other than 1
    return y if low is None else y + F.linear(low, b)
