"""Experts on different ranks, each of which sees all the tokens of its group.

Expert e lives on rank e % ranks, where it has the number e // ranks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.parallel.collectives import all_gather, all_to_all
from stepgraph._ir.parallel.mesh import EXPERT, Mesh
from stepgraph._ir.parallel.placement import Shard


@op()
def gather_tokens(context: Context, x: Tensor) -> Any:
    """The rows of all the group's ranks, one rank after another."""
    return _Adjoints.apply(x, context.mesh, _gathered, _summed)


@op()
def reduce_tokens(context: Context, terms: Tensor) -> Any:
    """For this rank's tokens, the sum of what every rank has computed for them."""
    return _Adjoints.apply(terms, context.mesh, _summed, _gathered)


@op()
def own_choices(context: Context, choices: Tensor) -> Tensor:
    """By this rank's numbers. Those of other ranks' experts are dropped."""
    ranks, rank = context.mesh.size(EXPERT), context.mesh.rank(EXPERT)
    return (choices // ranks).where(choices % ranks == rank, -1)


@op()
def own_experts(context: Context, table: Tensor, block: int) -> Tensor:
    """This rank's part of a table that has `block` rows for each expert."""
    return Shard(0, block).part(table, context.mesh.rank(EXPERT), context.mesh.size(EXPERT))


class _Adjoints(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: Mesh, forward: Callable[..., Any], backward: Any) -> Any:
        ctx.mesh, ctx.adjoint = mesh, backward
        return forward(x, mesh)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(cotangent, ctx.mesh), None, None, None


def _gathered(x: Tensor, mesh: Mesh) -> Tensor:
    return all_gather(x, mesh, EXPERT).flatten(0, 1)


def _summed(terms: Tensor, mesh: Mesh) -> Tensor:
    """A reduce-scatter that adds in the ranks' order, and rounds once."""
    return all_to_all(terms.unflatten(0, (mesh.size(EXPERT), -1)), mesh, EXPERT).sum(0)
