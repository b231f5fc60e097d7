"""A bounded set of CUDA graphs that share one pool of memory."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context

from .capture import NotCapturable
from .executable import Executable
from .replay import Replay

MOST_GRAPHS = 128
_MOST_COUNTED = 4096

Key = tuple[Any, ...]  # the run's Peers, and then whatever else tells kinds of run apart


class GraphCache:
    """The first run of a kind is not captured. It is the warm-up, so no step is ever run twice.

    A run also warms up the kinds that differ from it only in `counted` sizes.

    Graphs may overwrite each other's memory, since results are copied out right after a replay.

    NCCL needs all the ranks of a collective to replay graphs that they captured together, or none
    to. They have the same peers in their keys, and so decide alike. Runs among fewer ranks are
    counted apart, so that they cannot sway that.
    """

    def __init__(self, before_writing: Callable[[], None], counted: Collection[str]) -> None:
        self._before_writing, self._counted = before_writing, counted
        self._captured: dict[Key, Replay] = {}
        self._uses: defaultdict[int, Counter[Key]] = defaultdict(Counter)  # by the count of peers
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream()
        _caches.add(self)

    def run(
        self,
        key: Key,
        code: Executable,
        inputs: Mapping[str, Tensor],
        context: Context,
        uncaptured: Callable[[], list[Tensor]],
    ) -> list[Tensor]:
        uses = self._uses[len(key[0])]
        if key not in self._captured and self._admits(key, uses):
            try:
                self._captured[key] = self._capture(code, inputs, context)
            except NotCapturable:
                if uses[key]:  # otherwise a kernel may have been tuning itself for the new size
                    raise
        replay = self._captured.get(key)
        results = replay.run(inputs, context, self._before_writing) if replay else uncaptured()
        uses[key] += 1  # only now: a run that failed has warmed nothing up
        return results

    def _admits(self, key: Key, uses: Counter[Key]) -> bool:
        if len(uses) > _MOST_COUNTED:
            for forgotten in uses.keys() - self._captured.keys():
                del uses[forgotten]
        if not (uses[key] or (self._counted and self._family(key) in map(self._family, uses))):
            return False
        rivals = [kept for kept in self._captured if kept in uses]
        if len(rivals) >= MOST_GRAPHS:
            # Capturing costs several steps, so only a much more frequent shape displaces another.
            rarest = min(rivals, key=uses.__getitem__)
            if uses[key] < 2 * uses[rarest]:
                return False
            del self._captured[rarest]
        return True

    def _family(self, key: Key) -> Key:
        return tuple(
            x for x in key if not (isinstance(x, tuple) and x[:1] and x[0] in self._counted)
        )

    def _capture(self, code: Executable, inputs: Mapping[str, Tensor], context: Context) -> Replay:
        if not self._captured:
            torch.cuda.empty_cache()  # or the warm-up's memory would stay beside the pool
            self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        try:
            return Replay(code, inputs, context, self._pool, self._stream)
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
