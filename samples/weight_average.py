"""A pass that keeps an exponential moving average of the weights, to evaluate with."""

from dataclasses import dataclass
from typing import ClassVar

import torch

import stepgraph as sg


@dataclass(frozen=True)
class WeightAverage(sg.Pass):
    """After each update, move `NAME@average` towards the new weights. It follows the optimizer."""

    decay: float = 0.999

    defining: ClassVar[bool] = True
    phase: ClassVar[sg.Phase] = sg.Phase.OPTIMIZER

    def rewrite(self, draft: sg.Draft) -> None:
        for name in draft.gradients:
            average = draft.add_state(f"{name}@average", like=name)
            moved = draft.emit(torch.lerp, average, draft.read(name), 1 - self.decay)
            draft.assign(f"{name}@average", moved)


def averaged_state_dict(exe: sg.Executor) -> dict[str, torch.Tensor]:
    """The executor's `state_dict()`, with the averages in place of the trained weights."""
    state = exe.state_dict()
    for name, weight in state.items():  # tied names share one tensor, so all of them get it
        if f"{name}@average" in exe.scope:
            weight.copy_(exe.scope[f"{name}@average"])
    return state
