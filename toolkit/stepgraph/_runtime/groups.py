"""Joins torchrun's process group, picks the device, and makes a group for each mesh axis."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

import torch
import torch.distributed as dist

from stepgraph._ir.collectives import GROUPS
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.mesh import TENSOR, Mesh


def choose_device(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        chosen = torch.device("meta")
    if chosen.type not in ("cpu", "cuda"):
        raise StepgraphError(f"stepgraph does not run on {device!r}.", "pass 'cpu' or 'cuda'")
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if not torch.cuda.is_available() or (chosen.index or 0) >= count:
        cause = f"device={device!r} was asked for, but torch sees {count} GPUs."
        raise StepgraphError(
            cause, "pass device='cpu', or check the driver and CUDA_VISIBLE_DEVICES"
        )
    if chosen.index is not None:
        return chosen
    local_rank = os.environ.get("LOCAL_RANK")
    return torch.device(
        "cuda", int(local_rank) % count if local_rank else torch.cuda.current_device()
    )


def start_process_group(device: torch.device, rendezvous: str) -> None:
    """NCCL where each rank has a GPU to itself, else gloo. The rank comes from the environment."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    own_gpu = device.type == "cuda" and local <= torch.cuda.device_count()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl" if own_gpu else "gloo", rendezvous, world_size=world, rank=rank)


def join(axes: Mapping[str, int], device: torch.device) -> Mesh:
    """This process's place in the mesh. Collective."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        start_process_group(device, "env://")
    world, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    tensor = axes.get(TENSOR, 1)
    for axis, size in axes.items():
        available = world if axis == TENSOR else world // tensor
        if available % size:
            raise StepgraphError(
                f"The program's {axis} axis has size {size}, which does not divide {available} ranks.",
                f"start a multiple of {size} ranks with torchrun, or change the size in the pass",
            )
    mesh = Mesh(dict(axes), world, rank)
    groups = {axis: _group(mesh, axis) for axis in mesh.axes if mesh.size(axis) > 1}
    return dataclasses.replace(mesh, groups=groups)


def can_be_captured(mesh: Mesh) -> bool:
    """Whether a CUDA graph can hold this mesh's collectives."""
    return all("nccl" in dist.get_backend(GROUPS[name]) for name in mesh.groups.values())


def _group(mesh: Mesh, axis: str) -> str:
    """The name of the group along `axis`. It is the same on all ranks, and in every process."""
    rows = {
        tuple(dataclasses.replace(mesh, world_rank=r).peers(axis)) for r in range(mesh.world_size)
    }
    first = min(rows)
    name = f"{len(first)} ranks, {first[1] - first[0]} apart"
    if GROUPS.get("default") is not dist.group.WORLD:  # the process group was made anew
        GROUPS.clear()
        GROUPS["default"] = dist.group.WORLD
    if name not in GROUPS:
        whole = len(rows) == 1
        GROUPS[name] = (
            dist.group.WORLD
            if whole
            else dist.new_subgroups_by_enumeration(sorted(map(list, rows)))[0]
        )
    return name
