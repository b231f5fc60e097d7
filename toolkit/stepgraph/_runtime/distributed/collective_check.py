"""Checks, before each run, that the ranks which compute it together were asked for the same run.

Their collectives carry no labels: after different feeds or fetches they would hang, or add up
values that have nothing to do with each other.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.mesh import EXPERT, TENSOR, Mesh
from stepgraph._ir.nodes import tensor_type
from stepgraph._ir.sizes import Dims, Size
from stepgraph._ops.moe.expert_parallel import send_tokens
from stepgraph._runtime.randomness import derived_seed

from .groups import World

_SAME_FEEDS = (
    "give the ranks of a tensor group the same feeds: choose the data, and seed what augments it, "
    "by exe.data_rank and exe.data_size, not by the process's rank"
)


class _Request(NamedTuple):
    """What one rank was asked to run."""

    rank: int
    fetch: list[str]
    capacities: list[int]
    shapes: dict[str, list[int]]
    checksums: dict[str, int]


class CollectiveCheck:
    """The hosts talk among themselves, and send two numbers each unless something differs."""

    def __init__(self, body: Body, mesh: Mesh, world: World | None) -> None:
        self._body, self._mesh, self._world = body, mesh, world
        self._axes = [axis for axis in (TENSOR, EXPERT) if axis in body.axes]
        for axis in self._axes:
            self._group(axis)  # all ranks must make it, and not all need ever run
        sent = body.graph.find_nodes(op="call_function", target=send_tokens)
        self._sizes = [s for node in sent for s in tensor_type(node).shape if isinstance(s, Size)]
        self._runs = 0

    def check(self, feeds: Mapping[str, Tensor], dims: Dims, fetch: Iterable[str]) -> None:
        """Collective among the tensor and expert ranks. If one raises, they all do."""
        if not self._axes:
            return
        own = _Request(
            self._mesh.world_rank,
            list(fetch),
            [size.evaluate(dims) for size in self._sizes],
            {name: list(feed.shape) for name, feed in feeds.items()},
            self._checksums(feeds),
        )
        digests = torch.tensor([derived_seed(own[1:3]), derived_seed(own[3:])], device="cpu")
        for axis in self._axes:
            parts = [torch.empty_like(digests) for _ in range(self._mesh.size(axis))]
            dist.all_gather(parts, digests, self._group(axis))
            digests = torch.stack(parts)
        of_runs, of_feeds = digests.view(-1, self._tensor_ranks, 2).unbind(-1)
        if (of_runs != of_runs[0, 0]).any() or (of_feeds != of_feeds[:, :1]).any():
            self._explain(own)
        self._runs += 1

    @property
    def _tensor_ranks(self) -> int:
        return self._body.axes.get(TENSOR, 1)

    def _group(self, axis: str) -> Any:
        assert self._world
        return self._world.host_group(self._mesh, axis)

    def _checksums(self, feeds: Mapping[str, Tensor]) -> dict[str, int]:
        """In runs 1, 2, 4, 8 and so on, since reading a feed may wait for the device."""
        if TENSOR not in self._axes or self._runs & (self._runs + 1):
            return {}
        found = {}
        for name, feed in feeds.items():
            if "@" not in name and feed.numel():  # sg.compare feeds each rank its own part
                values = torch.empty(feed.numel(), dtype=self._body.feeds[name].dtype, device="cpu")
                values.view(feed.shape).copy_(feed)
                found[name] = zlib.crc32(values.view(torch.uint8).numpy().data)
        return found

    def _explain(self, own: _Request) -> None:
        requests = [own]
        for axis in self._axes:
            parts: list[Any] = [None] * self._mesh.size(axis)
            dist.all_gather_object(parts, requests, self._group(axis))
            requests = [request for part in parts for request in part]
        for place, request in enumerate(requests):
            _check_feeds(requests[place - place % self._tensor_ranks], request)
        for request in requests:
            _check_run(requests[0], request)


def _check_feeds(a: _Request, b: _Request) -> None:
    ranks = f"Ranks {a.rank} and {b.rank} are in one tensor group"
    for name, shape in a.shapes.items():
        if shape != b.shapes[name]:
            cause = f"{ranks}, but their feeds {name!r} have shapes {shape} and {b.shapes[name]}."
            raise StepgraphError(cause, _SAME_FEEDS)
    for name, checksum in a.checksums.items():
        if checksum != b.checksums[name]:
            raise StepgraphError(f"{ranks}, but their feeds {name!r} differ.", _SAME_FEEDS)


def _check_run(a: _Request, b: _Request) -> None:
    if a.fetch != b.fetch:
        raise StepgraphError(
            f"Ranks {a.rank} and {b.rank} compute each run together, but they fetch {a.fetch} "
            f"and {b.fetch}.",
            "fetch the same outputs and gradients, in the same order, on all ranks",
        )
    if a.capacities != b.capacities:
        raise StepgraphError(
            f"The experts' capacities are {a.capacities} on rank {a.rank}, but {b.capacities} on "
            f"rank {b.rank}.",
            "under ExpertParallel, give all ranks batches of one size: pad the shorter ones",
        )
