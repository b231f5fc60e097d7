"""The update rules that have a kernel, as ops on one parameter: the baseline of the fused ones.

Each takes `(gradient, parameter, moments, lr, step)` and returns the new parameter and moments.
`step` counts the updates applied before this one. The fused kernels round as these lines do.
With a `state` other than fp32, the results are rounded to what that can hold: see small_state.py.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgraph._ir.builtin import squared_norm
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.op import Op, op
from stepgraph._ir.parallel.collectives import all_reduce
from stepgraph._ir.types import TensorType

from .small_state import as_stored, check_state

Number = Any  # a float, or a float64 scalar that can change between runs
Direction = tuple[Tensor, list[Tensor]]  # what the learning rate multiplies, and the new moments


def adam_direction(
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    step: Tensor,
    betas: Sequence[Number],
    eps: Number,
    weight_decay: Number,
    decoupled: bool = True,
) -> Direction:
    decay = weight_decay * parameter
    g = gradient if decoupled else gradient + decay
    m = betas[0] * moments[0] + (1 - betas[0]) * g
    v = betas[1] * moments[1] + (1 - betas[1]) * (g * g)
    t = (step + 1).to(torch.float64)
    unbias_m, unbias_v = ((1 / (1 - beta**t)).to(g.dtype) for beta in betas)
    direction = (m * unbias_m) / ((v * unbias_v).sqrt() + eps)
    return (direction + decay if decoupled else direction), [m, v]


def sgd_direction(
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    momentum: Number,
    nesterov: bool,
    weight_decay: Number,
) -> Direction:
    g = gradient + weight_decay * parameter
    if not moments:
        return g, []
    m = momentum * moments[0] + g
    return (g + momentum * m if nesterov else m), [m]


def squared_norms(parameter: Tensor, update: Tensor, norm_dtype: torch.dtype | None) -> Tensor:
    measured = parameter.to(norm_dtype or parameter.dtype)
    return torch.stack([squared_norm(measured), squared_norm(update)])


def trust_ratio(squares: Tensor) -> Tensor:
    """|p| / |u| from `squared_norms`, or 1 if either is 0."""
    p_norm, u_norm = squares.sqrt().unbind()
    return torch.where((p_norm > 0) & (u_norm > 0), p_norm / u_norm, 1)


def descend(parameter: Tensor, rate: Tensor, direction: Direction) -> tuple[Tensor, ...]:
    update, moments = direction
    results = parameter - rate.to(parameter.dtype) * update, *moments
    return tuple(result.to(parameter.dtype) for result in results)


def _types(
    gradient: TensorType, parameter: TensorType, moments: Sequence[TensorType], *_: Any, **__: Any
) -> tuple[TensorType, ...]:
    """Running a rule on fakes, for each shape of parameter, would be the slowest of all passes."""
    if any(x.shape != parameter.shape for x in (gradient, *moments)):
        raise StepgraphError(
            f"The update of a {parameter} is given {listing(map(str, (gradient, *moments)))}.",
            "give it a gradient and moments of the parameter's shape",
        )
    return (parameter,) * (1 + len(moments))


@op(check=check_state, infer=_types)
def lamb(
    context: Context,
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    lr: Tensor,
    step: Tensor,
    *,
    betas: Sequence[Number],
    eps: Number,
    weight_decay: Number = 0.0,
    lr_scale: Number = 1.0,
    adapt: bool = True,
    norm_dtype: torch.dtype | None = None,
    axis: str | None = None,
    state: str = "fp32",
    half: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """You et al. 2019. `norm_dtype` rounds p for its norm; `axis` splits the tensor over ranks.

    u = m_hat / (sqrt(v_hat) + eps) + weight_decay * p
    p -= lr * r * u,  with r = |p| / |u|, or 1 if either norm is 0
    """
    direction = adam_direction(gradient, parameter, moments, step, betas, eps, weight_decay)
    rate = lr * lr_scale
    if adapt:
        squares = squared_norms(parameter, direction[0], norm_dtype)
        rate = rate * trust_ratio(all_reduce(squares, context.mesh, axis))
    return as_stored(descend(parameter, rate, direction), step, state, half)


@op(check=check_state, infer=_types)
def adam(
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    lr: Tensor,
    step: Tensor,
    *,
    betas: Sequence[Number],
    eps: Number,
    decoupled: bool,
    weight_decay: Number = 0.0,
    lr_scale: Number = 1.0,
    state: str = "fp32",
    half: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """Kingma and Ba 2015, with the decay in the gradient, or `decoupled` from it as in AdamW."""
    settings = betas, eps, weight_decay, decoupled
    direction = adam_direction(gradient, parameter, moments, step, *settings)
    return as_stored(descend(parameter, lr * lr_scale, direction), step, state, half)


@op()
def sgd(
    gradient: Tensor,
    parameter: Tensor,
    moments: Sequence[Tensor],
    lr: Tensor,
    step: Tensor,
    *,
    momentum: Number,
    nesterov: bool,
    weight_decay: Number = 0.0,
    lr_scale: Number = 1.0,
) -> tuple[Tensor, ...]:
    """torch.optim.SGD without dampening. `moments` holds the momentum, or nothing."""
    direction = sgd_direction(gradient, parameter, moments, momentum, nesterov, weight_decay)
    return descend(parameter, lr * lr_scale, direction)


@dataclass(frozen=True)
class Rule:
    """What the fused form of an update op needs to know of it."""

    op: Op
    direction: Callable[..., Direction]  # takes those arguments of the op that it names
    moments: tuple[int, ...]  # how many the kernel can take
    kernel: Callable[..., str]  # its `Rule` in csrc/optim/optimizer.h, from arguments of the op
    flags: tuple[str, ...] = ()  # the arguments that all parameters of a fused op share
    adapts: bool = False  # it scales each tensor's rate by the trust ratio


RULES = (
    Rule(lamb, adam_direction, (2,), lambda: "lamb", adapts=True),
    Rule(adam, adam_direction, (2,), lambda decoupled: "adam" + "w" * decoupled, ("decoupled",)),
    Rule(sgd, sgd_direction, (0, 1), lambda: "sgd", ("nesterov",)),
)


class Settings(NamedTuple):
    """The numbers in an update op's arguments, as `Settings` in csrc/optim/optimizer.h."""

    lr_scale: Number
    weight_decay: Number
    beta1: Number  # or the momentum
    beta2: Number
    eps: Number

    @staticmethod
    def of(given: Mapping[str, Any]) -> Settings:
        beta1, beta2 = given["betas"] if "betas" in given else (given["momentum"], 0.0)
        eps = given["eps"] if "betas" in given else 0.0
        return Settings(given["lr_scale"], given["weight_decay"], beta1, beta2, eps)

    def as_arguments(self) -> dict[str, Any]:
        return self._asdict() | {"betas": (self.beta1, self.beta2), "momentum": self.beta1}


class Group(NamedTuple):
    """The arguments that a fused op keeps for each parameter."""

    weight_decay: float = 0.0
    lr_scale: float = 1.0
    adapt: bool = True
    norm_dtype: torch.dtype | None = None


def arguments_by_group(
    options: Mapping[str, Any], groups: Sequence[Sequence[Any]], settings: Tensor | None
) -> list[dict[str, Any]]:
    """For each group of a fused op, the keywords of the update op that it stands for."""
    found = [{**options, **Group(*group)._asdict()} for group in groups]
    for index, given in enumerate(found if settings is not None else ()):
        given |= Settings(*settings[index].unbind()).as_arguments()  # type: ignore[index]
    return found
