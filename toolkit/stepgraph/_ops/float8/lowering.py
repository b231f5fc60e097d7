"""Moves float8's maxima, casts and transposes into the kernels that produce their values."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.nodes import operand
from stepgraph._ir.op import arguments
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import readers, strided_type
from stepgraph._ops.mlp import gate as gating

from . import MULTIPLE
from . import cuda as cuda  # it defines the kernels' ops

ours = torch.ops.stepgraph
LARGEST, CAST, GATE = ours.float8_largest.default, ours.float8_cast.default, ours.gate.default


@lowered_pass
class CastInGates(LoweredPass):
    """A gate whose result is read only in float8 writes it so, and never in 16 bits."""

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for call in graph.calls(GATE):
            result, *others = (item for item in call.users if item.users)
            given, passes = arguments(call), readers(result)
            if others or (given["cotangent"] and given["with_hidden"]):
                continue
            if all(
                each.target in (LARGEST, CAST)
                and not arguments(each)["activation"]
                and strided_type(operand(each)) == strided_type(result)
                for each in passes
            ):
                for each in passes:
                    each.args = *call.args[:4], *each.args[4:]
                count += 1
        return f"{count} gates write float8" if count else ""


@meaning(GATE)
def _gate(
    z: Tensor, cotangent: Tensor | None, activation: str, gate: int, with_hidden: bool
) -> tuple[Tensor, Tensor]:
    def wanted(is_wanted: bool, given: Tensor | None) -> Tensor:
        return _operand(z, given, activation, gate) if is_wanted else z.new_empty(0)

    return wanted(cotangent is not None, cotangent), wanted(with_hidden, None)


def _operand(x: Tensor, cotangent: Tensor | None, activation: str, gate: int) -> Tensor:
    if not activation:
        return x
    hidden, backward = torch.func.vjp(lambda z: gating.gated_activation(z, activation, gate), x)[:2]
    return hidden if cotangent is None else backward(cotangent)[0]


@meaning(LARGEST)
def _largest(x: Tensor, cotangent: Tensor | None, activation: str, gate: int) -> Tensor:
    return F.pad(_operand(x, cotangent, activation, gate).flatten(), (0, 1)).abs().amax()


@meaning(CAST)
def _cast(largest: Tensor, by_rows: bool, by_columns: bool, **given: Any) -> tuple[Tensor, ...]:
    """Nothing is rounded. It saturates, so that a wrong maximum shows."""
    x = _operand(*(given[name] for name in ("x", "cotangent", "activation", "gate")))
    x, absent = x.clamp(-largest, largest).contiguous(), x.new_empty(0)
    columns = F.pad(x.t(), (0, -len(x) % MULTIPLE)).contiguous()
    return x if by_rows else absent, columns if by_columns else absent, x.new_ones(())


@meaning(ours.float8_matmul.default)
def _matmul(left: Tensor, right: Tensor, bias: Tensor | None, low: Any, b: Any) -> Tensor:
    y = F.linear(left, right, bias)
    return y if low is None else y + F.linear(low, b)
