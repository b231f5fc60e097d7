"""A bounded set of CUDA graphs that share one pool of memory."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from .capture import Captured, Run, capture

MOST_GRAPHS = 128
_MOST_COUNTED = 4096


class GraphCache:
    """The first run of a kind is not captured. It is the warm-up, so no step is ever run twice.

    Graphs may overwrite each other's memory, since results are copied out right after a replay.
    """

    def __init__(self) -> None:
        self._captured: dict[Hashable, Captured] = {}
        self._uses: Counter[Hashable] = Counter()
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream()
        _caches.add(self)

    def run(self, key: Hashable, function: Run, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        if key not in self._captured and not self._admit(key, function, feeds):
            results = function(feeds)
            self._uses[key] += 1  # only now: a run that failed has warmed nothing up
            return results
        self._uses[key] += 1
        captured = self._captured[key]
        results = [torch.empty_like(result) for result in captured.results]  # may fail, so first
        if feeds:
            torch._foreach_copy_([captured.feeds[name] for name in feeds], list(feeds.values()))
        captured.graph.replay()
        return [own.copy_(result) for own, result in zip(results, captured.results, strict=True)]

    def _admit(self, key: Hashable, function: Run, feeds: Mapping[str, Tensor]) -> bool:
        if len(self._uses) > _MOST_COUNTED:
            self._uses = Counter({kept: self._uses[kept] for kept in self._captured})
        if not self._uses[key]:
            return False
        if len(self._captured) >= MOST_GRAPHS:
            # Capturing costs several steps, so only a much more frequent shape displaces another.
            rarest = min(self._captured, key=self._uses.__getitem__)
            if self._uses[key] < 2 * self._uses[rarest]:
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
