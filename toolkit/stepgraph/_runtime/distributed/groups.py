"""Joins torchrun's process group, picks the device, and makes a group for each mesh axis."""

from __future__ import annotations

import atexit
import dataclasses
import gc
import math
import os
import secrets
import socket
import sys
import traceback
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph._compat.process_groups import end_before_the_groups, timeout_of
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.parallel.collectives import GROUPS
from stepgraph._ir.parallel.mesh import DATA, NODE, TENSOR, Mesh

from . import nccl_settings
from .store_barrier import SAME_CALLS, StoreBarrier
from .watchdog import Watchdog

DEFAULT_TIMEOUT = 600.0  # seconds
_HOSTS_TAG = 0x5767  # keeps our messages apart from the script's own


def start_process_group(
    device: torch.device, rendezvous: str, timeout: float = DEFAULT_TIMEOUT
) -> None:
    """NCCL where each rank has a GPU to itself, else gloo. The rank comes from the environment."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    limit = timedelta(seconds=timeout)
    try:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = next(dist.rendezvous(rendezvous, rank, ranks, timeout=limit))[0]
        store.set_timeout(limit)
        apart = device.type == "cuda" and all_differ(store, rank, ranks, _gpu_identity(device))
        store = dist.PrefixStore("default_pg", store)
        backend = "nccl" if apart else "gloo"
        dist.init_process_group(backend, timeout=limit, world_size=ranks, rank=rank, store=store)
    except (KeyError, ValueError, RuntimeError) as error:
        raise StepgraphError(
            f"The {os.environ['WORLD_SIZE']} ranks of WORLD_SIZE could not be joined: {error}",
            "start the script with torchrun, and create the Executor on every rank",
        ) from error


def all_differ(store: dist.Store, rank: int, ranks: int, own: str) -> bool:
    """Whether no two ranks give the same text. It leaves nothing in the store. Collective."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    *keys, readers = (f"stepgraph/{attempt}/{name}" for name in (*range(ranks), "readers"))
    store.set(keys[rank], own)
    distinct = set(store.multi_get(keys))
    if store.add(readers, 1) == ranks:
        for key in (*keys, readers):
            store.delete_key(key)
    return len(distinct) == ranks


def _gpu_identity(device: torch.device) -> str:
    """A count of GPUs would not tell, where each rank is shown only its own, as under Slurm."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
    return f"{host} {torch.cuda.get_device_properties(device).uuid}"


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
        GROUPS.clear()
        self.timeout = timeout_of(self.group, device)
        self._hosts = self.group
        self.set_timeout(timeout)
        # The store can outlive a job that torchrun restarts, so each job takes keys of its own.
        job = torch.tensor([secrets.randbits(62)], device=device)
        with explained("Executor()", None):
            dist.broadcast(job, 0)
        if "cpu:gloo" not in dist.get_backend_config():
            self._hosts = _gloo_group(self.timeout)
        store = dist.PrefixStore(f"stepgraph/{int(job)}", self.group.get_group_store())
        self.barrier = StoreBarrier(store, dist.get_rank(), dist.get_world_size())
        self.watchdog = Watchdog(dist.get_rank(), device, self.barrier.whereabouts)
        end_before_the_groups(self)  # NCCL cannot end while a CUDA graph holds its collectives
        atexit.register(self._exit)

    def set_timeout(self, seconds: float | None) -> None:
        if seconds is not None:
            self.timeout = seconds
            for group in {self.group, self._hosts, *GROUPS.values()}:
                group.set_timeout(timedelta(seconds=seconds))

    def mesh(self, axes: Mapping[str, int]) -> Mesh:
        mesh = _checked_mesh(axes, dist.get_world_size(), dist.get_rank())
        names = {axis: _group_name(mesh, axis) for axis in mesh.axes if mesh.size(axis) > 1}
        for axis, name in names.items():
            if name not in GROUPS:
                whole = mesh.size(axis) == mesh.world_size
                GROUPS[name] = self.group if whole else self._new_group(mesh, axis)
        if nccl_settings.MAY_BE_LATE and len(GROUPS) > 1 and "nccl" in dist.get_backend_config():
            warnings.warn(
                f"stepgraph was imported after the process group began, so NCCL may have missed "
                f"{nccl_settings.LAUNCH_ORDER}=1, without which the groups of several axes can "
                "deadlock. Import stepgraph first, or set that variable.",
                RuntimeWarning,
                stacklevel=2,
            )
        return dataclasses.replace(mesh, groups=names)

    def gather_on_hosts(self, peers: list[int], own: Tensor) -> Tensor:
        """The CPU tensors of these ranks, stacked. It never waits for the GPU.

        Bruck's algorithm takes log2(ranks) rounds, where gloo's own ring takes one for each rank.
        """
        count, place, rows = len(peers), peers.index(dist.get_rank()), own.unsqueeze(0)
        while (known := len(rows)) < count:
            sent = rows[: count - known]
            received = torch.empty_like(sent)
            sending = dist.isend(sent, peers[place - known], self._hosts, _HOSTS_TAG)
            receiving = dist.irecv(
                received, peers[(place + known) % count], self._hosts, _HOSTS_TAG
            )
            for work in (receiving, sending):
                cast(Any, work).wait(timedelta(seconds=self.timeout))
            rows = torch.cat([rows, received])
        return rows.roll(place, 0)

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
        if self._device.type == "cuda":
            gc.collect()  # discarded executors may still hold graphs

    def _new_group(self, mesh: Mesh, axis: str) -> Any:
        places = map(mesh.at, range(mesh.world_size))
        rows = [place.peers(axis) for place in places if place.rank(axis) == 0]
        return dist.new_subgroups_by_enumeration(rows, timedelta(seconds=self.timeout))[0]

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


def _gloo_group(timeout: float) -> Any:
    try:
        return dist.new_group(timeout=timedelta(seconds=timeout), backend="gloo")
    except RuntimeError as error:
        raise StepgraphError(
            f"The ranks' hosts could not connect through gloo, to agree on each run: {error}",
            "set GLOO_SOCKET_IFNAME to a network interface that joins the machines",
        ) from error


_world: World | None = None


def join_world(device: torch.device, timeout: float | None = None) -> World | None:
    """The ranks that this process is one of, or None if it is alone. Collective."""
    global _world
    ours = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1
    # NCCL may register a graph's buffers only if they lie alike on all ranks, whose sizes differ.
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


def imagined_mesh(axes: Mapping[str, int], ranks: int | None) -> Mesh:
    """The first rank's place among `ranks`, by default the fewest. It has no process groups."""
    if ranks is None:
        inner = (size for axis, size in axes.items() if axis not in (TENSOR, NODE))
        ranks = axes.get(TENSOR, 1) * math.lcm(*inner)
    if type(ranks) is not int or ranks < 1:
        raise StepgraphError(f"There cannot be ranks={ranks!r}.", "pass a whole number from 1")
    mesh = _checked_mesh(axes, ranks, 0)
    names = {axis: _group_name(mesh, axis) for axis in mesh.axes if mesh.size(axis) > 1}
    return dataclasses.replace(mesh, groups=names)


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
