"""Collectives along a mesh axis, for use inside op definitions. Each is free on one rank.

They all go through one torch op, `exchange`, so a trace records them without communicating and
the compiled back end can cut there. None is differentiable by itself.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .mesh import Mesh

GROUPS: dict[str, dist.ProcessGroup] = {}  # by the names in Mesh.groups; the runtime fills it


def process_group(mesh: Mesh, axis: str) -> dist.ProcessGroup:
    return GROUPS[mesh.groups[axis]]


def all_reduce(x: Tensor, mesh: Mesh, axis: str | None, reduction: str = "sum") -> Tensor:
    """The "sum" or "max" of the ranks' tensors."""
    return _along(x, mesh, axis, reduction)


def all_gather(x: Tensor, mesh: Mesh, axis: str | None) -> Tensor:
    """The ranks' tensors, stacked along a new first dimension."""
    return x.unsqueeze(0) if mesh.size(axis) == 1 else _along(x, mesh, axis, "gather")


def broadcast(x: Tensor, mesh: Mesh, axis: str | None) -> Tensor:
    """The first rank's tensor."""
    return _along(x, mesh, axis, "first")


def all_to_all(x: Tensor, mesh: Mesh, axis: str | None) -> Tensor:
    """Part i of the first dimension goes to rank i; the result holds the parts by sender."""
    return _along(x, mesh, axis, "all_to_all")


def _along(x: Tensor, mesh: Mesh, axis: str | None, kind: str) -> Tensor:
    if axis is None or mesh.size(axis) == 1:
        return x
    result: Tensor = exchange(x, kind, mesh.groups[axis], mesh.size(axis))
    return result


@torch.library.custom_op("stepgraph::exchange", mutates_args=())
def exchange(x: Tensor, kind: str, group: str, ranks: int) -> Tensor:
    result = _exchanged(x, kind, group, ranks)
    if kind == "gather":
        dist.all_gather(list(result.unbind()), x.contiguous(), group=GROUPS[group])
    elif kind == "first":
        if result.numel():  # as bytes, since NCCL lacks some dtypes
            raw = result.copy_(x).view(-1).view(torch.uint8)
            dist.broadcast(raw, group=GROUPS[group], group_src=0)
    elif kind == "all_to_all":
        dist.all_to_all_single(result, x.contiguous(), group=GROUPS[group])
    else:
        reduction = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}[kind]
        dist.all_reduce(result.copy_(x), reduction, group=GROUPS[group])
    return result


@exchange.register_fake
def _exchanged(x: Tensor, kind: str, group: str, ranks: int) -> Tensor:
    return x.new_empty((ranks, *x.shape) if kind == "gather" else x.shape)


# Newer releases of torch renamed these two, and warn about the old names.
reduce_scatter_into: Any = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)
all_gather_into: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
