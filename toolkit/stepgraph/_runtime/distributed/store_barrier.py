"""Lets ranks tell each other what they are about to do, before they enter a collective for it.

A collective that some rank never joins can only hang or fail without a reason. This goes through
the process group's key-value store instead, where a rank can see who is missing, and why.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from stepgraph._ir.errors import StepgraphError, listing

Decide = Callable[[list[Any]], Any]

SAME_CALLS = (
    "give every rank the same number of batches, and make every rank call Executor, state_dict, "
    "save, load and flush, and read sharded state, in the same order"
)
_GONE = "gone"
_LONGEST_PAUSE = 0.02  # seconds


class StoreBarrier:
    """Meetings are numbered. Rank 0 collects the reports, so the traffic is linear in the ranks."""

    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        self._store, self.rank, self._ranks = store, rank, ranks
        self._number = 0

    def apart(self, name: str) -> StoreBarrier:
        return StoreBarrier(dist.PrefixStore(name, self._store), self.rank, self._ranks)

    def meet(self, doing: str, report: Any, decide: Decide, timeout: float) -> Any:
        """What `decide`, on rank 0, makes of all the ranks' reports. Both are JSON values.

        If it raises a StepgraphError, or the ranks are not all `doing` the same, every rank raises.
        """
        store, keys = self._store, self._arrivals()
        verdict, left, empty = (self._key(word) for word in ("verdict", "left", "empty"))
        store.set(keys[self.rank], json.dumps([doing, report]))
        if self.rank == 0:
            self._await(keys, doing, timeout)
            outcome = _outcome([json.loads(value) for value in store.multi_get(keys)], decide)
            store.set(verdict, json.dumps(outcome))
            # The store may live in this process, so this rank leaves last.
            _poll(lambda: store.check([empty]), timeout)
            for key in (*keys, verdict, left, empty):
                store.delete_key(key)
        else:
            self._await([verdict], doing, timeout)
            outcome = json.loads(store.get(verdict))
            if store.add(left, 1) == self._ranks - 1:
                store.set(empty, "")
        self._number += 1
        if "error" in outcome:
            raise StepgraphError(*outcome["error"])
        return outcome["value"]

    def leave(self) -> None:
        """Say that this rank will come to no more meetings."""
        with suppress(RuntimeError):  # the store may have gone first
            self._store.set(_GONE, f"Rank {self.rank} has already reached the end of its script.")

    def whereabouts(self) -> str:
        """What is known of the other ranks, as sentences."""
        found = []
        with suppress(RuntimeError):
            waiting: dict[str, list[int]] = {}
            for rank, key in enumerate(self._arrivals()):
                if rank != self.rank and self._store.check([key]):
                    waiting.setdefault(json.loads(self._store.get(key))[0], []).append(rank)
            found += [f"Waiting in {doing}: {ranks_named(r)}." for doing, r in waiting.items()]
            notes = (key for key in (self._key("gave up"), _GONE) if self._store.check([key]))
            found += [self._store.get(key).decode() for key in notes]
        return " ".join(found)

    def _await(self, keys: list[str], doing: str, timeout: float) -> None:
        store = self._store
        _poll(lambda: store.check(keys) or store.check([_GONE]), timeout)
        if store.check(keys):
            return
        arrivals = self._arrivals()
        missing = [rank for rank, key in enumerate(arrivals) if not store.check([key])]
        late = f"{ranks_named(missing)} did not come" if missing else "rank 0 did not answer"
        within = "" if store.check([_GONE]) else f" within the timeout of {timeout:g} s"
        cause = f"Rank {self.rank} is in {doing}, which is collective, but {late}{within}."
        cause = f"{cause} {self.whereabouts()}".strip()
        # Withdraw, so that a script which catches the error is still in step with the others.
        store.set(self._key("gave up"), f"Rank {self.rank} gave up waiting in {doing}.")
        store.delete_key(arrivals[self.rank])
        raise StepgraphError(cause, f"{SAME_CALLS}; if they are only slow, raise the timeout")

    def _arrivals(self) -> list[str]:
        return [self._key(rank) for rank in range(self._ranks)]

    def _key(self, word: object) -> str:
        return f"{self._number}/{word}"


def ranks_named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(ranks)}"


def _outcome(arrivals: list[tuple[str, Any]], decide: Decide) -> dict[str, Any]:
    by_call: dict[str, list[int]] = {}
    for rank, (doing, _) in enumerate(arrivals):
        by_call.setdefault(doing, []).append(rank)
    if len(by_call) > 1:
        places = "; ".join(f"{ranks_named(ranks)} in {doing}" for doing, ranks in by_call.items())
        return {"error": [f"The ranks are out of step: {places}.", SAME_CALLS]}
    try:
        return {"value": decide([report for _, report in arrivals])}
    except StepgraphError as error:
        return {"error": [error.cause, error.fix]}


def _poll(done: Callable[[], bool], timeout: float) -> None:
    deadline, pause = time.monotonic() + timeout, 1e-4
    while not done() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)
