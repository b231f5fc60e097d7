"""Joins torchrun's process group, picks the device, and makes a group for each mesh axis."""

from __future__ import annotations

import atexit
import dataclasses
import gc
import os
import secrets
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist

from stepgraph._ir.collectives import GROUPS
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.mesh import DATA, NODE, TENSOR, Mesh

from .store_barrier import SAME_CALLS, StoreBarrier
from .watchdog import Watchdog

DEFAULT_TIMEOUT = 600.0  # seconds


def start_process_group(
    device: torch.device, rendezvous: str, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """NCCL where each rank has a GPU to itself, else gloo. The rank comes from the environment."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    own_gpu = device.type == "cuda" and local <= torch.cuda.device_count()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group(
            "nccl" if own_gpu else "gloo",
            rendezvous,
            timedelta(seconds=timeout),
            world_size=int(os.environ["WORLD_SIZE"]),
            rank=int(os.environ["RANK"]),
        )
    except (KeyError, ValueError, RuntimeError) as error:
        raise StepgraphError(
            f"The {os.environ['WORLD_SIZE']} ranks of WORLD_SIZE could not be joined: {error}",
            "start the script with torchrun, and create the Executor on every rank",
        ) from error


class HoldsGraphs(Protocol):
    def _release(self) -> None:
        """Destroy the CUDA graphs that hold collectives."""


class World:
    """What this process keeps for as long as torch's default process group lives."""

    def __init__(self, device: torch.device, timeout: float | None, *, ours: bool) -> None:
        self.group = cast(Any, dist.group.WORLD)
        self._ours = ours
        self.ended = False
        self.users: weakref.WeakSet[HoldsGraphs] = weakref.WeakSet()
        self._process, self._device = os.getpid(), device
        self._host_groups: dict[str, Any] = {}
        GROUPS.clear()
        self.timeout: float = self.group._get_backend(device).options._timeout.total_seconds()
        self.set_timeout(timeout)
        # The store can outlive a job that torchrun restarts, so each job takes keys of its own.
        job = torch.tensor([secrets.randbits(62)], device=device)
        with explained("Executor()", None):
            dist.broadcast(job, 0)
        store = dist.PrefixStore(f"stepgraph/{int(job)}", self.group.get_group_store())
        self.barrier = StoreBarrier(store, dist.get_rank(), dist.get_world_size())
        self.watchdog = Watchdog(dist.get_rank(), device, self.barrier.whereabouts)
        # NCCL cannot shut down while a CUDA graph holds one of its collectives.
        # destroy_process_group has no hook, but calls `shutdown` on all in this table, the last
        # name first.
        dist.distributed_c10d._world.pg_names[self] = "~stepgraph"  # type: ignore[index, assignment]
        atexit.register(self._exit)

    def set_timeout(self, seconds: float | None) -> None:
        if seconds is not None:
            self.timeout = seconds
            for group in {self.group, *GROUPS.values(), *self._host_groups.values()}:
                group.set_timeout(timedelta(seconds=seconds))

    def mesh(self, axes: Mapping[str, int]) -> Mesh:
        mesh = _checked_mesh(axes, dist.get_world_size(), dist.get_rank())
        names = {axis: _group_name(mesh, axis) for axis in mesh.axes if mesh.size(axis) > 1}
        for axis, name in names.items():
            if name not in GROUPS:
                whole = mesh.size(axis) == mesh.world_size
                GROUPS[name] = self.group if whole else self._new_group(mesh, axis)
        return dataclasses.replace(mesh, groups=names)

    def host_group(self, mesh: Mesh, axis: str) -> Any:
        """A group along `axis` for CPU tensors, so that using it never waits for the GPU."""
        name = mesh.groups[axis]
        if "gloo" in dist.get_backend_config(GROUPS[name]):
            return GROUPS[name]
        if name not in self._host_groups:
            self._host_groups[name] = self._new_group(mesh, axis, "gloo")
        return self._host_groups[name]

    def shutdown(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the watchdog bounds this
        self.abort()

    def abort(self) -> None:
        global _world
        _world, self.ended = None, True
        atexit.unregister(self._exit)
        self.watchdog.forget()
        for user in list(self.users):
            user._release()
        GROUPS.clear()
        self._host_groups.clear()
        if self._device.type == "cuda":
            gc.collect()  # discarded executors may still hold graphs

    def _new_group(self, mesh: Mesh, axis: str, backend: str | None = None) -> Any:
        places = (dataclasses.replace(mesh, world_rank=rank) for rank in range(mesh.world_size))
        rows = [place.peers(axis) for place in places if place.rank(axis) == 0]
        return dist.new_subgroups_by_enumeration(rows, timedelta(seconds=self.timeout), backend)[0]

    def _exit(self) -> None:
        if os.getpid() != self._process:  # a fork, such as a data loader's worker
            return
        self.barrier.leave()
        if crash := getattr(sys, "last_traceback", None):
            # The peers may be stuck now, and an orderly end would wait for them.
            traceback.clear_frames(crash)
            groups = {self.group, *GROUPS.values()}
            self.shutdown()
            for group in groups:
                group.abort()
        elif self._ours:
            dist.destroy_process_group()
        else:
            self.shutdown()


_world: World | None = None


def join_world(device: torch.device, timeout: float | None = None) -> World | None:
    """The ranks that this process is one of, or None if it is alone. Collective."""
    global _world
    ours = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1
    # Ranks that are fed different sizes replay a CUDA graph while others launch the same
    # collectives directly. NCCL must then treat their buffers alike.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if ours:
        start_process_group(device, "env://", timeout or DEFAULT_TIMEOUT)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if f"{device.type}:" not in dist.get_backend_config():
        raise StepgraphError(
            f"The process group ({dist.get_backend()}) cannot carry tensors on {device}.",
            "run on the group's device, or let the Executor start the process group",
        )
    if _world is None:
        _world = World(device, timeout, ours=ours)
    else:
        _world.set_timeout(timeout)
    return _world


def join(axes: Mapping[str, int], device: torch.device) -> Mesh:
    """This process's place in the mesh. Collective."""
    world = join_world(device)
    return world.mesh(axes) if world else _checked_mesh(axes, 1, 0)


def can_be_captured(mesh: Mesh) -> bool:
    """Whether a CUDA graph can hold this mesh's collectives."""
    configs = (dist.get_backend_config(GROUPS[name]) for name in mesh.groups.values())
    return all("cuda:nccl" in config for config in configs)


@contextmanager
def explained(doing: str, barrier: StoreBarrier | None) -> Iterator[None]:
    """Turn the failure of a collective into an error that says what the other ranks are doing."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors.
        from_gloo = any(word in str(error) for word in ("gloo/", "Gloo", "pair closure"))
        if not (from_gloo or isinstance(error, dist.DistError)):
            raise
        cause = (
            f"Rank {dist.get_rank()} lost the other ranks in {doing}: one has died, or has not "
            f"made the same call within the timeout. {barrier.whereabouts() if barrier else ''}"
        )
        raise StepgraphError(cause.strip(), SAME_CALLS) from error


def _checked_mesh(axes: Mapping[str, int], ranks: int, rank: int) -> Mesh:
    mesh = Mesh(dict(axes), ranks, rank)
    for axis in sorted(axes, key=lambda axis: axis != TENSOR):
        size, available = axes[axis], ranks if axis == TENSOR else mesh.size(DATA)
        # Groups that shard the optimizer are an upper limit: fewer ranks make one smaller group.
        if available % size and not (axis == NODE and available < size):
            raise StepgraphError(
                f"The program's {axis} axis has size {size}, which does not divide "
                f"{available} ranks.",
                f"start a multiple of {size} ranks with torchrun, or change the size in the pass",
            )
    return mesh


def _group_name(mesh: Mesh, axis: str) -> str:
    """It is the same on all ranks and in every process, since compiled code holds it."""
    peers = mesh.peers(axis)
    return f"{len(peers)} ranks, {peers[1] - peers[0]} apart"
