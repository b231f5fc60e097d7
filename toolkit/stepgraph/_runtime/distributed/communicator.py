"""One executor's dealings with its peers on other ranks: each ends in a result or in a reason."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._runtime.storage import Storage

from .groups import World, explained
from .store_barrier import Decide, StoreBarrier


class Communicator:
    """On one rank there is no `world`, and everything here is a plain call."""

    def __init__(self, world: World | None) -> None:
        self._world = world
        self.runs: int | None = None  # counted where every rank must make the same number
        self.rank = world.barrier.rank if world else 0
        self._together = False
        self._apart: StoreBarrier | None = None

    def apart(self, name: str) -> Communicator:
        """One for another thread, with meetings of its own. It outlives the process group."""
        other = Communicator(self._world)
        other._apart = self._world.barrier.apart(name) if self._world else None
        return other

    def agree(
        self,
        doing: str,
        report: Callable[[], Any] = lambda: None,
        decide: Decide = lambda reports: None,
    ) -> Any:
        """Call `report` on every rank, and `decide` with the results on rank 0; all get its answer.

        A StepgraphError from either, on any rank, is raised on all of them.
        """
        if not self._world:
            return decide([report()])
        self.check_alive()
        try:
            sent = {"value": report()}
        except StepgraphError as error:
            sent = {"error": [error.cause, error.fix]}

        def judge(reports: list[dict[str, Any]]) -> Any:
            for rank, received in enumerate(reports):
                if "error" in received:
                    cause, fix = received["error"]
                    everywhere = all(other == received for other in reports)
                    raise StepgraphError(cause if everywhere else f"On rank {rank}: {cause}", fix)
            return decide([received["value"] for received in reports])

        with self.explained(doing):
            barrier = self._apart or self._world.barrier
            return barrier.meet(self._place(doing), sent, judge, self._world.timeout)

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """Enter once all ranks have come to do the same. Nested uses cost nothing."""
        if self._together or not self._world:
            yield
            return
        self.agree(doing)
        self._together = True
        try:
            with self.explained(doing):
                yield
        finally:
            self._together = False

    def explained(self, doing: str) -> AbstractContextManager[None]:
        if not self._world:
            return nullcontext()
        return explained(self._place(doing), self._world.barrier)

    def check_alive(self) -> None:
        if self._world and self._world.ended and not self._apart:
            raise StepgraphError(
                "The process group that this executor ran on has been destroyed.",
                "call destroy_process_group after the executor's last use",
            )

    def _place(self, doing: str) -> str:
        if not self.runs:
            return doing
        return f"{doing} after {self.runs} run{'s' * (self.runs > 1)}"


class DistributedStorage(Storage):
    """Checks that the other ranks have come too, before it reads what they hold parts of."""

    def __init__(
        self,
        body: Body,
        context: Context,
        communicator: Communicator,
        given: dict[str, Tensor] | None = None,
    ) -> None:
        super().__init__(body, context, given)
        self._communicator = communicator

    def read(self, name: str) -> Tensor:
        if not self.is_sharded(name):
            return super().read(name)
        with self._communicator.together(f"a read of the sharded {name!r}"):
            return super().read(name)
