"""The ops that Recompute puts between a region's kept values and its second run."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.op import Draws, op
from stepgraph._ir.types import TensorType


@op(direct=True, infer=lambda cotangent: TensorType(torch.bool, (0,)))
def backward_reached(cotangent: Tensor) -> Tensor:
    """An empty token. Compiled code is cut here, so it cannot hoist or merge what follows."""
    return cotangent.new_empty(0, dtype=torch.bool)


backward_reached.on_members(lambda context, cotangent: backward_reached(cotangent))


@op(infer=lambda value, token: value)
def after(value: Tensor, token: Tensor) -> Tensor:
    """`value` itself. No pass can take an op on it for the same op in the forward."""
    return value


# It draws nothing, but whatever switches dropout off must switch this off too.
@op(dropout="p", draws=Draws("dropout", replayed=True))
def replay_dropout(x: Tensor, mask: Tensor, p: float) -> Tensor:
    """The result of the dropout that drew `mask`."""
    return x * mask * (1 / (1 - p) if p < 1 else 0.0)
