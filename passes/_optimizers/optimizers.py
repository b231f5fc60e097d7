"""The optimizers that have a kernel. The rule of each is one op, which says its formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from stepgraph.ir import HALF_DTYPES, Draft, Shard, StepgraphError, dtype_name, tensor_type
from stepgraph.ops import STATE_WIDTHS, adam, cast, lamb, sgd
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_choice, check_flags, check_number, number, refuse, store

from .optimizer import Optimizer


# As later bases, these two put their fields before Optimizer's, in the order that torch has.
@dataclass(frozen=True, kw_only=True)
class _Betas:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class _Momentum:
    momentum: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class _TwoMoments(Optimizer, _Betas):
    """`state` is the width, "fp32", "bf16" or "int8", of the moments, and of what a master holds
    beyond its half-precision copy. Results are rounded to it stochastically."""

    state: str = field(default="fp32", kw_only=True)

    def moment_names(self) -> Sequence[str]:
        return "m", "v"

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        if self.state == "fp32":
            return {}
        if (dtype := draft.variable(name).type.dtype) != torch.float32:
            raise StepgraphError(
                f"state={self.state!r} narrows fp32 state, but {name!r} is {dtype_name(dtype)}.",
                "convert the model to fp32 or half precision, or give that parameter a group with "
                "state='fp32'",
            )
        return {"half": _half_dtype(draft, name)}

    def __post_init__(self) -> None:
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            refuse(self, "betas", self.betas, "two numbers, such as (0.9, 0.999)")
        store(self, "betas", tuple(number(self, "betas", beta, below=1) for beta in self.betas))
        check_number(self, "eps", positive=True)
        check_choice(self, "state", STATE_WIDTHS)
        if self.state != "fp32" and type(self).update not in (adam, lamb):
            refuse(self, "state", self.state, "'fp32' with an update rule of your own")
        super().__post_init__()


def _half_dtype(draft: Draft, name: str) -> torch.dtype | None:
    """That of the parameter's half-precision copy, or of the cast that FuseOptimizer makes one."""
    if copy := draft.half_copy(name):
        return copy.type.dtype
    casts = (tensor_type(u).dtype for u in draft.placeholder(name).users if u.target is cast)
    return next((dtype for dtype in casts if dtype in HALF_DTYPES), None)


@explaining_calls
@dataclass(frozen=True)
class Lamb(_TwoMoments):
    """LAMB: AdamW's update, scaled for each tensor to the size of that tensor.

    With the moments of Adam, at update t::

        u = (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * p
        p = p - lr * u * norm(p) / norm(u)        # the ratio is 1 if either norm is 0

    It also takes the options of every `sg.Optimizer`. See You et al., "Large Batch Optimization for
    Deep Learning: Training BERT in 76 minutes", https://arxiv.org/abs/1904.00962.

    Args:
        betas: b1 and b2.
        eps: Keeps the divisor above 0.
        state: As for Adam.
        always_adapt: Without it, the ratio is 1 for tensors whose decay is 0.
        master_norm: Without it, `norm(p)` is that of the half-precision copy, where there is one.

    Example:
        >>> step = forward.apply(P.Backward(), P.Lamb(2e-3, always_adapt=False))
    """

    _: KW_ONLY
    eps: float = 1e-6
    weight_decay: float = 0.01
    always_adapt: bool = True
    master_norm: bool = True

    update = lamb

    def __post_init__(self) -> None:
        check_flags(self, "always_adapt", "master_norm")
        super().__post_init__()

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        copy = draft.half_copy(name)
        return {
            **super().options_for(draft, name),
            "adapt": self.always_adapt or self.weight_decay > 0,
            "norm_dtype": copy.type.dtype if copy and not self.master_norm else None,
            "axis": draft.variable(name).placements.axis_of(Shard),
        }


@explaining_calls
@dataclass(frozen=True)
class Adam(_TwoMoments):
    """`torch.optim.Adam`. The decay is added to the gradient, after any clip.

    At update t, counted from 1, with the moments `NAME@m` and `NAME@v`::

        g = g + weight_decay * p
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        p = p - lr * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    It also takes the options of every `sg.Optimizer`. See Kingma and Ba, "Adam: A Method for
    Stochastic Optimization", https://arxiv.org/abs/1412.6980.

    Args:
        betas: b1 and b2.
        eps: Keeps the divisor above 0.
        state: "fp32", "bf16" or "int8": the width of the moments, and of what a master holds beyond
            its half-precision copy. Results are rounded to it stochastically.

    Example:
        >>> step = forward.apply(P.Backward(), P.Adam(1e-3, betas=(0.9, 0.95)))
    """

    update = adam

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        return {**super().options_for(draft, name), "decoupled": False}


@explaining_calls
@dataclass(frozen=True)
class AdamW(Adam):
    """`torch.optim.AdamW`. The decay acts on the weights directly.

    With the moments of Adam, at update t::

        a = (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)
        p = p - lr * (a + weight_decay * p)

    It also takes the options of every `sg.Optimizer`. See Loshchilov and Hutter, "Decoupled Weight
    Decay Regularization", https://arxiv.org/abs/1711.05101.

    Args:
        betas: b1 and b2.
        eps: Keeps the divisor above 0.
        state: As for Adam.

    Example:
        >>> step = forward.apply(P.Backward(), P.AdamW(1e-3, no_decay=["*.bias", "*norm*"]))
    """

    _: KW_ONLY
    weight_decay: float = 0.01

    def options_for(self, draft: Draft, name: str) -> Mapping[str, Any]:
        return {**super().options_for(draft, name), "decoupled": True}


@explaining_calls
@dataclass(frozen=True)
class Sgd(Optimizer, _Momentum):
    """`torch.optim.SGD`, without dampening.

    With the momentum `NAME@m`, if there is one::

        g = g + weight_decay * p
        m = momentum * m + g
        p = p - lr * (g + momentum * m if nesterov else m)

    It also takes the options of every `sg.Optimizer`. See Sutskever et al., "On the importance of
    initialization and momentum in deep learning", ICML 2013.

    Args:
        momentum: How much of the last step's direction stays.
        nesterov: Look one step ahead along the momentum.

    Example:
        >>> step = forward.apply(P.Backward(), P.Sgd(0.1, momentum=0.9))
    """

    update = sgd

    @property
    def state(self) -> Sequence[str]:
        return ("m",) if self.momentum else ()

    def __post_init__(self) -> None:
        check_number(self, "momentum")
        check_flags(self, "nesterov")
        if self.nesterov and not self.momentum:
            refuse(self, "nesterov", True, "a momentum above 0 with it")
        super().__post_init__()
