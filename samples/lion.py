"""Lion as a pass. Chen et al. 2023, Symbolic Discovery of Optimization Algorithms."""

from dataclasses import dataclass

from torch import Tensor

import stepgraph as sg


@dataclass(frozen=True)
class Lion(sg.Optimizer):
    """Step by the sign of a blend of momentum and gradient. The momentum is `NAME@m`."""

    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0

    state = ("m",)

    def update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        m: Tensor,
        lr: Tensor,
        betas: tuple[float, float],
        weight_decay: float,
    ) -> tuple[Tensor, Tensor]:
        direction = gradient.lerp(m, betas[0]).sign()
        return parameter - lr * (direction + weight_decay * parameter), gradient.lerp(m, betas[1])
