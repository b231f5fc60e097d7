"""A bounded set of CUDA graphs that share one pool of memory."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.tensors import copy_all

from .capture import Captured, Run, capture

MOST_GRAPHS = 128
_MOST_COUNTED = 4096

Key = tuple[Any, ...]  # the run's Peers, and then whatever else tells kinds of run apart


class GraphCache:
    """The first run of a kind is not captured. It is the warm-up, so no step is ever run twice.

    Graphs may overwrite each other's memory, since results are copied out right after a replay.

    NCCL needs all the ranks of a collective to replay graphs that they captured together, or none
    to. They have the same peers in their keys, and so decide alike. Runs among fewer ranks are
    counted apart, so that they cannot sway that.
    """

    def __init__(self, before_replay: Callable[[], None]) -> None:
        self._before_replay = before_replay
        self._captured: dict[Key, Captured] = {}
        self._uses: defaultdict[int, Counter[Key]] = defaultdict(Counter)  # by the count of peers
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream()
        _caches.add(self)

    def run(self, key: Key, function: Run, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        uses = self._uses[len(key[0])]
        if key not in self._captured and not self._admit(key, uses, function, feeds):
            results = function(feeds)
            uses[key] += 1  # only now: a run that failed has warmed nothing up
            return results
        uses[key] += 1
        captured = self._captured[key]
        results = [torch.empty_like(result) for result in captured.results]  # may fail, so first
        copy_all([captured.feeds[name] for name in feeds], list(feeds.values()))
        self._before_replay()
        captured.graph.replay()
        return [own.copy_(result) for own, result in zip(results, captured.results, strict=True)]

    def _admit(
        self, key: Key, uses: Counter[Key], function: Run, feeds: Mapping[str, Tensor]
    ) -> bool:
        if len(uses) > _MOST_COUNTED:
            for forgotten in uses.keys() - self._captured.keys():
                del uses[forgotten]
        if not uses[key]:
            return False
        rivals = [kept for kept in self._captured if kept in uses]
        if len(rivals) >= MOST_GRAPHS:
            # Capturing costs several steps, so only a much more frequent shape displaces another.
            rarest = min(rivals, key=uses.__getitem__)
            if uses[key] < 2 * uses[rarest]:
                return False
            del self._captured[rarest]
        self._captured[key] = self._capture(function, feeds)
        return True

    def _capture(self, function: Run, feeds: Mapping[str, Tensor]) -> Captured:
        if not self._captured:
            torch.cuda.empty_cache()  # or the warm-up's memory would stay beside the pool
            self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        try:
            return capture(function, feeds, self._pool, self._stream)
        except BaseException:
            self._pool = torch.cuda.graph_pool_handle()
            raise


_caches: weakref.WeakSet[GraphCache] = weakref.WeakSet()


def drop_all_graphs() -> bool:
    """Give back the memory of every executor's graphs. Returns whether there were any."""
    holders = [cache for cache in _caches if cache._captured]
    for cache in holders:
        torch.cuda.synchronize(cache._stream.device)
        cache._captured.clear()
    return bool(holders)


_streams: dict[int, torch.cuda.Stream] = {}


def _capture_stream() -> torch.cuda.Stream:
    """One for each device, because cuBLAS keeps a workspace for every stream that it meets."""
    device = torch.cuda.current_device()
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)
    return _streams[device]
