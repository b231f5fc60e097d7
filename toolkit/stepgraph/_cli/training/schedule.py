"""The learning rate of each update: a linear warm-up from zero, and then a decay."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

# The share of the way from the final rate to the peak, by the share of the updates done.
DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


@dataclass(frozen=True)
class Schedule:
    lr: float  # the peak
    warmup: int = 0  # updates
    decay: str = "constant"
    final_lr: float = 0.0

    def rate(self, update: int, total: int) -> float:
        """For the update of this number, counted from 0, in a run of `total`."""
        if update < self.warmup:
            return self.lr * update / self.warmup
        share = DECAYS[self.decay]((update - self.warmup) / max(total - self.warmup, 1))
        return share * self.lr + (1 - share) * self.final_lr
