"""Checks, before each run, that the ranks which compute it together were asked for the same run.

Their collectives carry no labels: after different feeds, fetches or assignments they would hang,
or add up values that have nothing to do with each other. The hosts talk among themselves while the
devices work on earlier runs, and send a few numbers each unless something differs.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import tensor_type
from stepgraph._ir.parallel.mesh import EXPERT, TENSOR, WORLD, Mesh
from stepgraph._ir.sizes import Dims, Size
from stepgraph._lowering.schedule import Blocks, Schedule
from stepgraph._ops.experts.parallel import gather_tokens
from stepgraph._ops.moe.expert_parallel import send_tokens
from stepgraph._ops.parallel.varying import joins_data_ranks
from stepgraph._runtime.randomness import derived_seed
from stepgraph._runtime.scope import Scope

from .checksums import checksum
from .groups import World

_SAME_FEEDS = (
    "give the ranks of a tensor group the same feeds: choose the data, and seed what augments it, "
    "by exe.data_rank and exe.data_size, not by the process's rank"
)


@dataclass
class _Request:
    """What one rank was asked to do."""

    rank: int
    failure: Sequence[str] = ()  # the cause and the fix of an error that it has to raise
    assigned: dict[str, int] = field(default_factory=dict)  # the checksum of each value
    fetch: list[str] = field(default_factory=list)
    capacities: list[int] = field(default_factory=list)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)

    def digests(self) -> list[int]:
        """Of what all ranks must share, what a model's ranks must, and what a tensor group must."""
        assigned = sorted(self.assigned.items())
        parts = assigned, (self.fetch, self.capacities), (self.shapes, self.checksums)
        return list(map(derived_seed, parts))


class CollectiveCheck:
    """It also raises the scope's deferred errors, on all the ranks that depend on each other."""

    def __init__(self, body: Body, mesh: Mesh, world: World | None, scope: Scope) -> None:
        self._body, self._mesh, self._world, self._scope = body, mesh, world, scope
        self._trains = bool(world) and body.trains()
        model_axes = [axis for axis in (TENSOR, EXPERT) if axis in body.axes]
        model_axes = [WORLD] if body.gathers_weights() else model_axes
        self._everyone, self._model_ranks = mesh.peers(WORLD), mesh.peers(*model_axes)
        # For each rank, the first of those that it must share each of its digests with.
        places, tensor_axis = map(mesh.at, self._everyone), body.axes.keys() & {TENSOR}
        self._firsts = [(0, at.peers(*model_axes)[0], at.peers(*tensor_axis)[0]) for at in places]
        self._peers: dict[Schedule, list[int]] = {}
        self._counted = list(body.size_limits())
        sent = [node for node in body.graph.nodes if node.target in (send_tokens, gather_tokens)]
        self._sizes = [s for node in sent for s in tensor_type(node).shape if isinstance(s, Size)]

    def before_run(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Dims,
        counted: Mapping[str, int],
        fetch: Sequence[str],
        kind_of_graph: Callable[[Schedule, Dims], object] | None,
    ) -> tuple[tuple[int, ...] | None, Dims]:
        """Collective among the ranks of the run's collectives. If one raises, they all do.

        Returns a digest of each such rank's `kind_of_graph`, or None unless each of them has one;
        and the run's sizes. Each of the `counted` ones, whose limits are in `dims`, becomes the
        largest among those ranks: they wait for the slowest anyway, and so need few CUDA graphs.
        """
        peers = self._peers_of(schedule)
        # Were a rank to stop by itself, the others would wait for it in their next update.
        may_stop = peers is self._everyone or not self._trains
        failure = self._scope._checks.take_failure() if may_stop else None
        if len(peers) == 1:
            if failure:
                raise failure
            return (), {**dims, **counted}
        own = self._request(failure)
        own.fetch = list(fetch)
        own.capacities = [size.evaluate(dims) for size in self._sizes] if feeds else []
        if TENSOR in self._body.axes:
            for name, feed in feeds.items():
                own.shapes[name] = list(feed.shape)
                if "@" not in name:  # sg.compare feeds each rank its own part
                    own.checksums[name] = checksum(feed.to(self._body.feeds[name].dtype))

        def kind(sizes: Dims) -> int:
            graph = kind_of_graph and kind_of_graph(schedule, sizes)
            return derived_seed(schedule.blocks, list(schedule.fetches), graph) if graph else 0

        kinds, largest = self._compare(own, peers, kind(dims), counted)
        most = largest if all(kinds) else {n: max(dims[n], size) for n, size in counted.items()}
        dims = {**dims, **{name: min(largest[name], most[name]) for name in counted}}
        if self._world and all(kinds) and any(largest.values()):  # the graphs depend on those
            sent = torch.tensor([kind(dims)], device="cpu")
            kinds = tuple(self._world.gather_on_hosts(peers, sent).flatten().tolist())
        return kinds if all(kinds) else None, dims

    def after_run(self) -> None:
        """Raise what the run has left to raise, unless other ranks depend on this one."""
        if not self._trains and (failure := self._scope._checks.take_failure()):
            raise failure

    def between_runs(self, *, wait: bool) -> None:
        """Collective among all ranks. With `wait`, it raises what runs have left to raise."""
        failure = self._scope._checks.take_failure(wait=True) if wait else None
        if self._world:
            self._compare(self._request(failure), self._everyone, 0, {})
        elif failure:
            raise failure

    def _peers_of(self, schedule: Schedule) -> list[int]:
        """The runs of a merge that send nothing between data ranks need not wait for each other."""
        if schedule not in self._peers:
            updates = self._trains and schedule.blocks is not Blocks.STEP
            joins_all = updates or any(map(joins_data_ranks, schedule.nodes))
            is_all = joins_all or self._model_ranks == self._everyone
            self._peers[schedule] = self._everyone if is_all else self._model_ranks
        return self._peers[schedule]

    def _request(self, failure: StepgraphError | None) -> _Request:
        said = (failure.cause, failure.fix) if failure else ()
        return _Request(self._mesh.world_rank, said, self._scope._unconfirmed)

    def _compare(
        self, own: _Request, peers: list[int], kind: int, counted: Mapping[str, int]
    ) -> tuple[tuple[int, ...], dict[str, int]]:
        assert self._world
        gather = functools.partial(self._world.gather_on_hosts, peers)
        digests, sizes = own.digests(), [counted.get(name, 0) for name in self._counted]
        sent = torch.tensor([*digests, *sizes, bool(own.failure), kind], device="cpu")
        rows = dict(zip(peers, gather(sent).tolist(), strict=True))
        firsts = {rank: [max(first, peers[0]) for first in self._firsts[rank]] for rank in peers}
        differ = (rows[r][i] != rows[first][i] for r in peers for i, first in enumerate(firsts[r]))
        if any(differ) or any(row[-2] for row in rows.values()):
            self._explain(_gather_requests(own, gather), firsts)
        if peers is self._everyone:
            self._scope._unconfirmed.clear()
        columns = enumerate(self._counted, len(digests))
        largest = {name: max(row[i] for row in rows.values()) for i, name in columns}
        return tuple(row[-1] for row in rows.values()), largest

    def _explain(self, requests: dict[int, _Request], firsts: dict[int, list[int]]) -> None:
        if failed := [request for request in requests.values() if request.failure]:
            self._scope._checks.drop_failure()  # a slower rank would raise it again
            cause, fix = failed[0].failure
            everywhere = len(failed) == len(requests)
            raise StepgraphError(cause if everywhere else f"On rank {failed[0].rank}: {cause}", fix)
        for digest, check in ((0, _check_assignments), (2, _check_feeds), (1, _check_run)):
            for rank, request in requests.items():
                check(requests[firsts[rank][digest]], request)


def _gather_requests(own: _Request, gather: Callable[[Tensor], Tensor]) -> dict[int, _Request]:
    text = json.dumps(dataclasses.asdict(own)).encode()
    longest = int(gather(torch.tensor([len(text)], device="cpu")).max())
    texts = gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
    requests = (_Request(**json.loads(text.numpy().tobytes())) for text in texts)
    return {request.rank: request for request in requests}


def _check_assignments(a: _Request, b: _Request) -> None:
    ours, theirs = a.assigned, b.assigned
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) == theirs.get(name):
            continue
        one, other = (a, b) if name in ours else (b, a)
        what = "another value" if name in ours and name in theirs else "nothing"
        raise StepgraphError(
            f"Rank {one.rank} has assigned to {name!r} in the scope, but rank {other.rank} has "
            f"assigned {what} to it, so they would drift apart.",
            "assign the same value on every rank: broadcast it first, if only one rank knows it",
        )


def _check_feeds(a: _Request, b: _Request) -> None:
    ranks = f"Ranks {a.rank} and {b.rank} are in one tensor group"
    for name, shape in a.shapes.items():
        if shape != b.shapes[name]:
            cause = f"{ranks}, but their feeds {name!r} have shapes {shape} and {b.shapes[name]}."
            raise StepgraphError(cause, _SAME_FEEDS)
    for name, value in a.checksums.items():
        if value != b.checksums[name]:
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
            f"The experts' rows are {a.capacities} on rank {a.rank}, but {b.capacities} on "
            f"rank {b.rank}.",
            "under ExpertParallel, give all ranks batches of one size: pad the shorter ones",
        )
