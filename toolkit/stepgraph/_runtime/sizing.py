"""Chooses, before each run, the sizes that depend on the values of its feeds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.tensors import write_count
from stepgraph._ir.body import Body, Table
from stepgraph._ir.counted_sizes import FlagCounter, bucketed
from stepgraph._ir.sizes import Dims, evaluate
from stepgraph._ir.state.variables import gradient_name
from stepgraph._lowering.schedule import Schedule
from stepgraph._ops.padding import every_token

from .feeds import checked_feeds

_HOST = torch.device("cpu")
_PATIENCE = 8  # runs


class Sizer:
    """It counts where the feeds are. A count on the GPU has to be waited for, which pays only while
    batches are padded. Otherwise runs take the limits, and now and then one is counted, to be read
    a fixed number of runs later, so that no choice depends on timing.
    """

    def __init__(self, body: Body, state: Mapping[str, Tensor]) -> None:
        self._body, self._state, self._limits = body, state, body.size_limits()
        self._counter = FlagCounter(body.table(Table.SIZES))
        inputs, outputs = self._counter.inputs, body.table(Table.OUTPUTS)
        # The gradient of a token's weight is its loss, even where that weight is 0.
        differentiated = any(gradient_name(name) in outputs for name in inputs)
        self._countable = not differentiated and body.assigned().isdisjoint(inputs)
        # A budget was planned for sizes up to their limits.
        self._has_any_length = bool(body.padded_dims()) and body.budget is None
        self._skips: dict[Schedule, bool] = {}
        self._on_host: dict[str, tuple[int, Tensor]] = {}
        padded = any(body.dims[n] < evaluate(limit, body.dims) for n, limit in self._limits.items())
        self._unpadded_runs = 0 if padded else _PATIENCE
        self._probe: tuple[Tensor, torch.cuda.Event, dict[str, int]] | None = None

    def sizes(
        self,
        schedule: Schedule,
        feeds: Mapping[str, Tensor],
        dims: Dims,
        *,
        for_graphs: bool = False,
    ) -> dict[str, int]:
        """`dims` holds each of them at its limit."""
        limits = {name: dims[name] for name in self._limits if name in dims}
        counts = self._counted(feeds, dims) if limits and self._may_skip(schedule) else limits
        any_length = for_graphs and self._has_any_length
        return {n: bucketed(counts[n], x, any_length=any_length) for n, x in limits.items()}

    def _counted(self, feeds: Mapping[str, Tensor], dims: Dims) -> dict[str, int]:
        limits = {name: dims[name] for name in self._limits}
        devices = (feeds[name].device for name in self._counter.inputs if name in feeds)
        device = next((found for found in devices if found != _HOST), _HOST)
        if device != _HOST and not self._may_wait(feeds, dims, device):
            return limits
        counts = self._counts(feeds, dims, device).tolist()
        self._unpadded_runs = 0 if _is_padded(counts, limits) else self._unpadded_runs + 1
        return dict(zip(limits, counts, strict=True))

    def _may_skip(self, schedule: Schedule) -> bool:
        if schedule not in self._skips:
            needs_all = any(node.target is every_token for node in schedule.nodes)
            self._skips[schedule] = self._countable and not needs_all
        return self._skips[schedule]

    def _may_wait(self, feeds: Mapping[str, Tensor], dims: Dims, device: torch.device) -> bool:
        if self._unpadded_runs < _PATIENCE:
            return True
        if self._unpadded_runs % _PATIENCE == 0:
            probe, self._probe = self._probe, None
            if probe:
                counts, arrived, limits = probe
                arrived.synchronize()
                if _is_padded(counts.tolist(), limits):
                    return True
            counts = self._counts(feeds, dims, device).to(_HOST, non_blocking=True)
            arrived = torch.cuda.current_stream(device).record_event()
            self._probe = counts, arrived, {name: dims[name] for name in self._limits}
        self._unpadded_runs += 1
        return False

    def _counts(self, feeds: Mapping[str, Tensor], dims: Dims, device: torch.device) -> Tensor:
        def read(name: str) -> Tensor:
            if name in feeds:
                return feeds[name].to(device, self._body.feeds[name].dtype)
            held = self._state[name]
            if device != _HOST:
                return held.to(device)
            if name not in self._on_host or self._on_host[name][0] != write_count(held):
                self._on_host[name] = write_count(held), held.to(_HOST)
            return self._on_host[name][1]

        return self._counter.counts(read, dims, device)


def initial_sizes(body: Body, schedule: Schedule, feed: Mapping[str, Any] | None) -> Dims:
    """All sizes of a first run on `feed`, or on the example, if the program counts any."""
    if not (flags := body.table(Table.SIZES)):
        return {}
    feeds, dims = checked_feeds(body, body.example if feed is None else feed)
    held = {name: body.initial_value(name) for name in FlagCounter(flags).inputs.keys() - feeds}
    if len(state := {name: x for name, x in held.items() if x is not None}) < len(held):
        return dims
    return dims | Sizer(body, state).sizes(schedule, {n: x.cpu() for n, x in feeds.items()}, dims)


def _is_padded(counts: list[int], limits: Mapping[str, int]) -> bool:
    return any(bucketed(n, limit) < limit for n, limit in zip(counts, limits.values(), strict=True))
