"""Watches what an executor's runs leave on the device: failed checks, and skipped updates."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Mapping

from torch import Tensor

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.state.variables import LOSS_SCALE, SKIPPED
from stepgraph._lowering.passes.checks import PASSED

from .deferred_checks import DeferredChecks

MOST_SKIPS, AMONG_UPDATES = 25, 250


class TooManySkipsError(StepgraphError):
    """Training keeps skipping its updates."""


class Monitor:
    def __init__(self, body: Body, state: Mapping[str, Tensor], checks: DeferredChecks) -> None:
        self._body, self._checks = body, checks
        self._messages = list(body.binds(Table.CHECKS))
        self._runs = 0
        self._is_dynamic = LOSS_SCALE in body.assigned()
        watched = (SKIPPED, LOSS_SCALE) if self._is_dynamic else (SKIPPED,)
        self._watched = [state[name] for name in watched] if SKIPPED in body.variables else []
        self._updates = 0
        self._scale = math.inf
        self._skips: deque[tuple[int, Tensor | None]] = deque()  # each one's number, and its loss

    def after_step(self, results: Mapping[str, Tensor]) -> None:
        self._runs += 1
        if self._messages:
            self._checks.add(functools.partial(self._judge, self._runs), results[PASSED])

    def after_update(self, results: Mapping[str, Tensor]) -> None:
        if self._watched:
            loss = results.get(str(self._body.loss))
            self._checks.add(functools.partial(self._count, loss), *self._watched)

    def _judge(self, run: int, passed: list[bool]) -> None:
        if not all(passed):
            skipped = ", whose update is skipped" if self._watched else ""
            where = f"That was in this executor's run {run}{skipped}."
            message = self._messages[passed.index(False)]
            raise StepgraphError(f"{message} {where}", "check the values in that run's feeds")

    def _count(self, loss: Tensor | None, skipped: bool, scale: float = math.inf) -> None:
        """A dynamic loss scale finds its level by overflowing, so a skip that lowers it is free."""
        self._updates += 1
        lowered, self._scale = scale < self._scale, scale
        if not skipped or lowered:
            return
        skips = self._skips
        skips.append((self._updates, loss))
        while skips[0][0] <= self._updates - AMONG_UPDATES:
            skips.popleft()
        if len(skips) >= MOST_SKIPS:
            error = self._explained()
            skips.clear()
            raise error

    def _explained(self) -> StepgraphError:
        among = self._updates - self._skips[0][0] + 1
        cause = f"{MOST_SKIPS} of the last {among} updates were skipped: a gradient was not finite."
        losses = [float(loss) for _, loss in self._skips if loss is not None]
        in_forward = "look for NaN or inf in the data, and for an overflow in the forward"
        in_backward = (
            "look for an op with an infinite derivative, such as sqrt, log or a norm of 0, as on a "
            "row of padding"
        )
        if self._is_dynamic:
            cause += f" The loss scale is down to {self._scale:g}, so it is not the reason."
        elif LOSS_SCALE in self._body.variables:
            in_backward = f"lower the static loss scale or make it dynamic; or {in_backward}"
        if bad := sum(not math.isfinite(loss) for loss in losses):
            cause, fix = f"{cause} In {bad} of them the loss was not finite either.", in_forward
        elif losses and self._body.every == 1:
            cause, fix = f"{cause} The losses were finite.", in_backward
        else:
            fix = f"{in_forward}; or {in_backward}"
        fix += ". exe.find_nonfinite(feed), or a TrainStep's step.find_nonfinite(), names the op"
        return TooManySkipsError(f"{cause} The weights are unharmed.", fix)
