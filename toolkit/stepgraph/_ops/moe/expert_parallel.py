"""The all-to-all that takes tokens to the ranks of their experts, and the answers back.

Expert e lives on rank e % ranks. Before `send_tokens`, matrix e of a buffer holds this rank's
tokens for expert e. After it, matrix e holds the tokens of rank e % ranks for this rank's expert
number e // ranks. That exchange is its own inverse, and so also its own backward.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.parallel.collectives import all_to_all
from stepgraph._ir.parallel.mesh import EXPERT, Mesh


@op()
def send_tokens(context: Context, buffer: Tensor) -> Any:
    return _Exchange.apply(buffer, context.mesh)


@op()
def return_tokens(context: Context, buffer: Tensor) -> Any:
    return _Exchange.apply(buffer, context.mesh)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, mesh: Mesh) -> Tensor:
        ctx.mesh = mesh
        return _exchanged(buffer, mesh)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _exchanged(cotangent, ctx.mesh), None


def _exchanged(buffer: Tensor, mesh: Mesh) -> Tensor:
    by_rank = buffer.unflatten(0, (-1, mesh.size(EXPERT))).transpose(0, 1)
    return all_to_all(by_rank.contiguous(), mesh, EXPERT).transpose(0, 1).flatten(0, 1)
