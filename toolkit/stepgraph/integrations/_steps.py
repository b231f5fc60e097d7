"""A TrainStep with the conventions that trainers share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from stepgraph import passes as P
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.state.variables import LOSS_SCALE, SKIPPED
from stepgraph._rewrite.draft import Draft
from stepgraph._training.train_step import TrainStep

_GOOD_UPDATES = "@good_updates"


def refuse(setting: str, fix: str) -> NoReturn:
    raise StepgraphError(f"stepgraph cannot train with {setting}.", fix)


def check_options(options: Mapping[str, Any]) -> None:
    for name in options.keys() & {"merge_steps", "max_norm", "weight", "fn"}:
        refuse(f"{name}= here", "leave it out: the trainer's own settings decide that")


@dataclass(frozen=True, kw_only=True)
class ResumedLossScale(P.LossScale):
    good_updates: int = 0

    def rewrite(self, draft: Draft) -> None:
        super().rewrite(draft)
        draft.body.values[_GOOD_UPDATES] = torch.tensor(self.good_updates)


class TrainersStep(TrainStep):
    """The gradients of a window are summed, and those of the ranks averaged: a trainer divides
    the loss itself. With a `window` above 1, only `flush` updates."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        fn: Callable[..., Any],
        *,
        window: int,
        scaler: Any,
        passes: Any = (),
        **options: Any,
    ) -> None:
        # One run longer than the trainer's, so that the step is compiled only without the update.
        steps = window + 1 if window > 1 else 1
        own: list[Any] = [P.GradientMerge(steps, avg=False)] if window > 1 else []
        self._scaler = scaler if options["precision"] == "fp16" else None
        if state := self._scaler and self._scaler.state_dict():
            if (state["growth_factor"], state["backoff_factor"]) != (2.0, 0.5):
                refuse("a GradScaler's growth_factor or backoff_factor", "leave them at 2 and 0.5")
            scale = {"init": state["scale"], "growth_interval": state["growth_interval"]}
            own.append(ResumedLossScale(**scale, good_updates=state["_growth_tracker"]))
        options |= {"merge_steps": steps, "weight": None}
        super().__init__(model, optimizer, fn, [*own, *passes], **options)

    def update_scaler(self) -> bool:
        """Whether the update was skipped. Like a GradScaler's step, this waits for the GPU."""
        if not (state := self._scaler and self._scaler.state_dict()):
            return False
        scope = self.executor.scope
        now = {"scale": float(scope[LOSS_SCALE]), "_growth_tracker": int(scope[_GOOD_UPDATES])}
        self._scaler.load_state_dict(state | now)
        return bool(scope[SKIPPED])
