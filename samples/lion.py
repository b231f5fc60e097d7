"""Lion as a pass. Chen et al. 2023, Symbolic Discovery of Optimization Algorithms."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

import stepgraph as sg


@dataclass(frozen=True)
class Lion(sg.Pass):
    """Step by the sign of a blend of momentum and gradient. The momentum is `NAME@m`."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0

    defining: ClassVar[bool] = True
    phase: ClassVar[sg.Phase] = sg.Phase.OPTIMIZER

    def update(self, p: Tensor, g: Tensor, m: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        direction = g.lerp(m, self.betas[0]).sign()
        return p - lr * (direction + self.weight_decay * p), g.lerp(m, self.betas[1])

    def rewrite(self, draft: sg.Draft) -> None:
        lr = draft.learning_rate(self.lr)
        for name, gradient in draft.gradients.items():
            m = draft.add_state(f"{name}@m", 0.0, like=name)
            new_p, new_m = draft.emit_many(self.update, draft.read(name), gradient, m, lr)
            draft.assign(name, new_p)
            draft.assign(f"{name}@m", new_m)
