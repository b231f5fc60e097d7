"""Fills a new executor's state, the same on every rank."""

from __future__ import annotations

import torch
import torch.distributed as dist

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.mesh import DATA, Mesh
from stepgraph._ir.variables import Kind

from .scope import Scope
from .storage import Storage


def check_ranks(body: Body, mesh: Mesh) -> None:
    if mesh.size(DATA) > 1 and body.trains() and not body.reduced:
        raise StepgraphError(
            f"The program trains on {mesh.size(DATA)} ranks without AllReduce, so they would drift apart.",
            "insert AllReduce() before the optimizer",
        )


def fill(body: Body, storage: Storage, scope: Scope) -> None:
    """Take what the scope has, and give the rest its initial value: rank 0's, on every rank."""
    lacking = scope._attach(storage)
    constants = [name for name, v in body.variables.items() if v.kind is Kind.CONSTANT]
    device, world = storage.context.device, storage.context.mesh.world_size
    for name in (*constants, *lacking):
        variable = body.variables[name]
        if name in body.values:
            value = body.values[name].to(device, variable.type.dtype, copy=world > 1)
            if world > 1:
                dist.broadcast(value, 0)
            storage.write(name, value)
        elif variable.source:
            storage.write(name, storage.read(variable.source))
        elif variable.fill:
            storage.write(
                name, torch.tensor(variable.fill, dtype=torch.float64).expand(variable.whole_shape)
            )
